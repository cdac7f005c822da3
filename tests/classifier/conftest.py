import contextlib
from pathlib import Path

import jax
import numpy as np
import pytest

import iwml_jax as iwml

FEATURE_COUNT = 64
CLASS_COUNT = 5
VIT = Path(__file__).parents[1] / "pretrained" / "fixtures" / "vit"
RELEASED_MODELS = Path(__file__).parents[1] / "fixtures" / "format1" / "models"
_CLASS_MEANS = np.random.default_rng(1).normal(size=(CLASS_COUNT, FEATURE_COUNT))


def sample_features(rng, items_per_class, noise=2.0):
    """Returns Gaussian classes, sorted by label."""
    labels = np.arange(CLASS_COUNT).repeat(items_per_class)
    features = _CLASS_MEANS[labels] + noise * rng.normal(size=(len(labels), FEATURE_COUNT))
    return features.astype(np.float32), labels


@contextlib.contextmanager
def record_compilations():
    """Yields a list that receives an element for each lowering, which precedes any cache lookup."""
    events = []

    def record_event(event, *_, **__):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture(scope="session")
def target(_use_private_cache):
    return sample_features(np.random.default_rng(2), 40)[0]


@pytest.fixture(scope="session")
def classifier(target):
    """A classifier of frozen features, with a head that is adapted to `target`."""
    return iwml.run(None, target).classifier
