"""The unbiased squared maximum mean discrepancy between tasks (Eq. 13)."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from iwml_jax.errors import UserError
from iwml_jax.importance.blocks import map_in_blocks
from iwml_jax.importance.kernel import (
    MAX_MAGNITUDE,
    apply_gaussian,
    compute_kernel_matrix,
    compute_unit_factor,
    rescale_tasks,
)
from iwml_jax.importance.tasks import (
    TaskSet,
    check_feature_counts,
    create_task_set,
    create_value_checks,
    normalize_mask,
)
from iwml_jax.ops.distances import compute_squared_distances
from iwml_jax.ops.validation import Checks, create_positivity_check, jit_with_checks


def _compute_within_mean(task: TaskSet, sigma: jax.Array) -> jax.Array:
    """Computes one task's mean kernel value off the diagonal, for each element of `sigma`.

    A task of one item has no pairs, and gives k(x, x) = 1.
    """
    indices = jnp.arange(len(task.mask))

    def sum_row(index: jax.Array) -> jax.Array:
        distances = compute_squared_distances(task.features[index][None], task.features)[0]
        is_pair = task.mask[index] & task.mask & (indices != index)
        return jnp.where(is_pair, apply_gaussian(distances, sigma[..., None]), 0).sum(-1)

    total = map_in_blocks(sum_row, indices, len(indices) * sigma.size).sum(0)
    item_count = task.mask.sum().astype(total.dtype)
    pair_count = item_count * (item_count - 1)
    return jnp.where(pair_count > 0, total / jnp.maximum(pair_count, 1), 1)


def compute_within_means(tasks: TaskSet, sigma: ArrayLike) -> jax.Array:
    """Computes each task's mean kernel value off the diagonal: `[tasks, *sigma.shape]`."""
    sigmas = jnp.asarray(sigma)
    elements_per_task = tasks.mask.shape[1] ** 2 * sigmas.size
    return map_in_blocks(lambda task: _compute_within_mean(task, sigmas), tasks, elements_per_task)


def compute_cross_table(items: jax.Array, others: TaskSet, sigma: ArrayLike) -> jax.Array:
    """Computes the mean kernel value of each `[n, d]` item with each task: `[n, others]`."""
    other_items = others.features.reshape(others.mask.size, -1)
    item_weights = normalize_mask(others.mask)

    def compute_row(item: jax.Array) -> jax.Array:
        kernel = compute_kernel_matrix(item[None], other_items, sigma)
        return (kernel.reshape(others.mask.shape) * item_weights).sum(1)

    return map_in_blocks(compute_row, items, others.mask.size)


def compute_task_distances(tasks: TaskSet, others: TaskSet, sigma: jax.Array) -> jax.Array:
    """Computes `mmd2_matrix` without validating or rescaling the arguments."""

    def compute_row(inputs: tuple[TaskSet, jax.Array]) -> jax.Array:
        task, task_sigma = inputs
        cross_table = compute_cross_table(task.features, others, task_sigma)
        cross_means = (cross_table * normalize_mask(task.mask)[:, None]).sum(0)
        return _compute_within_mean(task, task_sigma) - 2 * cross_means

    task_count, item_count = tasks.mask.shape
    inputs = (tasks, jnp.broadcast_to(sigma, task_count))
    rows = map_in_blocks(compute_row, inputs, item_count * (others.mask.size + item_count))
    return rows + compute_within_means(others, sigma).T


def _compute_rescaled_distances(tasks: TaskSet, others: TaskSet, sigma: ArrayLike) -> jax.Array:
    """Computes task distances in units of about σ, in which squares neither overflow nor vanish."""
    sigmas = jnp.asarray(sigma, tasks.features.dtype)
    factor = compute_unit_factor(sigmas)
    sigmas = jnp.maximum(sigmas * factor, 1 / MAX_MAGNITUDE)
    return compute_task_distances(
        rescale_tasks(tasks, factor), rescale_tasks(others, factor), sigmas
    )


@jit_with_checks
def _compute_checked_matrix(
    tasks: ArrayLike,
    others: ArrayLike,
    sigma: ArrayLike,
    tasks_mask: ArrayLike | None,
    others_mask: ArrayLike | None,
) -> tuple[jax.Array, Checks]:
    row_tasks = create_task_set("tasks", tasks, tasks_mask, 3)
    column_tasks = create_task_set("others", others, others_mask, 3)
    check_feature_counts(tasks=row_tasks, others=column_tasks)
    sigmas = jnp.asarray(sigma)
    if sigmas.shape not in ((), (len(row_tasks.mask),)):
        raise UserError(f"`sigma` must be a scalar or one for each task, not {sigmas.shape}.")
    checks = create_positivity_check("sigma", sigmas)
    for name, task_set, mask in (
        ("tasks", row_tasks, tasks_mask),
        ("others", column_tasks, others_mask),
    ):
        checks |= create_value_checks(name, task_set, mask)
        checks[f"The mask of `{name}` leaves a task with no items."] = task_set.mask.any(1).all()
    return _compute_rescaled_distances(row_tasks, column_tasks, sigmas), checks


def mmd2_matrix(
    tasks: ArrayLike,
    others: ArrayLike,
    sigma: ArrayLike,
    *,
    tasks_mask: ArrayLike | None = None,
    others_mask: ArrayLike | None = None,
) -> jax.Array:
    """Computes `mmd2` between every task and every other task, one block at a time.

    Args:
      tasks: `[A, n, d]`.
      others: `[B, m, d]`.
      sigma: the kernel's bandwidth: a scalar, or `[A]` for one per row.
      tasks_mask: `[A, n]`, false for padding.
      others_mask: `[B, m]`, false for padding.

    Returns:
      `[A, B]`.

    >>> mmd2_matrix(jnp.zeros((3, 5, 2)), jnp.ones((4, 6, 2)), 1.0).shape
    (3, 4)
    """
    return _compute_checked_matrix(tasks, others, sigma, tasks_mask, others_mask)


@jit_with_checks
def _compute_checked_mmd2(
    x: ArrayLike, y: ArrayLike, sigma: ArrayLike, x_mask: ArrayLike | None, y_mask: ArrayLike | None
) -> tuple[jax.Array, Checks]:
    x_task = create_task_set("x", x, x_mask, 2).add_task_axis()
    y_task = create_task_set("y", y, y_mask, 2).add_task_axis()
    check_feature_counts(x=x_task, y=y_task)
    if jnp.ndim(sigma) != 0:
        raise UserError(f"`sigma` must be a scalar; its shape is {jnp.shape(sigma)}.")
    checks = create_value_checks("x", x_task, x_mask) | create_value_checks("y", y_task, y_mask)
    checks |= create_positivity_check("sigma", sigma)
    return _compute_rescaled_distances(x_task, y_task, sigma)[0, 0], checks


def mmd2(
    x: ArrayLike,
    y: ArrayLike,
    sigma: ArrayLike,
    *,
    x_mask: ArrayLike | None = None,
    y_mask: ArrayLike | None = None,
) -> jax.Array:
    """Computes the unbiased MMD² of two samples under a Gaussian kernel, in linear memory.

    It is the mean of k within x off the diagonal, plus the same within y, minus twice the mean of
    k between x and y.

    Args:
      x: `[n, d]`.
      y: `[m, d]`.
      sigma: the kernel's bandwidth.
      x_mask: `[n]`, false for padding.
      y_mask: `[m]`, false for padding.

    Returns:
      A scalar, which can be negative.

    >>> round(float(mmd2(jnp.zeros((3, 2)), jnp.ones((4, 2)), 1.0)), 3)
    1.264
    """
    return _compute_checked_mmd2(x, y, sigma, x_mask, y_mask)
