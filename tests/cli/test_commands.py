"""The `iwml` command on feature files."""

import argparse
import contextlib
import csv
import io
import json
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import iwml_jax as iwml
from iwml_jax import cli
from iwml_jax.cli.process import run_process
from tests.support.runs import FLAGS, RELEVANT_CLASSES, TEST, run_tiny, write_feature_files


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    data_flags = write_feature_files(directory)
    cli.main(
        f"train {data_flags} {FLAGS} --methods iwml protonet --workdir {directory}/out".split()
    )
    return directory


@pytest.fixture
def run_command(directory, capsys):
    def run_command(command):
        with contextlib.chdir(directory):
            cli.main(command.split())
        return capsys.readouterr()

    return run_command


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_train_gives_the_result_of_the_library_and_writes_every_file(directory):
    record, _ = json.loads((directory / "out/results.json").read_text())["runs"]
    scores = np.load(directory / "out" / record["scores"])
    np.testing.assert_array_equal(scores, run_tiny("iwml").scores)
    assert record["accuracy"] == pytest.approx(scores.mean())
    assert (directory / "out/model.npz").read_bytes() == (
        directory / "out/iwml-1shot-seed0/model.npz"
    ).read_bytes()
    assert f"{100 * record['accuracy']:.1f}" in (directory / "out/table.md").read_text("utf-8")
    assert any((directory / "out/iwml-1shot-seed0/tensorboard").iterdir())


def test_report_is_written_again(directory, run_command):
    expected = (directory / "out/report.html").read_text("utf-8")
    (directory / "out/report.html").unlink()
    assert run_command("report out").out == "out/report.html\n"
    assert (directory / "out/report.html").read_text("utf-8") == expected


def test_predict_prints_the_classifier_labels_in_query_order(directory, run_command):
    rows = parse_csv(run_command("predict --model out --support test.npz --query test.npz").out)
    probabilities = iwml.load_classifier(directory / "out").probabilities(*TEST, TEST[0])
    assert [row["path"] for row in rows] == [f"test.npz[{index}]" for index in range(64)]
    assert [row["label"] for row in rows] == list(np.unique(TEST[1])[probabilities.argmax(1)])


def test_predict_writes_utf8_to_any_console(directory, monkeypatch):
    np.savez(directory / "names.npz", features=TEST[0], labels=np.char.add(TEST[1], "猫"))
    stdout = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", stdout)
    with contextlib.chdir(directory):
        cli.main(["predict", "--model=out", "--support=names.npz", "--query=test.npz"])
    assert stdout.buffer.getvalue().decode().count("猫") == 64


def test_weights_rank_the_relevant_classes_first(run_command):
    output = run_command(f"weights --source source.npz --target target.npz {FLAGS}")
    assert "Shift: yes" in output.err
    assert "320 items in 40 classes from source.npz" in output.err
    rows = parse_csv(output.out)
    assert len(rows) == 40
    assert {row["class"] for row in rows[:10]} <= set(RELEVANT_CLASSES)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --source absent --target target.npz --workdir new", "absent does not exist"),
        ("train --source test.npz --target target.npz --workdir new", "10 classes"),
        ("train --source source.npz --target target.npz --workdir new --seed -1", "--seed must"),
        ("train --source source.npz --target target.npz --workdir out", "another --workdir"),
        ("weights --source test.npz --target target.npz --ways 9", "--ways"),
        ("predict --model . --support test.npz --query test.npz", "model.npz does not exist"),
        ("predict --model test.npz --support test.npz --query test.npz", "not a model"),
        ("evaluate --model out --data test.npz --ways 9", "Lower --ways"),
        ("evaluate --model out --data test.npz --shots 8", "Lower --shots"),
        ("report .", "contains no finished run"),
    ],
)
def test_error_is_one_line_that_names_the_flag(run_command, command, message):
    with pytest.raises(SystemExit, match=message) as error:
        run_command(command)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("flags", "visible", "hidden"),
    [
        ("--help", "--backbone", "--atu-filters"),
        ("--methods iwml-atu --help", "--atu-filters", "--wml-tasks"),
        ("--help-all", "--wml-tasks", "--optimizer"),
    ],
)
def test_help_shows_the_options_of_the_named_methods(capsys, flags, visible, hidden):
    with pytest.raises(SystemExit):
        cli.main(["train", *flags.split()])
    output = capsys.readouterr().out
    assert "Example: iwml train" in output
    assert visible in output
    assert hidden not in output


def test_out_of_memory_names_the_flag():
    parser = argparse.ArgumentParser()
    parser.add_argument("--micro-batch")
    with (
        pytest.raises(SystemExit, match="Lower --micro-batch"),
        run_process(parser, parser.parse_args([])),
    ):
        jnp.ones((2**24, 2**24)).block_until_ready()
