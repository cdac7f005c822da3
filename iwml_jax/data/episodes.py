"""Samples tasks as row indices, on the device, with classes in proportion to their weights."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.errors import UserError
from iwml_jax.ops.validation import check_condition, get_array_module, is_traced

# Fills a task that cannot be sampled under `jit`. It is out of bounds for every array.
INVALID_ROW = np.iinfo(np.int32).min

# The lower bound on a log weight relative to the largest. It lets classes of weight zero complete
# a task whose domain has too few others.
_MIN_LOG_WEIGHT = -50
_EXCLUDED_PRIORITY = -100
# The domain of classes that have too few items for a task.
_EXCLUDED_DOMAIN = -1
# `sample_task_blocks` samples this many tasks a call, from at least this many padded classes.
_BLOCK_SIZE = 256


class ClassTable(NamedTuple):
    """Each class's first row, item count, domain and log sampling weight. All are `[classes]`."""

    starts: jax.Array
    counts: jax.Array
    domains: jax.Array
    log_weights: jax.Array


def _compute_log_weights(weights: ArrayLike, are_counts_valid: ArrayLike = True) -> jax.Array:
    """Checks `[classes]` weights and returns their logarithm, or NaN if they are invalid."""
    xp = get_array_module(weights, are_counts_valid)
    values = xp.asarray(weights, float)
    are_weights_valid = check_condition(
        xp.isfinite(values).all() & (values >= 0).all() & (values > 0).any(),
        "`weights` must be finite and non-negative, and at least one must be positive.",
    )
    is_valid = xp.logical_and(are_counts_valid, are_weights_valid)
    with np.errstate(divide="ignore"):
        return jnp.asarray(xp.where(is_valid, xp.log(values), xp.nan).astype(xp.float32))


def create_class_table(classes: ClassDataset) -> ClassTable:
    """Creates the table that samples each class in proportion to its frequency."""
    return ClassTable(
        starts=jnp.asarray(classes.starts.astype(np.int32)),
        counts=jnp.asarray(classes.counts.astype(np.int32)),
        domains=jnp.asarray(classes.domains.astype(np.int32)),
        log_weights=_compute_log_weights(classes.frequencies),
    )


def weighted_classes(counts: ArrayLike, weights: ArrayLike | None = None) -> ClassTable:
    """Creates the table for items that are sorted by class.

    Invalid values raise a `ValueError` if they are concrete. Under `jit` they give NaN log weights.

    Args:
      counts: `[classes]` non-negative integers, the number of items in each class.
      weights: `[classes]` non-negative sampling weights; uniform by default.
    """
    xp = get_array_module(counts)
    values = xp.asarray(counts)
    if weights is None:
        weights = np.ones(values.shape)
    weights_shape = get_array_module(weights).asarray(weights).shape
    if values.ndim != 1 or weights_shape != values.shape:
        raise UserError(
            f"`counts` and `weights` must be [classes], not {values.shape} and {weights_shape}."
        )
    with np.errstate(invalid="ignore"):
        sizes = values.astype(xp.int32)
    is_valid = check_condition(
        ((sizes == values) & (sizes >= 0)).all(), "`counts` must be non-negative integers."
    )
    return ClassTable(
        starts=jnp.asarray(xp.cumsum(sizes, dtype=xp.int32) - sizes),
        counts=jnp.asarray(sizes),
        domains=jnp.asarray(xp.zeros_like(sizes)),
        log_weights=_compute_log_weights(weights, is_valid),
    )


def _sample_items(key: jax.Array, sizes: jax.Array, item_count: int) -> jax.Array:
    """Samples `[len(sizes), item_count]` indices below each size, without replacement.

    Draw i is a rank among the indices not yet drawn, so the cost does not depend on the sizes.
    """
    positions = jnp.arange(item_count)
    ranks = jax.random.randint(key, (len(sizes), item_count), 0, sizes[:, None] - positions)

    def skip_drawn_index(ranks: jax.Array, position: jax.Array) -> tuple[jax.Array, None]:
        return ranks + ((positions > position) & (ranks >= ranks[:, position, None])), None

    indices, _ = jax.lax.scan(skip_drawn_index, ranks, positions, reverse=True)
    return indices


def _sample_classes(
    key: jax.Array, table: ClassTable, class_count: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Samples `class_count` classes of one domain without replacement (Gumbel top-k).

    Returns:
      `(class_indices, log_residual_weights, is_valid)`. The first two are `[class_count]`; a
      residual weight is the class weight divided by its inclusion probability. `is_valid` is false
      if the weights are invalid, or if the domain has too few classes.
    """
    domain_key, class_key, order_key = jax.random.split(key, 3)
    log_weights = jnp.maximum(table.log_weights - table.log_weights.max(), _MIN_LOG_WEIGHT)
    domain = table.domains[jax.random.categorical(domain_key, log_weights)]
    is_in_domain = table.domains == domain
    priorities = log_weights + jax.random.gumbel(class_key, log_weights.shape)
    priorities = jnp.where(is_in_domain, priorities, _EXCLUDED_PRIORITY)
    priorities = jnp.append(priorities, _EXCLUDED_PRIORITY)
    top_priorities, top_indices = jax.lax.top_k(priorities, class_count + 1)
    # Without the shuffle, a class's label would depend on its weight.
    class_indices = jax.random.permutation(order_key, top_indices[:class_count])
    margins = jnp.minimum(log_weights[class_indices] - top_priorities[class_count], 10)
    inclusion_probabilities = -jnp.expm1(-jnp.exp(margins))
    log_residual_weights = log_weights[class_indices] - jnp.log(inclusion_probabilities)
    has_valid_weights = (table.log_weights < jnp.inf).all() & jnp.isfinite(table.log_weights).any()
    is_valid = has_valid_weights & (is_in_domain.sum() >= class_count)
    return class_indices, log_residual_weights, is_valid


def _sample_task(
    key: jax.Array, table: ClassTable, ways: int, items: int
) -> tuple[jax.Array, jax.Array]:
    """Samples one task's `[ways, items]` rows, and its classes' `[ways]` log residual weights."""
    has_enough_items = table.counts >= items
    table = table._replace(
        log_weights=jnp.where(has_enough_items, table.log_weights, -jnp.inf),
        domains=jnp.where(has_enough_items, table.domains, _EXCLUDED_DOMAIN),
    )
    class_key, item_key = jax.random.split(key)
    class_indices, log_residual_weights, is_valid = _sample_classes(class_key, table, ways)
    item_indices = _sample_items(item_key, table.counts[class_indices], items)
    rows = table.starts[class_indices, None] + item_indices
    return jnp.where(is_valid, rows, INVALID_ROW), jnp.where(
        is_valid, log_residual_weights, jnp.nan
    )


def _check_table(table: ClassTable, ways: int, items: int) -> None:
    """Raises `UserError` if `table` cannot supply tasks of this shape. Tracers are not read."""
    if ways < 1 or items < 1:
        raise UserError(f"`ways` and `items` must be positive, not {ways} and {items}.")
    if ways > len(table.counts):
        raise UserError(f"`ways` is {ways}, but `table` has {len(table.counts)} classes.")
    if is_traced(table):
        return
    table = jax.device_get(table)
    if not (table.log_weights < np.inf).all():
        raise UserError("The `weights` of `table` contain NaN or infinite values.")
    has_enough_items = table.counts >= items
    sampled_domains = np.unique(table.domains[has_enough_items & (table.log_weights > -np.inf)])
    if sampled_domains.size == 0:
        raise UserError(f"`items` is {items}, but no class of positive weight has that many.")
    class_count = np.bincount(table.domains[has_enough_items])[sampled_domains].min()
    if class_count < ways:
        raise UserError(
            f"`ways` is {ways}, but a domain has only {class_count} classes with at least "
            f"`items` = {items} items."
        )


@partial(jax.jit, static_argnames=("count", "ways", "items"))
def _sample_rows(key: jax.Array, table: ClassTable, count: int, ways: int, items: int) -> jax.Array:
    sample_task = partial(_sample_task, table=table, ways=ways, items=items)
    rows, _ = jax.vmap(sample_task)(jax.random.split(key, count))
    return rows


def sample_tasks(key: jax.Array, table: ClassTable, count: int, ways: int, items: int) -> jax.Array:
    """Samples independent tasks, each of distinct classes from one domain.

    Classes with fewer than `items` items are skipped. If that leaves a domain with fewer than
    `ways` classes, or if the weights are invalid, a concrete `table` raises a `ValueError`. A
    traced one gives tasks whose rows are all −2³¹, for which `jnp.take` returns NaN.

    Args:
      key: a PRNG key.
      table: the classes.
      count: the number of tasks.
      ways: the number of classes in a task.
      items: the number of distinct items from each class.

    Returns:
      `[count, ways, items]` row indices.

    >>> table = weighted_classes(jnp.full(6, 10))
    >>> sample_tasks(jax.random.key(0), table, count=2, ways=5, items=3).shape
    (2, 5, 3)
    """
    _check_table(table, ways, items)
    return _sample_rows(key, table, count, ways, items)


@partial(jax.jit, static_argnames=("ways", "items"))
def _sample_block(
    key: jax.Array, table: ClassTable, start: int, ways: int, items: int
) -> jax.Array:
    def sample_rows(index: jax.Array) -> jax.Array:
        return _sample_task(jax.random.fold_in(key, index), table, ways, items)[0]

    return jax.vmap(sample_rows)(start + jnp.arange(_BLOCK_SIZE))


def sample_task_blocks(
    key: jax.Array, table: ClassTable, count: int, ways: int, items: int
) -> np.ndarray:
    """Computes `sample_tasks` outside `jit`, with one program for every `count` and similar tables.

    The tasks are the same, because a random value depends on its index and not on the array's size.
    """
    _check_table(table, ways, items)
    class_count = len(table.counts)
    padding = max(_BLOCK_SIZE, 2 ** (class_count - 1).bit_length()) - class_count
    table = jax.tree.map(lambda column: np.pad(np.asarray(column), (0, padding)), table)
    starts = range(0, count, _BLOCK_SIZE)
    return np.concatenate([_sample_block(key, table, i, ways, items) for i in starts])[:count]


def sample_pool(
    key: jax.Array, table: ClassTable, classes: int, count: int, ways: int, items: int
) -> tuple[jax.Array, jax.Array]:
    """Samples a pool of `classes` classes, and then `count` tasks from that pool.

    Returns:
      `(rows, tasks)`: the pool's `[classes * items]` row indices, and `[count, ways, items]`
      indices into the pool.
    """
    _check_table(table, classes, items)
    pool_key, task_key = jax.random.split(key)
    rows, log_residual_weights = _sample_task(pool_key, table, classes, items)
    pool = ClassTable(
        starts=items * jnp.arange(classes),
        counts=jnp.full(classes, items),
        domains=jnp.zeros(classes, int),
        log_weights=log_residual_weights,
    )
    return rows.ravel(), sample_tasks(task_key, pool, count, ways, items)
