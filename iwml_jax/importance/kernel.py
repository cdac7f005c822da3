"""The Gaussian kernel and its median bandwidth."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from iwml_jax.importance.tasks import (
    TaskSet,
    check_feature_counts,
    create_task_set,
    create_value_checks,
)
from iwml_jax.ops.distances import compute_robust_centre, compute_squared_distances
from iwml_jax.ops.validation import Checks, create_positivity_check, jit_with_checks

# A median over pairs uses at most this many items or tasks, which bounds its memory.
MAX_MEDIAN_ITEMS = 1024
# Rescaled features are clipped to this magnitude, so that squared distances cannot overflow.
MAX_MAGNITUDE = 1e15
# The error of a float32 squared distance, relative to the squared norms of the centred items.
_ROUNDING_TOLERANCE = 1e-5


def compute_unit_factor(magnitudes: jax.Array) -> jax.Array:
    """Returns a power of two near the reciprocal of the geometric mean of `magnitudes`."""
    _, exponents = jnp.frexp(jax.lax.stop_gradient(magnitudes))
    exponent = exponents.mean().astype(int).clip(-120, 120)
    return jnp.ldexp(jnp.ones((), magnitudes.dtype), -exponent)


def rescale_tasks(tasks: TaskSet, factor: jax.Array) -> TaskSet:
    """Multiplies the features by `factor`, and clips them to `MAX_MAGNITUDE`."""
    return TaskSet(jnp.clip(tasks.features * factor, -MAX_MAGNITUDE, MAX_MAGNITUDE), tasks.mask)


def apply_gaussian(distances: jax.Array, sigma: ArrayLike) -> jax.Array:
    """Computes exp(−distances / 2σ²) elementwise, from squared distances."""
    return jnp.exp(distances * (-0.5 / jnp.square(sigma)))


def compute_kernel_matrix(x: jax.Array, y: jax.Array, sigma: ArrayLike) -> jax.Array:
    """Computes `gaussian_kernel` without validating the arguments."""
    return apply_gaussian(compute_squared_distances(x, y), sigma)


@jit_with_checks
def _compute_checked_kernel(
    x: ArrayLike, y: ArrayLike, sigma: ArrayLike
) -> tuple[jax.Array, Checks]:
    x_items = create_task_set("x", x, None, 2)
    y_items = create_task_set("y", y, None, 2)
    check_feature_counts(x=x_items, y=y_items)
    checks = create_value_checks("x", x_items, None) | create_value_checks("y", y_items, None)
    checks |= create_positivity_check("sigma", sigma)
    factor = compute_unit_factor(jnp.asarray(sigma, x_items.features.dtype))
    x_items = rescale_tasks(x_items, factor)
    y_items = rescale_tasks(y_items, factor)
    return compute_kernel_matrix(x_items.features, y_items.features, sigma * factor), checks


def gaussian_kernel(
    x: jax.Array,
    y: jax.Array,
    sigma: ArrayLike,
    *,
    encoder: Callable[[jax.Array], jax.Array] | None = None,
) -> jax.Array:
    """Computes k(x, y) = exp(−‖g(x) − g(y)‖² / 2σ²) for all pairs (Eq. 14).

    Args:
      x: `[n, d]`, or `n` inputs of `encoder`.
      y: `[m, d]`, or `m` inputs of `encoder`.
      sigma: the bandwidth.
      encoder: g, which makes this the deep kernel. By default the identity.

    Returns:
      The `[n, m]` kernel matrix.

    >>> round(float(gaussian_kernel(jnp.zeros((1, 2)), jnp.ones((1, 2)), 1.0)[0, 0]), 3)
    0.368
    """
    if encoder is not None:
        x = encoder(x)
        y = encoder(y)
    return _compute_checked_kernel(x, y, sigma)


def compute_masked_median(values: jax.Array, mask: jax.Array) -> jax.Array:
    """Computes the median of the `[n]` values where `mask` is true, or infinity if it never is."""
    count = jnp.maximum(mask.sum(), 1)
    sorted_values = jnp.sort(jnp.where(mask, values, jnp.inf), stable=False)
    return sorted_values[(count - 1) // 2] / 2 + sorted_values[count // 2] / 2


def compute_positive_median(
    values: jax.Array, mask: jax.Array, tolerance: float = 0.0
) -> jax.Array:
    """Computes the median of the masked `[n]` values, as a scale that is safe to divide by.

    Returns:
      The median, unless it is at most `tolerance` times the mean absolute value, which then
      replaces it. If all values are zero, one.
    """
    if values.size == 0:
        return jnp.ones((), values.dtype)
    median = compute_masked_median(values, mask)
    magnitude = (jnp.where(mask, jnp.abs(values), 0) / jnp.maximum(mask.sum(), 1)).sum()
    scale = jnp.where(median > tolerance * magnitude + 1e-30, median, magnitude)
    return jnp.where(magnitude > 1e-30, scale, 1)


def _subsample_items(items: TaskSet) -> TaskSet:
    """Returns a fixed random sample of at most `MAX_MEDIAN_ITEMS` items, unmasked ones first."""
    if len(items.mask) <= MAX_MEDIAN_ITEMS:
        return items
    order = jnp.asarray(np.random.default_rng(0).permutation(len(items.mask)))
    return items.take(order[jnp.argsort(~items.mask[order])[:MAX_MEDIAN_ITEMS]])


def compute_median_sigma(items: TaskSet) -> jax.Array:
    """Computes `median_sigma` of one task, without validating or rescaling it."""
    features, mask = _subsample_items(items)
    squared_norms = jnp.square(features - compute_robust_centre(features)).sum(1)
    distances = compute_squared_distances(features, features)
    # Duplicate items must have distance zero, or their rounding error could become σ.
    distances = jnp.where(distances > _ROUNDING_TOLERANCE * squared_norms, distances, 0)
    rows, columns = np.triu_indices(len(mask), 1)
    return jnp.sqrt(compute_positive_median(distances[rows, columns], mask[rows] & mask[columns]))


@jit_with_checks
def _compute_checked_sigma(x: ArrayLike, mask: ArrayLike | None) -> tuple[jax.Array, Checks]:
    items = create_task_set("x", x, mask, 2)
    factor = compute_unit_factor(jnp.abs(items.features).max(1))
    sigma = compute_median_sigma(rescale_tasks(items, factor)) / factor
    is_constant = (items.features == items.features[0]).all()
    return jnp.where(is_constant, 1, sigma), create_value_checks("x", items, mask)


def median_sigma(x: ArrayLike, mask: ArrayLike | None = None) -> jax.Array:
    """Computes the σ whose square is the median squared distance between two items.

    Args:
      x: `[n, d]`. Above 1,024 items, the median is that of a fixed random sample of 1,024.
      mask: `[n]`, false for padding.

    Returns:
      A positive scalar. The mean replaces a median of zero, and identical items give one.

    >>> float(median_sigma(jnp.array([[0.0], [2.0], [4.0]])))
    2.0
    """
    return _compute_checked_sigma(x, mask)
