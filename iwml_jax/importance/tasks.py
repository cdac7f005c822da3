"""Sets of tasks as padded arrays: construction, validation and sampling of items."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from iwml_jax.errors import UserError
from iwml_jax.ops.validation import Checks

_GOLDEN_RATIO = (1 + 5**0.5) / 2
# Up to this size, a linear search costs less than compiling the loop of a binary search.
_MAX_LINEAR_SEARCH_SIZE = 2048


class TaskSet(NamedTuple):
    """Features `[..., items, d]` and a mask `[..., items]` that is false for padding."""

    features: jax.Array
    mask: jax.Array

    def take(self, indices: jax.Array | slice) -> Self:
        """Returns the tasks at `indices`."""
        return type(self)(self.features[indices], self.mask[indices])

    def add_task_axis(self) -> Self:
        """Returns `[items, d]` features as a set of one task."""
        return type(self)(self.features[None], self.mask[None])


def create_task_set(name: str, features: ArrayLike, mask: ArrayLike | None, rank: int) -> TaskSet:
    """Checks the shape of the argument `name`, and overwrites its padding with an unmasked item.

    No value in the padding, NaN included, can then reach a mean or a gradient.
    """
    values = jnp.asarray(features)
    if values.ndim != rank or values.size == 0:
        layout = "[items, features]" if rank == 2 else "[tasks, items, features]"
        raise UserError(f"`{name}` must be a non-empty {layout} array, not {values.shape}.")
    values = values.astype(jnp.promote_types(values.dtype, jnp.float32))
    mask_shape = values.shape[:-1]
    if mask is None:
        return TaskSet(values, jnp.ones(mask_shape, bool))
    is_item = jnp.asarray(mask, bool)
    if is_item.shape != mask_shape:
        raise UserError(f"The mask of `{name}` must have shape {mask_shape}, not {is_item.shape}.")
    values = jnp.where(is_item[..., None], values, 0)
    first_items = jnp.take_along_axis(values, is_item.argmax(-1)[..., None, None], axis=-2)
    return TaskSet(jnp.where(is_item[..., None], values, first_items), is_item)


def convert_to_tasks(name: str, features: ArrayLike, mask: ArrayLike | None) -> TaskSet:
    """Creates a task set from tasks `[U, m, d]`, or from ungrouped items `[m, d]` as one task."""
    if jnp.ndim(features) == 2:
        return create_task_set(name, features, mask, 2).add_task_axis()
    return create_task_set(name, features, mask, 3)


def check_feature_counts(**task_sets: TaskSet) -> None:
    """Raises `UserError` unless the named arguments have the same number of features."""
    counts = {name: tasks.features.shape[-1] for name, tasks in task_sets.items()}
    if len(set(counts.values())) > 1:
        description = ", ".join(f"`{name}` has {count}" for name, count in counts.items())
        raise UserError(f"The numbers of features differ: {description}.")


def create_value_checks(name: str, tasks: TaskSet, mask: ArrayLike | None) -> Checks:
    """Returns the checks of the argument `name`, given its task set and its original mask."""
    checks = {f"`{name}` contains NaN or infinite values.": jnp.isfinite(tasks.features).all()}
    if mask is not None:
        is_boolean = (jnp.asarray(mask) == tasks.mask).all()
        checks[f"The mask of `{name}` must contain only booleans, or 0 and 1."] = is_boolean
        checks[f"The mask of `{name}` excludes every item."] = tasks.mask.any()
    return checks


def normalize_mask(mask: jax.Array) -> jax.Array:
    """Converts a mask to weights that sum to one over the last axis, or to zero if it is empty."""
    return mask / jnp.maximum(mask.sum(-1, keepdims=True), 1)


def _search_sorted(sorted_values: jax.Array, queries: ArrayLike) -> jax.Array:
    method = "compare_all" if len(sorted_values) <= _MAX_LINEAR_SEARCH_SIZE else "scan"
    return jnp.searchsorted(sorted_values, queries, method=method)


def invert_cdf(probabilities: jax.Array, quantiles: ArrayLike) -> jax.Array:
    """Returns the index of the category at each quantile in (0, 1]."""
    cumulative = jnp.cumsum(probabilities)
    return _search_sorted(cumulative, quantiles * cumulative[-1])


def _gather_items(tasks: TaskSet, task_indices: jax.Array, ranks: jax.Array) -> jax.Array:
    """Returns, for each task index, the unmasked item of that rank: `[count, d]`."""
    cumulative_counts = jnp.cumsum(tasks.mask.ravel())
    item_counts = tasks.mask.sum(1)
    offsets = cumulative_counts.reshape(tasks.mask.shape)[:, -1] - item_counts
    rows = _search_sorted(cumulative_counts, offsets[task_indices] + ranks + 1)
    return tasks.features.reshape(tasks.mask.size, -1)[rows]


def sample_items(
    keys: jax.Array, tasks: TaskSet, probabilities: jax.Array, count: int
) -> jax.Array:
    """Samples `[count, d]` items in random order, stratified by the `[T]` task `probabilities`.

    The three `keys` select the tasks, the items and their order.
    """
    task_key, item_key, order_key = keys
    quantiles = (jnp.arange(count) + jax.random.uniform(task_key, (count,))) / count
    task_indices = invert_cdf(probabilities, jnp.maximum(quantiles, 1e-9))
    task_indices = jax.random.permutation(order_key, task_indices)
    ranks = jax.random.randint(item_key, (count,), 0, tasks.mask.sum(1)[task_indices])
    return _gather_items(tasks, task_indices, ranks)


def select_items(tasks: TaskSet, probabilities: jax.Array, count: int) -> jax.Array:
    """Selects `[count, d]` items deterministically, stratified by the `[T]` task `probabilities`.

    The ranks within tasks are a low-discrepancy sequence, which periodic data cannot alias.
    """
    positions = np.arange(count) + 0.5
    task_indices = invert_cdf(probabilities, positions / count)
    fractions = positions * _GOLDEN_RATIO % 1
    ranks = (tasks.mask.sum(1)[task_indices] * fractions).astype(int)
    return _gather_items(tasks, task_indices, ranks)
