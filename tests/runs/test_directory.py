"""An output directory resumes, extends, and never loses or mixes work."""

import io
import json
import shutil

import chex
import numpy as np
import pytest

import iwml_jax as iwml
from iwml_jax.runs.directory import OUTPUT_FILES, lock_run_directory
from tests.support.runs import SOURCE, get_model, predict_test_items, run_tiny

RUN = "protonet-1shot-seed0"


@pytest.fixture(scope="module")
def finished_directory(tmp_path_factory):
    run_tiny(output_directory=(directory := tmp_path_factory.mktemp("finished")))
    return directory


@pytest.fixture
def directory(finished_directory, tmp_path):
    return shutil.copytree(finished_directory, tmp_path / "out")


def run_without_training(method="protonet", **arguments):
    events = []
    result = run_tiny(method, callbacks=[events.append], **arguments)
    assert events == []
    return result


def rewrite_description(path, **changes):
    with np.load(path) as file:
        arrays = dict(file)
    description = json.loads(str(arrays["description"]))
    description["settings"] |= changes.pop("settings", {})
    np.savez(buffer := io.BytesIO(), **arrays | {"description": json.dumps(description | changes)})
    path.write_bytes(buffer.getvalue())


@pytest.mark.parametrize(("method", "step"), [("iwml", 25), ("iwml-paper", 5), ("iwml-paper", 25)])
def test_interrupted_run_resumes_to_the_same_model(tmp_path, method, step):
    def interrupt(event):
        if event.step >= step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_tiny(method, output_directory=tmp_path, callbacks=[interrupt])
    events = []
    actual = run_tiny(method, output_directory=tmp_path, callbacks=[events.append])
    assert events[0].step >= step
    expected = run_tiny(method)
    chex.assert_trees_all_equal(get_model(actual), get_model(expected))
    np.testing.assert_array_equal(actual.history, expected.history)
    stored = run_without_training(method, output_directory=tmp_path)
    assert (stored.weights, stored.diagnosis) == (expected.weights, expected.diagnosis)


def test_evaluation_settings_are_applied_without_training(directory):
    settings = {"test_tasks": 20, "head": "centroid", "micro_batch": 2}
    actual = run_without_training(settings=settings, output_directory=directory)
    np.testing.assert_array_equal(actual.scores, run_tiny(settings=settings).scores)
    assert len(actual.scores) == 20


def test_another_method_extends_the_results(directory):
    run_tiny("iwml", output_directory=directory)
    records = json.loads((directory / "results.json").read_text())["runs"]
    assert [record["method"] for record in records] == ["iwml", "protonet"]


def test_other_settings_other_data_and_a_second_process_are_refused(directory):
    with pytest.raises(iwml.UserError, match="`steps` was 40, and is now 41"):
        run_tiny(settings={"steps": 41}, output_directory=directory)
    with pytest.raises(iwml.UserError, match="`data_fingerprint` was"):
        run_tiny(source=(SOURCE[0] + 1, SOURCE[1]), output_directory=directory)
    with lock_run_directory(directory), pytest.raises(iwml.UserError, match="Another run is using"):
        run_tiny(output_directory=directory)


def test_run_that_failed_at_once_leaves_the_directory_usable(tmp_path):
    with pytest.raises(iwml.UserError, match=r"not finite at step \d+. Lower `learning_rate`"):
        run_tiny(settings={"learning_rate": 1e30}, output_directory=tmp_path)
    np.testing.assert_array_equal(run_tiny(output_directory=tmp_path).scores, run_tiny().scores)


@pytest.mark.parametrize(
    "name", [*OUTPUT_FILES, "settings.json", "split-seed0.json", f"{RUN}/scores.npy"]
)
def test_foreign_file_is_not_overwritten(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"user": 1}')
    with pytest.raises(iwml.UserError, match=f"did not (write|create) .*{name.split('/')[0]}"):
        run_tiny(output_directory=tmp_path)
    assert (tmp_path / name).read_text() == '{"user": 1}'


@pytest.mark.parametrize("name", ["table.csv", "model.npz"])
def test_file_added_or_edited_after_a_run_is_not_overwritten(directory, name):
    (directory / name).write_text("user data")
    with pytest.raises(iwml.UserError, match=name):
        run_tiny(output_directory=directory)
    assert (directory / name).read_text() == "user data"


def test_corrupt_model_of_a_run_is_rebuilt_from_its_checkpoint(directory):
    expected = predict_test_items(iwml.load_classifier(directory))
    (directory / RUN / "model.npz").write_bytes(b"PK")
    run_without_training(output_directory=directory)
    np.testing.assert_array_equal(predict_test_items(iwml.load_classifier(directory)), expected)


@pytest.mark.parametrize("changes", [{"format": 99}, {"settings": {"future_setting": 1}}])
def test_model_of_a_newer_version_is_named(directory, changes):
    rewrite_description(directory / "model.npz", **changes)
    with pytest.raises(iwml.UserError, match="written by a newer version"):
        iwml.load_classifier(directory)
