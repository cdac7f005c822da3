"""Scores a model on few-shot tasks."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh

from iwml_jax.data.task import Task, split_task
from iwml_jax.evaluation.prediction import predict
from iwml_jax.evaluation.predictor import Predictor, PredictorState
from iwml_jax.learners.base import Learner, Model
from iwml_jax.ops.lazy_arrays import InputArray
from iwml_jax.parallel.sharding import estimate_max_batch_size, map_rows

_EMBEDDED_TASK_BATCH_SIZE = 16
_REGRESSION_TASK_BATCH_SIZE = 100


@functools.cache
def _create_logit_function(
    predictor: Predictor, shots: int
) -> Callable[[PredictorState, jax.Array], jax.Array]:
    def compute_logits(state: PredictorState, items: jax.Array) -> jax.Array:
        task = split_task(items, shots)
        logits = predictor.compute_logits(
            state, task.support, task.support_labels, task.query, len(items)
        )
        return logits.reshape(len(items), -1, logits.shape[1])

    return compute_logits


def compute_task_logits(
    predictor: Predictor,
    state: PredictorState,
    inputs: InputArray,
    task_rows: np.ndarray,
    shots: int,
    mesh: Mesh,
) -> np.ndarray:
    """Returns `[tasks, ways, queries, ways]` logits. A metric learner embeds each row once.

    Args:
      predictor: the learner and head.
      state: their arrays.
      inputs: `[n, ...]` network inputs.
      task_rows: `[tasks, ways, shots + queries]` rows of `inputs`.
      shots: the number of support items of each class.
      mesh: the devices.
    """
    batch_size = estimate_max_batch_size(mesh, (*task_rows.shape[1:], *inputs.shape[1:]))
    if predictor.learner.embed:
        distinct_rows, inverse = np.unique(task_rows, return_inverse=True)
        inputs = predictor.encode_items(state, inputs, distinct_rows, mesh)
        task_rows = inverse.reshape(task_rows.shape)
        batch_size = _EMBEDDED_TASK_BATCH_SIZE
    compute_logits = _create_logit_function(predictor, shots)
    return map_rows(compute_logits, state, inputs, task_rows, mesh, batch_size)


def find_correct_queries(logits: np.ndarray) -> np.ndarray:
    """Returns whether each query of `compute_task_logits` has its own class's logit highest."""
    return logits.argmax(3) == np.arange(logits.shape[1])[:, None]


@functools.partial(jax.jit, static_argnums=0)
def predict_task_values(learner: Learner, model: Model, tasks: Task) -> jax.Array:
    """Returns the `[tasks, queries, outputs]` predictions for stacked regression tasks."""
    return jax.lax.map(
        lambda task: predict(learner, model, task.support, task.support_labels, task.query),
        tasks,
        batch_size=_REGRESSION_TASK_BATCH_SIZE,
    )


def compute_task_errors(predictions: jax.Array | np.ndarray, tasks: Task) -> np.ndarray:
    """Returns the mean squared error of `predict_task_values` on each task."""
    with np.errstate(over="ignore", invalid="ignore"):  # Adaptation can diverge.
        return np.square(np.asarray(predictions) - tasks.query_labels).mean((1, 2))


def compute_confidence_interval(scores: np.ndarray) -> float:
    """Returns the half-width of the normal 95% confidence interval of the mean."""
    return float(1.96 * scores.std(ddof=1, dtype=np.float64) / np.sqrt(len(scores)))
