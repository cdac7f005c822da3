import json
import logging
import subprocess
import sys

import chex
import jax
import numpy as np
import optax
import pytest

import iwml_jax as iwml
from iwml_jax.ops import lazy_arrays
from iwml_jax.runs.api import estimate_class_weights
from iwml_jax.runs.registries import list_registered_components
from iwml_jax.runs.user_data import UserData
from iwml_jax.storage.formats import FORMAT_1_SETTINGS
from iwml_jax.training import class_source
from tests.support.runs import (
    CONFIG,
    RELEVANT_CLASSES,
    SOURCE,
    TARGET,
    TEST,
    get_model,
    predict_test_items,
    run_tiny,
    sample_classes,
)


def compute_model_distance(first, second):
    distance = optax.tree.norm(optax.tree.sub(get_model(first).params, get_model(second).params))
    assert np.isfinite(distance)
    return distance


def test_run_returns_its_results_without_writing_or_printing(tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    events = []
    with caplog.at_level(logging.INFO, "iwml_jax"):
        result = run_tiny("iwml", callbacks=[events.append])
    assert list(tmp_path.iterdir()) == []
    assert tuple(capsys.readouterr()) == ("", "")
    assert "35 train, 5 validation, 8 test" in caplog.text
    assert result.accuracy == pytest.approx(result.scores.mean())
    assert result.accuracy > 0.7  # Chance is 0.2.
    assert (result.diagnosis["shifted"], result.diagnosis["representative"]) == (True, True)
    assert np.mean(predict_test_items(result.classifier).argmax(1) == np.arange(40) // 8) > 0.7
    np.testing.assert_array_equal(result.history[:, 0], [x for e in events for x in e.losses])
    assert np.flatnonzero(np.isfinite(result.history[:, 1])).tolist() == [9, 19, 29, 39]
    assert (events[-1].step, events[-1].total_steps) == (40, 40)


def test_accuracy_is_none_without_a_test_set():
    result = run_tiny(test=None)
    assert (result.accuracy, result.ci95) == (None, None)
    assert result.record["tested_on"] == "held-out source classes"


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("iwml", {}),
        ("iwml-paper", {}),
        pytest.param("iwml", {"spend": "loss"}, marks=pytest.mark.slow),
        pytest.param("iwml", {"estimator": "kde", "spend": "loss"}, marks=pytest.mark.slow),
    ],
)
def test_weights_favour_the_target_region_and_change_the_model(method, settings):
    result = run_tiny(method, settings)
    relevant = [weight for name, weight in result.weights.items() if name in RELEVANT_CLASSES]
    others = [weight for name, weight in result.weights.items() if name not in RELEVANT_CLASSES]
    assert np.mean(relevant) > 1.2 * np.mean(others)
    assert 0 < result.record["ess"] < 1
    assert (result.record["steps"], result.record["training_images"]) == (40, 40 * 40)
    other_target = run_tiny(method, settings, target=sample_classes(1, 20)[0])
    assert compute_model_distance(result, other_target) > 1e-2


def test_weights_command_gives_the_weights_of_training():
    weights, record = estimate_class_weights(UserData(source=SOURCE, target=TARGET), CONFIG, 1, 0)
    result = run_tiny("iwml")
    assert weights == result.weights
    assert weights.keys() == set(SOURCE[1])
    assert record["diagnosis"]["distance"] == pytest.approx(result.diagnosis["distance"], rel=1e-4)


def test_seed_determines_the_result():
    first = run_tiny("iwml")
    chex.assert_trees_all_equal(get_model(first), get_model(run_tiny("iwml")))
    assert compute_model_distance(first, run_tiny("iwml", seed=1)) > 1e-2


def test_test_set_affects_neither_weights_nor_model():
    first = run_tiny("iwml")
    second = run_tiny("iwml", test=sample_classes(3, 8, -6))
    assert (first.diagnosis["representative"], second.diagnosis["representative"]) == (True, False)
    assert first.weights == second.weights
    chex.assert_trees_all_equal(get_model(first), get_model(second))


def test_diagnosis_does_not_depend_on_the_method():
    diagnoses = [run_tiny(method).diagnosis for method in ("protonet", "iwml", "iwml-paper")]
    verdicts = [{**diagnosis, "gained": None, "lost": None} for diagnosis in diagnoses]
    assert verdicts[0] == verdicts[1] == verdicts[2]


def test_column_scales_and_outliers_do_not_change_the_result():
    scales = np.float32([1e4, 1, 1e-3, 1, 1, 1])
    target = TARGET * scales
    target[0, 1] = -9999
    source, test = ((inputs * scales, labels) for inputs, labels in (SOURCE, TEST))
    actual = run_tiny("iwml", source=source, target=target, test=test)
    expected = run_tiny("iwml")
    assert actual.accuracy == pytest.approx(expected.accuracy, abs=0.05)
    assert np.corrcoef([*actual.weights.values()], [*expected.weights.values()])[0, 1] > 0.95


def test_streamed_inputs_train_the_same_model(monkeypatch):
    settings = {"scale_features": False}
    expected = run_tiny(settings=settings)
    monkeypatch.setattr(class_source, "get_max_resident_bytes", lambda mesh: 0)
    monkeypatch.setattr(lazy_arrays, "_MAX_COPY_BYTES", 0)
    actual = run_tiny(settings=settings)
    chex.assert_trees_all_equal(get_model(actual), get_model(expected))
    assert actual.record["data_fingerprint"] == expected.record["data_fingerprint"]


@pytest.mark.slow
@pytest.mark.parametrize("batching", ["shared", "separate"])
def test_one_device_and_eight_give_the_same_result(monkeypatch, batching):
    settings = {"steps": 4, "learning_rate": 1e-4, "batching": batching}
    expected = run_tiny("iwml-paper", settings)
    monkeypatch.setattr("iwml_jax.parallel.sharding.create_mesh.__defaults__", (8,))
    actual = run_tiny("iwml-paper", settings)
    assert len(jax.tree.leaves(get_model(actual))[0].sharding.device_set) == 8
    np.testing.assert_allclose(actual.history, expected.history, rtol=1e-3)
    assert actual.accuracy == pytest.approx(expected.accuracy, abs=0.005)


def test_step_compiles_once_for_all_stages_seeds_budgets_and_evaluations():
    traces = []

    def create_counting_learner(context):
        learner = iwml.protonet(context.network, context.outputs)
        return learner._replace(loss=lambda *args: traces.append(1) or learner.loss(*args))

    iwml.register_learner("counting", create_counting_learner)
    run_tiny("iwml-counting")
    run_tiny("counting", {"steps": 30, "test_tasks": 20, "patience": 3}, seed=1)
    assert len(traces) == 1


def test_references_score_the_same_tasks_without_target_and_without_training(tmp_path):
    settings = {"scale_features": False}
    result = run_tiny("iwml", settings | {"compare": True}, output_directory=tmp_path)
    references = result.record["references"]
    scores = np.load(tmp_path / "iwml-1shot-seed0" / references["without_target"]["scores"])
    np.testing.assert_array_equal(scores, run_tiny("protonet", settings).scores)
    untrained = run_tiny("protonet", settings | {"steps": 1, "learning_rate": 1e-2 * 1e-9})
    assert references["without_training"]["accuracy"] == pytest.approx(untrained.accuracy)


def test_test_items_in_the_source_are_excluded_and_counted(caplog):
    leaked = (np.concatenate([TEST[0], SOURCE[0][:9]]), [*TEST[1], *["leaked"] * 8, TEST[1][0]])
    actual = run_tiny(test=leaked)
    assert "Excluded 9 of the 73 items of `test`" in caplog.text
    np.testing.assert_array_equal(actual.scores, run_tiny().scores)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "imwl"}, "no method 'imwl'"),
        ({"method": "atu"}, "images"),
        ({"method": "wml"}, "a model for each target task"),
        ({"method": "iwml", "target": None}, "needs a `target`"),
        ({"source": None, "settings": {"backbone": "mlp"}}, "needs a `source`"),
        ({"shots": 0}, "`shots` must be"),
        ({"shots": 6}, "`shots`"),
        ({"seed": -1}, "`seed` must be"),
        ({"test": SOURCE}, "320 of the 320 items of `test` are also in `source`"),
        ({"target": TARGET[:, :5]}, "`target` has 5 features"),
        ({"settings": {"ways": 9}}, "Lower `ways`"),
        ({"settings": {"steps": 0}}, "`steps` must be at least 1"),
        ({"settings": {"steps": 1.5}}, "`steps` must be an integer"),
        ({"settings": {"step": 5}}, "no setting 'step'. Did you mean `steps`"),
        ({"settings": {"learning_rate": 0}}, "`learning_rate` must be greater than 0"),
        ({"settings": {"estimator": "svm"}}, "`estimator` must be one of"),
        ({"settings": {"backbone": "conv4"}}, "takes images"),
        ({"settings": {"backbone": "conv5"}}, "no backbone 'conv5'"),
    ],
)
def test_invalid_arguments_are_named_and_leave_no_record(tmp_path, arguments, message):
    with pytest.raises(iwml.UserError, match=message):
        run_tiny(**arguments, output_directory=tmp_path)
    assert list(tmp_path.rglob("result.json")) == []


def test_default_inner_learning_rate_is_proportional_to_the_ways():
    configs = (
        iwml.RunConfig(),
        iwml.RunConfig().with_defaults(ways=20),
        iwml.RunConfig(ways=20).with_defaults(inner_learning_rate=0.05),
        iwml.RunConfig(inner_learning_rate=0.1).replace(ways=20),
    )
    assert [config.inner_loop.inner_learning_rate for config in configs] == [0.1, 0.4, 0.05, 0.1]


def test_every_released_setting_is_still_a_setting():
    components = [component for _, component in list_registered_components()]
    assert set(FORMAT_1_SETTINGS) <= iwml.RunConfig().get_settings(components).keys()


def test_sweep_over_an_evaluation_setting_trains_once(tmp_path):
    events = []
    sweep = ("test_queries", [1, 3])
    arguments = (SOURCE, TARGET, TEST, ["protonet"], CONFIG)
    results = iwml.run_grid(
        *arguments, output_directory=tmp_path, callbacks=[events.append], sweep=sweep
    )
    assert sum(len(event.losses) for event in events) == 40
    assert [result.record["settings"]["test_queries"] for result in results] == [1, 3]
    np.testing.assert_array_equal(results[1].scores, run_tiny().scores)
    (stored,) = json.loads((tmp_path / "test-queries/1/results.json").read_text())["runs"]
    assert stored["accuracy"] == results[0].accuracy


def test_import_changes_no_setting_and_starts_no_device():
    code = """
import sys, jax
before = dict(jax.config.values)
import iwml_jax
assert not {"matplotlib", "orbax", "sklearn", "tensorflow_datasets"} & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in before.items())
from iwml_jax import cli
for arguments in (["train", "--help"], ["train", "--no-such-flag"]):
    try:
        cli.main(arguments)
    except SystemExit:
        pass
print("device started:", jax._src.xla_bridge.backends_are_initialized())
"""
    output = subprocess.run([sys.executable, "-c", code], text=True, capture_output=True)
    assert output.stdout.endswith("device started: False\n"), output.stderr
