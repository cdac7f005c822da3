"""Kernel density estimates over tasks, and their ratio (Eq. 8–11, Algorithm 1)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp
from jax.typing import ArrayLike

from iwml_jax.importance.blocks import map_in_blocks
from iwml_jax.importance.kernel import (
    MAX_MEDIAN_ITEMS,
    compute_median_sigma,
    compute_positive_median,
)
from iwml_jax.importance.mmd import (
    compute_cross_table,
    compute_task_distances,
    compute_within_means,
)
from iwml_jax.importance.tasks import TaskSet, normalize_mask
from iwml_jax.ops.distances import compute_squared_distances
from iwml_jax.ops.validation import Checks, create_positivity_check, jit_with_checks

# Below this, differences in MMD² between tasks of usual sizes are sampling noise.
_MIN_SHARED_SQUARED_BANDWIDTH = 1e-3
# MMD² is at most 2, so a smaller value than this is float32 rounding error.
_MIN_SQUARED_BANDWIDTH = 1e-6
# A median MMD² below this fraction of the mean magnitude counts as zero.
_MEDIAN_TOLERANCE = 1e-5
# A finite table entry that makes a task with no items contribute zero density.
_EMPTY_TASK_DISTANCE = 1e12


def _compute_log_density(
    distances: jax.Array, bandwidth: ArrayLike, mask: jax.Array | None = None
) -> jax.Array:
    exponents = distances * (-0.5 / jnp.square(jnp.asarray(bandwidth)))[..., None]
    if mask is None:
        return logsumexp(exponents, axis=-1) - jnp.log(distances.shape[-1])
    return logsumexp(exponents, axis=-1, where=mask) - jnp.log(mask.sum(-1))


@jit_with_checks
def _compute_checked_log_density(
    distances: jax.Array, bandwidth: ArrayLike, mask: jax.Array | None
) -> tuple[jax.Array, Checks]:
    checks = create_positivity_check("bandwidth", bandwidth)
    is_included = None
    if mask is not None:
        is_included = mask.astype(bool)
        checks["`mask` must contain only booleans, or 0 and 1."] = (mask == is_included).all()
        checks["`mask` excludes every reference of a row."] = is_included.any(-1).all()
        distances = jnp.where(is_included, distances, 0)
    checks["`distances` contains NaN or negative infinity."] = (distances > -jnp.inf).all()
    return _compute_log_density(distances, bandwidth, is_included), checks


def log_density(
    distances: jax.Array, bandwidth: ArrayLike, *, mask: jax.Array | None = None
) -> jax.Array:
    """Computes the log of the mean of exp(−MMD² / 2h²) over reference tasks (Eq. 8, 9).

    The paper's normaliser Z is omitted: it is the same for every task, so it cancels in weights.

    Args:
      distances: `[..., references]`, MMD² to each reference.
      bandwidth: h, a scalar or `[...]`.
      mask: `[..., references]`, false for a reference to exclude.

    Returns:
      `[...]`.

    >>> float(log_density(jnp.array([2.0]), 1.0))
    -1.0
    """
    return _compute_checked_log_density(distances, bandwidth, mask)


def _compute_median_log_ratio(
    source_distances: jax.Array,
    target_distances: jax.Array,
    source_mask: jax.Array | None,
    target_mask: jax.Array,
    tolerance: float,
    is_signed: ArrayLike = False,
) -> jax.Array:
    """Computes `[T]` log ratios. Each task's h² is its median absolute distance to the source."""
    if source_mask is None:
        source_mask = jnp.ones(source_distances.shape, bool)
    compute_medians = jax.vmap(compute_positive_median, (0, 0, None))
    values = jnp.where(is_signed, source_distances, jnp.abs(source_distances))
    medians = compute_medians(values, source_mask, tolerance)
    bandwidth = jnp.sqrt(jnp.maximum(medians, _MIN_SQUARED_BANDWIDTH))
    target_log_density = _compute_log_density(target_distances, bandwidth, target_mask)
    return target_log_density - _compute_log_density(source_distances, bandwidth, source_mask)


@jax.jit
def compute_paper_log_ratio(
    tasks: TaskSet,
    references: TaskSet,
    target: TaskSet,
    usable: jax.Array | None = None,
    is_signed: ArrayLike = False,
) -> jax.Array:
    """Computes log p_TE − log p_TR of each task, with the paper's bandwidths for each task.

    σ² is the median squared distance within the task. h² is its median |MMD²| to the source
    references, and is used for both densities. Unbiased estimates of MMD² can be negative, so their
    signed median can be arbitrarily close to zero, which gives one task nearly all the weight.

    Args:
      tasks: the `T` tasks to score.
      references: `R` source tasks.
      target: the unlabelled target tasks.
      usable: `[T, R]`, false where a task is that reference.
      is_signed: whether h² is the signed median instead.

    Returns:
      `[T]`.
    """
    sigma = map_in_blocks(compute_median_sigma, tasks, tasks.mask.shape[1] ** 2)
    source_distances = compute_task_distances(tasks, references, sigma)
    target_distances = compute_task_distances(tasks, target, sigma)
    return _compute_median_log_ratio(
        source_distances, target_distances, usable, target.mask.any(1), _MEDIAN_TOLERANCE, is_signed
    )


def _compute_moments(tasks: TaskSet) -> tuple[jax.Array, jax.Array]:
    """Computes each task's mean `[T, d]` and total variance `[T]`."""
    item_weights = normalize_mask(tasks.mask)[..., None]
    means = (item_weights * tasks.features).sum(1)
    return means, (item_weights * jnp.square(tasks.features - means[:, None])).sum((1, 2))


def compute_mean_distance_log_ratio(
    tasks: TaskSet, references: TaskSet, target: TaskSet
) -> jax.Array:
    """Computes the paper's log ratio with the items' mean squared distance for MMD² (Eq. 16)."""
    means, variances = _compute_moments(tasks)

    def compute_distances(others: TaskSet) -> jax.Array:
        other_means, other_variances = _compute_moments(others)
        return compute_squared_distances(means, other_means) + variances[:, None] + other_variances

    return _compute_median_log_ratio(
        compute_distances(references), compute_distances(target), None, target.mask.any(1), 0.0
    )


@jax.jit
def compute_shared_bandwidth(references: TaskSet, target: TaskSet, sigma: jax.Array) -> jax.Array:
    """Computes one h for both densities: h² is the median MMD² among the target tasks.

    For a target of one task, it is the median among the source references.
    """
    tasks = target if len(target.mask) > 1 else references
    stride = math.ceil(len(tasks.mask) / MAX_MEDIAN_ITEMS)
    tasks = tasks.take(slice(None, None, stride))
    distances = compute_task_distances(tasks, tasks, sigma)
    has_items = tasks.mask.any(1)
    is_pair = has_items[:, None] & has_items & ~jnp.eye(len(distances), dtype=bool)
    median = compute_positive_median(distances.ravel(), is_pair.ravel(), _MEDIAN_TOLERANCE)
    return jnp.sqrt(jnp.maximum(median, _MIN_SHARED_SQUARED_BANDWIDTH))


class KdeTable(NamedTuple):
    """Each item's contribution to the MMD² to each reference task, and the bandwidth h.

    With one σ, a task's MMD² to a reference is the mean of its items' entries plus a term that
    depends on the task alone. With one h, that term cancels in the ratio, so the table is exact.
    """

    source: jax.Array  # [items, source references]
    target: jax.Array  # [items, target tasks]
    bandwidth: jax.Array


def compute_table_entries(items: jax.Array, others: TaskSet, sigma: jax.Array) -> jax.Array:
    """Computes the source or target entries of a `KdeTable` for `[n, d]` items: `[n, others]`."""
    entries = compute_within_means(others, sigma) - 2 * compute_cross_table(items, others, sigma)
    return jnp.where(others.mask.any(1), entries, _EMPTY_TASK_DISTANCE)


@jax.jit
def create_kde_table(
    items: jax.Array,
    references: TaskSet,
    target: TaskSet,
    sigma: jax.Array,
    bandwidth: jax.Array | None = None,
) -> KdeTable:
    """Tabulates the `[items, d]` features from which tasks will be composed."""
    if bandwidth is None:
        bandwidth = compute_shared_bandwidth(references, target, sigma)
    return KdeTable(
        source=compute_table_entries(items, references, sigma),
        target=compute_table_entries(items, target, sigma),
        bandwidth=bandwidth,
    )


@jax.jit
def compute_table_log_ratio(
    table: KdeTable, rows: jax.Array, mask: jax.Array | None = None, usable: jax.Array | None = None
) -> jax.Array:
    """Computes log p_TE − log p_TR of tasks whose items are rows of the table.

    Args:
      table: the result of `create_kde_table`.
      rows: `[T, n]`, each task's row indices.
      mask: `[T, n]`, false for padding.
      usable: `[T, R]`, false where a task is that source reference.

    Returns:
      `[T]`.
    """

    def compute_log_ratio(task: tuple[jax.Array, jax.Array, jax.Array | None]) -> jax.Array:
        task_rows, item_mask, reference_mask = task
        item_weights = normalize_mask(item_mask)[:, None]
        target_distances = (table.target[task_rows] * item_weights).sum(0)
        source_distances = (table.source[task_rows] * item_weights).sum(0)
        target_log_density = _compute_log_density(target_distances, table.bandwidth)
        source_log_density = _compute_log_density(source_distances, table.bandwidth, reference_mask)
        return target_log_density - source_log_density

    if mask is None:
        mask = jnp.ones(rows.shape, bool)
    column_count = table.source.shape[1] + table.target.shape[1]
    return map_in_blocks(compute_log_ratio, (rows, mask, usable), rows.shape[1] * column_count)
