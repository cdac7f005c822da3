"""Log density ratios of whole tasks, as functions of the tasks' rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.tree_util import Partial

from iwml_jax.importance import kde
from iwml_jax.importance.kernel import median_sigma
from iwml_jax.importance.tasks import TaskSet, convert_to_tasks, create_task_set
from iwml_jax.parallel.sharding import map_sharded
from iwml_jax.weighting.base import WeightingInputs

_SIGMA_SAMPLE_SIZE = 256

type LogRatioFunction = Callable[[TaskSet, TaskSet, TaskSet], jax.Array]


class _KdeFeatures(NamedTuple):
    train: jax.Array  # [rows, d]
    references: TaskSet
    target: TaskSet


def estimate_sigma(features: jax.Array) -> jax.Array:
    """Returns the median-distance σ of evenly spaced rows of `[n, d]` features."""
    return median_sigma(features[:: max(1, len(features) // _SIGMA_SAMPLE_SIZE)])


def _embed_for_kde(inputs: WeightingInputs, reference_count: int) -> _KdeFeatures:
    features = inputs.encoder.embed_rows(inputs.train.dataset.inputs)
    rows = inputs.train.sample_task_rows(inputs.key, reference_count, inputs.task_shape)
    references = create_task_set("references", features[rows.reshape(len(rows), -1)], None, 3)
    target = inputs.embed_target()
    if inputs.target.tasks is not None:
        target = target[inputs.target.tasks]
    return _KdeFeatures(jnp.asarray(features), references, convert_to_tasks("target", target, None))


def _compute_log_ratio(
    log_ratio_fn: LogRatioFunction, features: _KdeFeatures, rows: jax.Array
) -> jax.Array:
    tasks = create_task_set("tasks", features.train[rows], None, 3)
    return log_ratio_fn(tasks, features.references, features.target)


def create_direct_log_ratio(
    inputs: WeightingInputs, reference_count: int, log_ratio_fn: LogRatioFunction, **options: Any
) -> Partial:
    """Creates the function that applies `log_ratio_fn(tasks, references, target)` to task rows."""
    features = _embed_for_kde(inputs, reference_count)
    return Partial(_compute_log_ratio, Partial(log_ratio_fn, **options), features)


@partial(jax.jit, static_argnames="mesh")
def _compute_table_entries(
    features: jax.Array, others: TaskSet, sigma: jax.Array, mesh: Mesh
) -> jax.Array:
    return map_sharded(
        lambda shared, items: kde.compute_table_entries(items, *shared),
        (others, sigma),
        features,
        mesh,
    )


def create_table_log_ratio(inputs: WeightingInputs, reference_count: int) -> Partial:
    """Creates the function that reads the KDE ratio with one σ and one h from a table."""
    features = _embed_for_kde(inputs, reference_count)
    sigma = estimate_sigma(features.references.features.reshape(-1, features.train.shape[1]))
    table = kde.KdeTable(
        source=_compute_table_entries(features.train, features.references, sigma, inputs.mesh),
        target=_compute_table_entries(features.train, features.target, sigma, inputs.mesh),
        bandwidth=kde.compute_shared_bandwidth(features.references, features.target, sigma),
    )
    return Partial(kde.compute_table_log_ratio, table)
