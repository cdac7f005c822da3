"""Robust centring and scaling of feature columns, and replacement of isolated outliers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from iwml_jax.importance.kernel import compute_masked_median
from iwml_jax.importance.tasks import TaskSet

# A column's dispersion is this quantile of its nonzero deviations from the median. Ignoring
# zeros gives a sparse column the scale of its active values. A higher quantile would measure the
# gap to a minority domain, and so shrink the column that identifies it.
_DISPERSION_QUANTILE = 0.75
# A value is extreme if its distance from both the source's and the target's median exceeds this
# many dispersions of its column, plus this many norms of a vector of median dispersions.
_EXTREME_DISPERSIONS = 30
_EXTREME_NORMS = 8
# Extreme values are a domain, not outliers, if they are the majority of a source task's column, or
# if their fraction and count in a column of the target exceed these.
_MAX_OUTLIER_FRACTION = 0.05
_MAX_OUTLIER_COUNT = 2
# Features are multiplied by this first, so that the difference of two cannot overflow.
_HEADROOM_FACTOR = 0.25
_MAX_SCALED_MAGNITUDE = 1e12


class ColumnScaler(NamedTuple):
    """Statistics of each column, all `[d]`. The last three are in scaled units."""

    centre: jax.Array  # the source's median
    scale: jax.Array
    target_median: jax.Array
    lower_bound: jax.Array  # values outside the bounds are extreme
    upper_bound: jax.Array


def _divide_and_clip(values: jax.Array, scale: jax.Array) -> jax.Array:
    return jnp.clip(values / scale, -_MAX_SCALED_MAGNITUDE, _MAX_SCALED_MAGNITUDE)


def _compute_dispersions(deviations: jax.Array) -> jax.Array:
    """Computes `[d]` dispersions of `[d, n]` absolute deviations; 0 if a column is constant."""
    excluded_counts = ((1 - _DISPERSION_QUANTILE) * (deviations > 0).sum(1)).astype(int)
    ranks = deviations.shape[1] - 1 - excluded_counts
    return jnp.take_along_axis(jnp.sort(deviations, stable=False), ranks[:, None], axis=1)[:, 0]


def fit_column_scaler(
    source_items: jax.Array, target_items: jax.Array, standardize: jax.Array
) -> ColumnScaler:
    """Fits a scaler, which is a constant for differentiation.

    The source and the target each deviate from their own median, so a shift between them does not
    inflate a column's scale.

    Args:
      source_items: `[n, d]`, a sample of the source.
      target_items: `[n, d]`, a sample of the target.
      standardize: whether each column has its own scale. Otherwise all share the median scale.
    """
    samples = jnp.stack([source_items.T, target_items.T], axis=1)
    samples = jax.lax.stop_gradient(samples) * _HEADROOM_FACTOR
    medians = jnp.sort(samples, stable=False)[..., samples.shape[-1] // 2]
    shifts = medians[:, 1] - medians[:, 0]
    dispersions = _compute_dispersions(
        jnp.abs(samples - medians[..., None]).reshape(len(samples), -1)
    )
    dispersions = jnp.where(dispersions > 0, dispersions, jnp.abs(shifts))

    is_varying = dispersions > 0
    median_dispersion = compute_masked_median(dispersions, is_varying)
    median_dispersion = jnp.where(is_varying.any() & (median_dispersion > 0), median_dispersion, 1)
    scale = jnp.where(standardize & is_varying, dispersions, median_dispersion)

    target_median = _divide_and_clip(shifts, scale)
    margin = _EXTREME_DISPERSIONS * (dispersions / scale) + _EXTREME_NORMS * len(scale) ** 0.5
    return ColumnScaler(
        centre=medians[:, 0],
        scale=scale,
        target_median=target_median,
        lower_bound=jnp.minimum(target_median, 0) - margin,
        upper_bound=jnp.maximum(target_median, 0) + margin,
    )


def scale_tasks(scaler: ColumnScaler, tasks: TaskSet) -> TaskSet:
    """Centres and scales the features, and sets the padding to zero."""
    features = _divide_and_clip(tasks.features * _HEADROOM_FACTOR - scaler.centre, scaler.scale)
    return TaskSet(jnp.where(tasks.mask[..., None], features, 0), tasks.mask)


def scale_sigma(scaler: ColumnScaler, sigma: jax.Array) -> jax.Array:
    """Converts a kernel bandwidth to the units of a scaler whose columns share one scale."""
    scaled_sigma = _divide_and_clip(sigma * _HEADROOM_FACTOR, scaler.scale[0])
    return jnp.maximum(scaled_sigma, 1 / _MAX_SCALED_MAGNITUDE)


def _find_extreme_values(scaler: ColumnScaler, features: jax.Array) -> jax.Array:
    return (features < scaler.lower_bound) | (features > scaler.upper_bound)


def find_domain_columns(scaler: ColumnScaler, source: TaskSet, target: TaskSet) -> jax.Array:
    """Returns a `[d]` mask of the columns whose extreme scaled values are a domain."""
    source_counts = _find_extreme_values(scaler, source.features).sum(1)
    is_source_domain = (2 * source_counts > source.mask.sum(1, keepdims=True)).any(0)
    target_counts = _find_extreme_values(scaler, target.features).sum((0, 1))
    max_count = jnp.maximum(_MAX_OUTLIER_FRACTION * target.mask.sum(), _MAX_OUTLIER_COUNT)
    return is_source_domain | (target_counts > max_count)


def replace_outliers(
    scaler: ColumnScaler, features: jax.Array, is_domain_column: jax.Array, median: jax.Array | int
) -> jax.Array:
    """Replaces the extreme values of scaled `[..., d]` features by `median`, except a domain's."""
    return jnp.where(_find_extreme_values(scaler, features) & ~is_domain_column, median, features)
