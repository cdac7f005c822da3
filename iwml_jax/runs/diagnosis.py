"""The diagnosis of a data set, which is the same for every method."""

import functools
from typing import Any

import jax
import numpy as np

from iwml_jax.importance.diagnosis import diagnose
from iwml_jax.runs.pipeline import Pipeline
from iwml_jax.storage.formats import DIAGNOSIS_KEYS
from iwml_jax.weighting.encoder import Encoder, create_identity_encoder, create_network_encoder

_TEST_SAMPLE_SIZE = 512
_MANY_CLASSES = 15
_EXTREME_CLASS_COUNT = 3
_WEIGHT_TOLERANCE = 0.005


def _create_fixed_encoder(pipeline: Pipeline) -> Encoder:
    """Creates an encoder that depends on no method: the untrained backbone, or the identity."""
    assert pipeline.problem.train is not None
    source = pipeline.problem.train.dataset
    if not pipeline.prepared.has_images:
        return create_identity_encoder(source, pipeline.prepared.transform.scaler is None)
    inputs = np.float32(pipeline.prepared.example_inputs) / 255
    params = jax.jit(pipeline.network.init)(jax.random.key(0), inputs)
    return create_network_encoder(pipeline.network, params, source, pipeline.environment.mesh)


def diagnose_problem(pipeline: Pipeline) -> dict[str, Any] | None:
    """Returns the diagnosis as JSON values, or None without a source or a target.

    It reads the test inputs, so training must not depend on it.
    """
    problem = pipeline.problem
    if problem.train is None or problem.target is None:
        return None
    encoder = _create_fixed_encoder(pipeline)
    # With the validation classes at frequency zero, the weights' compiled code is reused.
    assert problem.validation is not None
    train, validation = problem.train.dataset, problem.validation.dataset
    classes = encoder.embed_classes(train, validation)
    test_features = None
    if problem.test is not None:
        test_inputs = problem.test.dataset.inputs
        rows = np.linspace(0, len(test_inputs) - 1, _TEST_SAMPLE_SIZE).astype(int)
        test_features = encoder.embed_rows(test_inputs, rows)
    run_diagnosis = functools.partial(
        diagnose,
        classes.features,
        encoder.embed_rows(problem.target.inputs),
        source_mask=classes.mask,
        shares=np.pad(train.probabilities, (0, len(validation))),
        standardize=encoder.standardize,
    )
    class_count = pipeline.config.explicit_settings.get(
        "target_classes", problem.target_class_count
    )
    diagnosis = jax.device_get(run_diagnosis(test=test_features, target_size=class_count))
    values = {key: getattr(diagnosis, key) for key in DIAGNOSIS_KEYS}
    # A target of a few classes can resemble a shifted one, and the user may know which this is.
    if class_count is None and not diagnosis.shifted:
        is_shifted = run_diagnosis(target_size=_MANY_CLASSES).shifted
        values["shifted_if_class_count"] = _MANY_CLASSES if is_shifted else None
    return jax.tree.map(lambda value: np.asarray(value).item(), values)


def list_extreme_classes(weights: dict[str, float]) -> dict[str, dict[str, float]]:
    """Returns the classes with the highest and the lowest weights, as `gained` and `lost`."""
    ascending = sorted(weights.items(), key=lambda item: item[1])
    largest = ascending[::-1][:_EXTREME_CLASS_COUNT]
    smallest = ascending[:_EXTREME_CLASS_COUNT]
    return {
        "gained": {name: weight for name, weight in largest if weight > 1 + _WEIGHT_TOLERANCE},
        "lost": {name: weight for name, weight in smallest if weight < 1 - _WEIGHT_TOLERANCE},
    }


def get_class_weights(pipeline: Pipeline) -> dict[str, float]:
    """Returns the weight of each training class, and of each validation class that has one."""
    problem = pipeline.problem
    if problem.train is None or problem.validation is None:
        return {}
    result = pipeline.weighted_start.weighting
    parts = [(problem.train, result.class_weights), (problem.validation, result.validation_weights)]
    return {
        name: float(weight)
        for source, weights in parts
        if weights is not None
        for name, weight in zip(source.dataset.names, weights, strict=True)
    }
