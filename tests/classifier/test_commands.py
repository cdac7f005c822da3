import contextlib
import csv
import json

import numpy as np
import pytest

import iwml_jax as iwml
from iwml_jax import cli
from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.parallel.sharding import create_mesh
from iwml_jax.report.page import render_report
from iwml_jax.runs.frozen_classifier import create_frozen_classifier
from iwml_jax.runs.problem import create_problem_keys
from iwml_jax.runs.result import collect_records
from iwml_jax.runs.task_evaluation import predict_tasks
from iwml_jax.training.class_source import ClassTaskSource
from iwml_jax.training.task_source import TaskShape
from tests.classifier.conftest import VIT, sample_features

MISLABELLED_ROW = 7


@pytest.fixture
def run_command(tmp_path, target, capsys, rng):
    """Writes data files, and returns a function that runs a command on them and returns stdout."""
    support, labels = sample_features(rng, 6, noise=1.0)
    query, query_labels = sample_features(rng, 4, noise=1.0)
    np.savez(tmp_path / "target.npz", features=target)
    np.savez(tmp_path / "support.npz", features=support, labels=labels)
    np.savez(tmp_path / "one-shot.npz", features=support[::6], labels=labels[::6])
    np.savez(tmp_path / "query.npz", features=query, labels=query_labels)
    np.savez(tmp_path / "unknown.npz", features=np.tile(-query.mean(0), (3, 1)))
    np.savez(tmp_path / "overlap.npz", features=[*query, *support], labels=[*query_labels, *labels])
    labels[MISLABELLED_ROW] = 4
    np.savez(tmp_path / "mislabelled.npz", features=support, labels=labels)

    def run_command(arguments):
        cli.main(arguments.split())
        return capsys.readouterr().out

    with contextlib.chdir(tmp_path):
        yield run_command


def read_rows(text):
    return list(csv.DictReader(text.splitlines()))


def test_top_k_lists_the_probabilities_of_a_saved_fit(run_command, classifier):
    fitted = classifier.fit("support.npz")
    fitted.save("fitted.npz")
    text = run_command(
        "predict --target target.npz --support support.npz --query query.npz --top-k 2"
    )
    assert text == run_command("predict --model fitted.npz --query query.npz --top-k 2")
    rows = read_rows(text)
    assert [row["label"] for row in rows] == list(map(str, np.arange(5).repeat(4)))
    probabilities = fitted.predict_proba("query.npz")
    assert [int(row["label_2"]) for row in rows] == probabilities.argsort(1)[:, -2].tolist()
    actual = [[float(row["probability_2"]), float(row["probability"])] for row in rows]
    np.testing.assert_allclose(actual, np.sort(probabilities)[:, -2:], atol=1e-4)


@pytest.mark.parametrize("flags", ["support.npz", "one-shot.npz --target target.npz"])
def test_unknown_queries_have_no_label(run_command, flags):
    command = f"predict --reject-unknown --support {flags} --query"
    assert {row["label"] for row in read_rows(run_command(f"{command} unknown.npz"))} == {""}
    assert sum(not row["label"] for row in read_rows(run_command(f"{command} query.npz"))) <= 3


def test_cross_validation_finds_the_mislabelled_item(run_command):
    command = "evaluate --target target.npz --support mislabelled.npz"
    actual = json.loads(run_command(f"{command} --json"))
    expected_confusion = np.diag([6, 5, 6, 6, 6])
    expected_confusion[4, 1] = 1
    assert actual["confusion"] == expected_confusion.tolist()
    assert actual["accuracy"] == 29 / 30
    assert actual["class_accuracy"] == [1, 1, 1, 1, 6 / 7]
    (item,) = actual["likely_mislabelled"]
    assert (item["path"], item["prediction"]) == (f"mislabelled.npz[{MISLABELLED_ROW}]", "1")
    text = run_command(command)
    low, high = actual["interval"]
    assert low < 0.828 < 0.999 < high  # It is wider than the interval of 30 independent items.
    assert f"96.7% (95% interval {low:.1%} to {high:.1%}, over 30 items)" in text
    assert text.splitlines()[-1].startswith("Cannot tell whether the unlabelled target helped")


def test_queries_that_are_in_the_support_are_not_scored(run_command):
    actual = json.loads(run_command("evaluate --support support.npz --query overlap.npz --json"))
    assert (actual["items"], actual["accuracy"], actual["cross_validated"]) == (20, 1, False)


def test_task_interval_counts_items(run_command):
    actual = json.loads(run_command("evaluate --data mislabelled.npz --json"))
    assert {"ways": 5, "shots": 1, "queries": 3, "test_tasks": 2000, "items": 30}.items() <= (
        actual.items()
    )
    assert actual["ci95"] > 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate", "exactly one of --support and --data"),
        ("evaluate --support one-shot.npz", "pass labelled items as --query"),
        ("predict --query query.npz", "Pass labelled examples as --support"),
        ("predict --support one-shot.npz --query query.npz --reject-unknown", "needs 19"),
        ("predict --support support.npz --query query.npz --false-rejection-rate 5", "0 and 1"),
    ],
)
def test_invalid_flags_give_a_remedy(run_command, arguments, message):
    with pytest.raises(SystemExit, match=message):
        run_command(arguments)


def test_report_of_a_small_test_set(tmp_path, target, rng):
    features, labels = sample_features(rng, 5, noise=1.0)
    features[5:10] = features[:5] + 0.5 * rng.normal(size=features[:5].shape)
    result = iwml.run(None, target, (features, labels), output_directory=tmp_path)
    assert result.ci95 > 5 * 1.96 * result.scores.std() / np.sqrt(len(result.scores))
    with np.load(next(tmp_path.glob("*/exhibit.npz"))) as arrays:
        confusion = arrays["confusion"]
    assert confusion.diagonal().mean() == pytest.approx(result.accuracy)
    assert confusion[0, 1] > 0.2 > confusion[2, 3]
    page = render_report(collect_records(tmp_path), tmp_path)["report.html"].decode()
    assert "over 25 test items and 2,000 test tasks" in page
    assert "Cannot tell whether the unlabelled target helped" in page
    assert 'alt="Confusion matrix' in page
    assert 'alt="Accuracy against predicted probability' in page


def test_control_without_the_target_equals_that_of_evaluate(rng):
    labels = np.arange(5).repeat(8)
    images = np.uint8(20 * labels[:, None, None, None] + rng.integers(0, 150, (40, 16, 16, 3)))
    config = iwml.RunConfig(backbone=VIT, test_tasks=500)
    record = iwml.run(None, images[:10] // 2, (images, labels), config=config).record
    control = create_frozen_classifier(None, images, config).trained
    dataset = ClassDataset.from_counts(
        control.transform.apply(images, create_mesh()), "abcde", [8] * 5
    )
    _, key = create_problem_keys(0)
    rows = ClassTaskSource(dataset).sample_task_rows(key, 500, TaskShape(5, 1, 3))
    expected = predict_tasks(control, dataset, rows, 1, create_mesh()).outcomes.values.mean()
    assert record["references"]["without_target"]["accuracy"] == pytest.approx(expected, abs=1e-3)


def test_predict_reports_the_classes_that_it_read(run_command, capsys):
    cli.main(["predict", "--support", "support.npz", "--query", "query.npz"])
    assert "Read 30 items in 5 classes from --support: 0 (6), 1 (6)" in capsys.readouterr().err
