"""Files written by commit 31a3290 (format 1) must load, predict the same and resume."""

import contextlib
import json
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest

import iwml_jax as iwml
from experiments import sinusoid
from iwml_jax import cli
from iwml_jax.cli.experiment import main

FIXTURES = Path(__file__).parent / "fixtures" / "format1"
MODEL_NAMES = [
    "conv4-protonet",
    "conv4-atu",
    "resnet12-protonet",
    "mlp-protonet",
    "mlp-cnp",
    "mlp-meta-sgd",
    "mlp-maml-uncertainty",
]
TRAIN_COMMAND = (
    "train --source source.npz --target target.npz --test test.npz --widths 8 --pool-classes 10 "
    "--pool-tasks 6 --validation-tasks 20 --test-tasks 50 --references 8 --steps 40 "
    "--validate-every 10 --methods iwml iwml-paper maml-uncertainty --initialisations 2"
)


@pytest.fixture
def directories(tmp_path):
    with tarfile.open(FIXTURES / "directories.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with contextlib.chdir(tmp_path):
        yield tmp_path


def load_runs(directory):
    return json.loads((directory / "results.json").read_text())["runs"]


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_predicts_the_same(name):
    classifier = iwml.load_classifier(FIXTURES / "models" / f"{name}.npz")
    with np.load(FIXTURES / "models" / f"{name}-predictions.npz") as expected:
        actual = classifier.probabilities(*(expected[k] for k in ("support", "labels", "query")))
        np.testing.assert_allclose(actual, expected["probabilities"], atol=1e-4)


def test_finished_directory_is_reused_unchanged(directories):
    expected_runs = load_runs(directories / "finished")
    expected_model = (directories / "finished" / "model.npz").read_bytes()
    cli.main([*TRAIN_COMMAND.split(), "--workdir", "finished"])
    assert load_runs(directories / "finished") == expected_runs
    assert (directories / "finished" / "model.npz").read_bytes() == expected_model
    assert (directories / "finished" / "report.html").exists()


def test_directory_keeps_an_inner_learning_rate_that_is_not_the_default(directories):
    for path in (directories / "finished").rglob("*.json"):
        path.write_text(re.sub(r'("inner_learning_rate": ?)0\.1', r"\g<1>0.3", path.read_text()))
    cli.main([*TRAIN_COMMAND.split(), "--workdir", "finished"])
    runs = load_runs(directories / "finished")
    assert {run["settings"]["inner_learning_rate"] for run in runs} == {0.3}


@pytest.mark.slow
def test_stopped_directory_resumes_to_the_finished_result(directories):
    cli.main([*TRAIN_COMMAND.split(), "--workdir", "stopped"])
    assert not list(directories.rglob("*damaged*"))
    runs = zip(load_runs(directories / "stopped"), load_runs(directories / "finished"), strict=True)
    for actual, expected in runs:
        assert actual["accuracy"] == pytest.approx(expected["accuracy"], abs=0.005)
        history = expected["scores"].replace("scores", "history")
        losses = [np.load(directories / name / history)[:, 0] for name in ("stopped", "finished")]
        np.testing.assert_allclose(*losses, rtol=1e-3)


@pytest.mark.slow
def test_sinusoid_directories_are_reused_and_resumed(directories):
    flags = (
        "--methods maml --widths 8 --shots 5 --steps 40 --validate-every 10 --test-tasks 20 "
        "--validation-tasks 20 --test-queries 10 --workdir"
    )
    expected = load_runs(directories / "sinusoid-finished")
    for name in ("sinusoid-finished", "sinusoid-stopped"):
        main(sinusoid.EXPERIMENT, [*flags.split(), name])
    assert load_runs(directories / "sinusoid-finished") == expected
    resumed, finished = (
        np.load(directories / name / "maml-5shot-seed0/history.npy")[:, 0]
        for name in ("sinusoid-stopped", "sinusoid-finished")
    )
    np.testing.assert_array_equal(resumed[:20], finished[:20])
    assert np.isfinite(resumed).all()
    (actual,) = load_runs(directories / "sinusoid-stopped")
    assert actual["mse"] == pytest.approx(expected[0]["mse"], rel=0.1)
