"""The arrays of `exhibit.npz`, from which the report draws a run's figures."""

from typing import Any

import jax
import numpy as np

from iwml_jax.data.unlabelled import UnlabelledSet
from iwml_jax.evaluation.metrics import compute_task_errors, predict_task_values
from iwml_jax.importance.kernel import median_sigma
from iwml_jax.importance.mmd import mmd2_matrix
from iwml_jax.runs.compilation import build_learner
from iwml_jax.runs.pipeline import Pipeline
from iwml_jax.training.class_source import ClassTaskSource
from iwml_jax.training.regression_source import RegressionTaskSource

_MAPPED_TASK_COUNT = 50  # of the source, and at most as many of the target
_SIGMA_SAMPLE_SIZE = 256
_DISPLAYED_CLASS_COUNT = 6  # at each end of the ranking
_DISPLAYED_IMAGE_COUNT = 6
_DISPLAYED_FIT_COUNT = 3
_MAX_INNER_STEPS = 10


def _sample_target_tasks(target: UnlabelledSet, item_count: int) -> np.ndarray:
    """Returns up to `item_count` rows of each target task. An ungrouped one is cut at random."""
    rng = np.random.default_rng(0)
    if target.tasks is not None:
        return rng.permuted(target.tasks[:_MAPPED_TASK_COUNT], axis=1)[:, :item_count]
    item_count = min(item_count, len(target.inputs))
    task_count = min(_MAPPED_TASK_COUNT, len(target.inputs) // item_count)
    rows = rng.permutation(len(target.inputs))[: task_count * item_count]
    return rows.reshape(task_count, item_count)


def _compute_task_distances(source_features: np.ndarray, target_features: np.ndarray) -> jax.Array:
    """Returns MMD² among source tasks `[T, n, d]` followed by target tasks `[U, m <= n, d]`."""
    padding = ((0, 0), (0, source_features.shape[1] - target_features.shape[1]))
    features = np.concatenate([source_features, np.pad(target_features, (*padding, (0, 0)))])
    target_mask = np.pad(np.ones(target_features.shape[:2], bool), padding)
    mask = np.concatenate([np.ones(source_features.shape[:2], bool), target_mask])
    items = features[mask]
    sigma = median_sigma(items[np.linspace(0, len(items) - 1, _SIGMA_SAMPLE_SIZE).astype(int)])
    return mmd2_matrix(features, features, sigma, tasks_mask=mask, others_mask=mask)


def create_weight_arrays(pipeline: Pipeline) -> dict[str, Any]:
    """Returns a weighted run's class weights, and a sample of tasks with their weights."""
    problem = pipeline.problem
    if not isinstance(problem.train, ClassTaskSource) or problem.target is None:
        return {}
    start = pipeline.weighted_start
    class_weights = start.weighting.class_weights
    if class_weights is None or start.encoder is None:
        return {}
    dataset = problem.train.dataset
    shape = problem.get_task_shape(pipeline.config, pipeline.spec.shots)
    key = jax.random.key(pipeline.spec.seed)
    rows = problem.train.sample_task_rows(key, _MAPPED_TASK_COUNT, shape)
    flat_rows = rows.reshape(len(rows), -1)
    task_weights = np.repeat(class_weights, dataset.counts)[flat_rows].mean(1)
    weighted_source = start.weighting.train_sources[0]
    if isinstance(weighted_source, ClassTaskSource) and weighted_source.compute_weights:
        compute_weights = jax.jit(lambda function, rows: function(rows))
        task_weights = np.asarray(compute_weights(weighted_source.compute_weights, flat_rows))
    target_rows = _sample_target_tasks(problem.target, flat_rows.shape[1])
    order = np.argsort(-class_weights, kind="stable")
    count = min(_DISPLAYED_CLASS_COUNT, len(order) // 2)
    displayed = np.concatenate([order[:count], order[-count:]])
    arrays = {
        "class_weights": class_weights,
        "task_weights": task_weights,
        "distances": _compute_task_distances(
            start.encoder.embed_rows(dataset.inputs, flat_rows),
            start.encoder.embed_rows(problem.target.inputs, target_rows),
        ),
        "shown_names": np.array(dataset.names)[displayed],
        "shown_weights": class_weights[displayed],
    }
    original = pipeline.prepared.original
    if original.input_spec.kind != "image" or original.train is None or original.target is None:
        return arrays
    images = original.train.dataset.inputs
    displayed_rows, _ = original.train.dataset.get_strided_rows(_DISPLAYED_IMAGE_COUNT)
    return arrays | {
        "shown_images": images[displayed_rows[displayed]],
        "heavy": images[rows[task_weights.argmax()]],
        "light": images[rows[task_weights.argmin()]],
        "target": original.target.inputs[target_rows[0]],
    }


def measure_adaptation(
    pipeline: Pipeline, source: RegressionTaskSource, task_rows: np.ndarray
) -> tuple[list[float | None], dict[str, Any]]:
    """Evaluates a regression model after each number of inner steps.

    Returns:
      The mean squared error after 0 to 10 steps, with None where adaptation overflowed; and the
      arrays of the figure of fits, if the tasks are one-dimensional.
    """
    tasks = source.gather_tasks(task_rows, pipeline.spec.shots)
    trained = pipeline.outcome.models[0]
    errors, fits = [], []
    for step_count in range(_MAX_INNER_STEPS + 1):
        learner = trained.create_predictor().learner
        if learner.support_loss:  # It has an inner loop.
            config = trained.config.replace(test_inner_steps=step_count)
            learner = build_learner(trained.learner.value, config, trained.input_spec)
        predictions = np.asarray(predict_task_values(learner, trained.state.model, tasks))
        error = compute_task_errors(predictions, tasks).mean(dtype=np.float64)
        errors.append(float(error) if np.isfinite(error) else None)
        fits.append(predictions[:_DISPLAYED_FIT_COUNT])
    if trained.input_spec.shape != (1,) or trained.input_spec.value_size != 1:
        return errors, {}
    points = {
        "support": tasks.support,
        "support_labels": tasks.support_labels,
        "query": tasks.query,
        "query_labels": tasks.query_labels,
    }
    return errors, {key: array[:_DISPLAYED_FIT_COUNT] for key, array in points.items()} | {
        "fits": np.array(fits)
    }
