"""What every registered learner and weighting must do."""

import jax
import numpy as np
import pytest

import iwml_jax as iwml
from iwml_jax.runs.learners import LEARNERS
from iwml_jax.runs.methods import get_method, list_methods
from iwml_jax.runs.registries import WEIGHTINGS
from tests.support.runs import CONFIG, SOURCE, get_model, predict_test_items, run_tiny

# A method is a learner and a weighting, which interact only through the batch. These methods cover
# each of them. wml keeps no model and atu needs images, so they have tests of their own.
FEATURE_METHODS = sorted({*LEARNERS.names, *WEIGHTINGS.names, "iwml-maml"} - {"wml", "atu"})
FAST_METHODS = {"protonet", "iwml", "iwml-paper", "maml"}


def assert_finite_training(result, step_count):
    assert np.isfinite(result.history[:, 0]).sum() == step_count
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(get_model(result)))


@pytest.mark.parametrize(
    "method",
    [m if m in FAST_METHODS else pytest.param(m, marks=pytest.mark.slow) for m in FEATURE_METHODS],
)
def test_method_learns_and_its_model_survives_saving(tmp_path, method):
    result = run_tiny(method)
    has_separate_encoder = method.startswith("iwml-") and method != "iwml-maml"
    assert_finite_training(result, 30 if has_separate_encoder else 40)
    assert result.accuracy > 0.4  # Chance is 0.2.
    result.classifier.save(tmp_path / "model.npz")
    actual = predict_test_items(iwml.load_classifier(tmp_path / "model.npz"))
    np.testing.assert_allclose(actual, predict_test_items(result.classifier), atol=1e-6)


@pytest.mark.slow
def test_atu_trains_and_its_model_survives_saving(tmp_path, rng):
    images = rng.integers(0, 256, (len(SOURCE[1]), 8, 8, 1), np.uint8)
    settings = {"backbone": "mlp", "image_size": 8, "channels": 1, "augment": 0, "steps": 4}
    config = CONFIG.replace(**settings, atu_filters=2, atu_pretraining_steps=2, tasks_per_step=1)
    result = iwml.run((images, SOURCE[1]), None, method="atu", config=config)
    assert_finite_training(result, 4)
    result.classifier.save(tmp_path / "model.npz")
    task = (images[:5], range(5), images[5:9])
    actual = iwml.load_classifier(tmp_path / "model.npz").probabilities(*task)
    np.testing.assert_allclose(actual, result.classifier.probabilities(*task), atol=1e-6)


def test_every_method_name_resolves_to_its_learner_and_weighting():
    methods = list_methods()
    assert len(methods) == len(LEARNERS.names) * (1 + len(WEIGHTINGS.names))
    for name, expected in {
        "maml-pool": ("maml-pool", None),
        "iwml-meta-sgd": ("meta-sgd", "iwml"),
        "iwml-paper-anil": ("anil", "iwml-paper"),
        "iwml-no-mmd": ("protonet", "iwml-no-mmd"),
    }.items():
        assert (get_method(name).learner, get_method(name).weighting) == expected
