import re

import jax
import pytest

from iwml_jax.report import terminal
from iwml_jax.report.diagnosis import format_class_names
from iwml_jax.report.terminal import format_diagnosis, format_results, show_progress
from iwml_jax.runs.progress import ProgressEvent


def create_event(step, losses=(), validation_score=None, run_name="[a]"):
    return ProgressEvent(
        run_name=run_name,
        directory=None,
        stage="learner",
        step=step,
        total_steps=4,
        losses=losses,
        metric="accuracy",
        validation_score=validation_score,
    )


def send_two_runs():
    with show_progress() as callback:
        callback(create_event(2, (4.0, 3.0)))
        callback(create_event(2, validation_score=0.625))
        callback(create_event(4, (2.0, 1.0)))
        print("to stdout")
        callback(create_event(1, (9.0,), run_name="b"))


def test_progress_is_a_plain_line_per_run_without_terminal(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    monkeypatch.setattr(terminal, "_LOG_INTERVAL_SECONDS", float("inf"))
    send_two_runs()
    captured = capsys.readouterr()
    assert captured.out == "to stdout\n"
    assert captured.err.splitlines() == [
        "[a]: step 4 of 4, loss 2.500, validation 62.5%",
        "b: step 1 of 4, loss 9.000",
    ]


def test_progress_is_a_bar_per_run_on_terminal(capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    send_two_runs()
    captured = capsys.readouterr()
    text = re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", captured.err)
    assert captured.out == "to stdout\n"
    assert re.search(r"\[a\] ━+ 4/4 \S+ loss 2.500, validation 62.5%", text)
    assert re.search(r"b ━.* 1/4 \S+ loss 9.000", text)


def test_progress_is_silent_on_other_hosts(capsys, monkeypatch):
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    send_two_runs()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("keys", [{}, {"diagnosis": None}])
def test_diagnosis_is_optional(keys):
    text = format_diagnosis("run", {"ess": 0.5, "ess_over": "classes"} | keys)
    assert text == "run\n  Effective sample size: 0.50 of the classes."


def test_diagnosis_reports_each_failed_test():
    diagnosis = {"shifted": True, "distance": 0.25, "p_value": 0.002}
    diagnosis |= {"covered": False, "residual": 0.125}
    diagnosis |= {"representative": False, "test_distance": 0.5}
    diagnosis |= {"gained": {"003.Sooty_Albatross": 2.0}, "lost": {}}
    text = format_diagnosis("run", {"diagnosis": diagnosis, "selection": "Chose conv4."})
    assert text.startswith("run\n  Chose conv4.\n  Shift: yes (MMD² 0.250, p = 0.002).")
    assert "does NOT cover the target (MMD² 0.125 at best)" in text
    assert "does NOT resemble the test data (MMD² 0.500)" in text
    assert text.endswith("Gained most: Sooty Albatross ×2.00.")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Tomato___Late_blight", "Tomato Late blight"),
        ("200.Common_Yellowthroat", "Common Yellowthroat"),
        ("birds/07_été", "birds/été"),
        ("n02085620-Chihuahua", "Chihuahua"),
        ("100_dollars", "100 dollars"),
        ("1.5_litres", "1.5 litres"),
        ("007", "007"),
        ("_", "_"),
    ],
)
def test_class_title(name, expected):
    assert format_class_names([name]) == {name: expected}


def test_one_seed_shows_runs_and_references(create_run, tmp_path):
    run = create_run("iwml", 0.6, ess=0.5, references={"without_target": 0.5})
    lines = [" ".join(line.split()) for line in format_results([run], tmp_path).splitlines()]
    assert lines[2] == "iwml 1-shot 0 60.0 ± 19.6 0.50 10"
    assert lines[3] == "iwml without the target 1-shot 0 50.0 ± 19.6"
    assert lines[5].startswith("± is the 95% interval over 2 test tasks of one seed.")
    assert lines[-1].startswith("The unlabelled target helped")


def test_several_seeds_show_the_comparison(create_runs, tmp_path):
    results = create_runs({"protonet": [0.4, 0.6, 0.9], "iwml": [0.6, 0.8]})
    lines = [" ".join(line.split()) for line in format_results(results, tmp_path).splitlines()]
    assert lines[0] == "method 1-shot (2 seeds)"
    assert lines[2:4] == ["protonet 50.0 ± 10.0", "iwml * 70.0 ± 10.0"]
    assert "mean ± standard error over seeds" in lines[5]
    assert lines[-1].endswith("over 2 seeds).")
