"""Null distributions of the source-target MMD², from permutations of whole tasks or classes.

In each permutation, a sample of source classes is the pseudo-target. Its distance to the remaining
classes is about inversely proportional to its class count, so a test must know or estimate that.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from iwml_jax.importance.blocks import map_in_blocks
from iwml_jax.importance.embedding import FREQUENCY_COUNT, compute_fourier_features
from iwml_jax.importance.tasks import TaskSet, normalize_mask
from iwml_jax.ops.distances import compute_squared_distances, exact_matmul

PERMUTATION_COUNT = 499
SIGNIFICANCE_LEVEL = 0.05

# The class counts that are simulated: a geometric sequence of this length within this range.
_CLASS_COUNT_RANGE = (2, 128)
_GRID_SIZE = 6
# Covariances are compared in a random projection to at most this many dimensions.
_MAX_COVARIANCE_WIDTH = 16
# The norm of a projected item is clipped to this multiple of σ, which bounds an outlier's effect.
_MAX_PROJECTED_NORM = 2.0
# This fraction of the source classes is assumed to be no more dispersed than a target class.
_CLASS_DISPERSION_QUANTILE = 0.95
_EPSILON = 1e-12


class Moments(NamedTuple):
    """Means over items. Those of a mixture are linear in those of its components."""

    embedding: jax.Array  # [..., 2 * FREQUENCY_COUNT], of the Fourier features
    first: jax.Array  # [..., r], of the projected items
    second: jax.Array  # [..., r * r], of their outer products


def compute_critical_value(null_statistics: jax.Array) -> jax.Array:
    """Computes the largest critical value of the rows of `[rows, PERMUTATION_COUNT]` statistics."""
    rank = round(SIGNIFICANCE_LEVEL * (1 + PERMUTATION_COUNT))
    largest_statistics, _ = jax.lax.top_k(null_statistics, rank)
    return largest_statistics.min(1).max()


def _sample_classes(gumbel_noise: jax.Array, probabilities: jax.Array, count: int) -> jax.Array:
    """Samples `[PERMUTATION_COUNT, count]` class indices without replacement (Gumbel top-k)."""
    _, indices = jax.lax.top_k(jnp.log(probabilities) + gumbel_noise, count)
    return indices


def _split_mean(
    mean: jax.Array, values: jax.Array, probabilities: jax.Array, is_pseudo_target: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Computes the means of a pseudo-target and of the remaining classes.

    Args:
      mean: `[e]`, the mean over all classes.
      values: `[k, e]`, the values of the sampled classes.
      probabilities: `[k]`, their probabilities.
      is_pseudo_target: `[..., k]`, true for those in the pseudo-target.
    """
    removed = probabilities * is_pseudo_target
    remaining_mass = jnp.maximum(1 - removed.sum(-1, keepdims=True), 1e-6)
    remaining_mean = (mean - exact_matmul(removed, values)) / remaining_mass
    return exact_matmul(normalize_mask(is_pseudo_target), values), remaining_mean


def simulate_known_size(
    gumbel_noise: jax.Array,
    embeddings: jax.Array,
    probabilities: jax.Array,
    size: jax.Array | int,
    max_size: int,
) -> jax.Array:
    """Simulates the distance of a target of `size` tasks under no shift.

    Args:
      gumbel_noise: `[PERMUTATION_COUNT, T]`.
      embeddings: `[T, e]`, the tasks to permute.
      probabilities: `[T]`, their probabilities.
      size: the number of tasks in a pseudo-target.
      max_size: a static upper bound on `size`, at most `T`.

    Returns:
      `[1, PERMUTATION_COUNT]` distances.
    """
    mean = exact_matmul(probabilities, embeddings)
    size = jnp.clip(size, 1, jnp.maximum((probabilities > 0).sum() - 1, 1))
    is_pseudo_target = jnp.arange(max_size) < size

    def compute_distance(indices: jax.Array) -> jax.Array:
        target_mean, source_mean = _split_mean(
            mean, embeddings[indices], probabilities[indices], is_pseudo_target
        )
        return jnp.square(target_mean - source_mean).sum()

    class_indices = _sample_classes(gumbel_noise, probabilities, max_size)
    return map_in_blocks(compute_distance, class_indices, max_size * embeddings.shape[1])[None]


def _create_projection(frequencies: jax.Array, sigma: jax.Array) -> jax.Array:
    """Creates a `[d, r]` matrix that maps a distance of σ to about one."""
    if len(frequencies) <= _MAX_COVARIANCE_WIDTH:
        return jnp.eye(len(frequencies)) / sigma
    return frequencies[:, :_MAX_COVARIANCE_WIDTH] / _MAX_COVARIANCE_WIDTH**0.5


def _compute_item_weights(mask: jax.Array) -> jax.Array:
    """Returns `[2, n]` weights, for a class's mean and for a replicate of its sampling error.

    The replicate is the scaled difference between the means of alternate items. It has mean zero,
    and the covariance of the class's sample mean.
    """
    is_odd = jnp.cumsum(mask) % 2 == 1
    odd_mask = mask & is_odd
    even_mask = mask & ~is_odd
    factor = jnp.sqrt(odd_mask.sum()) * jnp.sqrt(even_mask.sum()) / jnp.maximum(mask.sum(), 1)
    contrast = factor * (normalize_mask(odd_mask) - normalize_mask(even_mask))
    return jnp.stack([normalize_mask(mask), contrast])


def compute_class_moments(
    frequencies: jax.Array, sigma: jax.Array, classes: TaskSet
) -> tuple[Moments, Moments]:
    """Computes each class's moments and a replicate of their sampling error, each `[T, ...]`."""
    projection = _create_projection(frequencies, sigma)

    def compute_moments(items: TaskSet) -> Moments:
        weights = _compute_item_weights(items.mask)
        projected = exact_matmul(items.features, projection)
        squared_norms = jnp.square(projected).sum(1, keepdims=True)
        projected *= jax.lax.rsqrt(jnp.maximum(squared_norms / _MAX_PROJECTED_NORM**2, 1))
        return Moments(
            embedding=exact_matmul(weights, compute_fourier_features(frequencies, items.features)),
            first=exact_matmul(weights, projected),
            second=exact_matmul(weights[:, None] * projected.T, projected).reshape(2, -1),
        )

    moments = map_in_blocks(compute_moments, classes, classes.mask.shape[1] * 2 * FREQUENCY_COUNT)
    means = jax.tree.map(lambda leaf: leaf[:, 0], moments)
    errors = jax.tree.map(lambda leaf: leaf[:, 1], moments)
    return means, errors


def _compute_trace(moments: Moments) -> jax.Array:
    """Computes the `[..., 1]` trace of the covariance."""
    diagonal = moments.second[..., :: moments.first.shape[-1] + 1]
    return (diagonal - jnp.square(moments.first)).sum(-1, keepdims=True)


def _summarize_covariance(moments: Moments, source_trace: jax.Array) -> jax.Array:
    """Computes the flattened covariance over the larger of its trace and `source_trace`.

    The trace's relative deficit is appended: a smaller variance than the source's is evidence of
    few classes, and a larger one is not.
    """
    outer_products = moments.first[..., :, None] * moments.first[..., None, :]
    covariance = moments.second - outer_products.reshape(moments.second.shape)
    trace = _compute_trace(moments)
    deficit = jnp.maximum(source_trace - trace, 0)
    return jnp.concatenate([covariance, deficit], axis=-1) / jnp.maximum(trace, source_trace)


def _get_class_counts(probabilities: jax.Array, max_count: int) -> jax.Array:
    """Returns `[_GRID_SIZE]` class counts, up to half the source's effective class count."""
    min_count = jnp.clip((probabilities > 0).sum() - 1, 1, _CLASS_COUNT_RANGE[0])
    largest_count = jnp.clip(0.5 / jnp.square(probabilities).sum(), min_count, max_count)
    return jnp.round(min_count * (largest_count / min_count) ** np.linspace(0, 1, _GRID_SIZE))


def estimate_min_class_count(source: TaskSet, target_items: jax.Array) -> jax.Array:
    """Estimates a lower bound on the number of classes among `[m, d]` target items.

    About half of a class's pairs are closer than its mean squared distance. Among K classes, at
    least 1 / 2K of all pairs are therefore closer than that of a dispersed source class. Unlike the
    covariance, this distinguishes many distinct classes in a narrow region from a few classes.
    """
    weights = normalize_mask(source.mask)[..., None]
    class_means = (weights * source.features).sum(1, keepdims=True)
    variances = (weights * jnp.square(source.features - class_means)).sum((1, 2))
    item_counts = source.mask.sum(1)
    mean_distances = 2 * variances * item_counts / jnp.maximum(item_counts - 1, 1)
    # A class of one item says nothing about dispersion, so it counts as infinitely dispersed.
    mean_distances = jnp.where(item_counts > 1, mean_distances, jnp.inf)
    rank = math.ceil((1 - _CLASS_DISPERSION_QUANTILE) * len(mean_distances))
    threshold = jax.lax.top_k(mean_distances, rank)[0].min()
    is_close = compute_squared_distances(target_items, target_items) <= threshold
    return 0.5 / (is_close | jnp.eye(len(target_items), dtype=bool)).mean()


def _fit_distance_model(
    mismatches: jax.Array, distances: jax.Array
) -> Callable[[jax.Array], jax.Array]:
    """Fits a monotone map from mismatch to expected distance, from `[permutations, grid]` draws."""
    means = jnp.stack([mismatches.mean(0), jnp.maximum(distances.mean(0), _EPSILON)])
    mean_mismatches, mean_distances = jax.lax.cummax(means[:, ::-1], axis=1)
    return lambda mismatch: jnp.interp(mismatch, mean_mismatches, mean_distances)


def simulate_unknown_size(
    gumbel_noise: jax.Array,
    source: Moments,
    source_errors: Moments,
    probabilities: jax.Array,
    class_sizes: jax.Array,
    target: Moments,
    target_item_count: jax.Array,
    min_class_count: jax.Array,
) -> jax.Array:
    """Simulates the distance of a target with an unknown number of classes under no shift.

    The fewer classes a target has, the more its covariance differs from the source's.
    This mismatch estimates the class count, and so the critical distance; translating or dilating
    the target does not change it. The test statistic is the distance over that estimate.
    It is simulated for each of several class counts, so a test against the least favourable one
    keeps its level despite the error of the estimate.

    Args:
      gumbel_noise: `[PERMUTATION_COUNT, T]`.
      source: the moments of the `T` source classes.
      source_errors: replicates of their sampling errors.
      probabilities: `[T]`, the probability of each source class.
      class_sizes: `[T]`, the number of items in each.
      target: the moments of the pooled target items.
      target_item_count: the number of target items.
      min_class_count: a lower bound on the target's class count, which caps the critical distance.

    Returns:
      `[class counts, PERMUTATION_COUNT]` statistics, times the target's estimate.
    """
    min_count, max_count = _CLASS_COUNT_RANGE
    max_count = min(max(len(probabilities) // 2, min_count), max_count, len(probabilities))
    class_counts = _get_class_counts(probabilities, max_count)
    is_pseudo_target = jnp.arange(max_count) < class_counts[:, None]
    # The target's item-level sampling variance, over that of each pseudo-target.
    mean_inverse_size = (probabilities / jnp.maximum(class_sizes, 1)).sum()
    noise_ratios = class_counts / mean_inverse_size / target_item_count
    added_noise = jnp.sqrt(jnp.maximum(noise_ratios - 1, 0))[:, None]

    values = jnp.concatenate(source, axis=1)
    errors = jnp.concatenate(source_errors, axis=1)
    mean = exact_matmul(probabilities, values)
    boundaries = np.cumsum([source.embedding.shape[1], source.first.shape[1]])
    source_moments = Moments(*jnp.split(mean, boundaries))
    source_trace = jnp.maximum(_compute_trace(source_moments), 1e-6)

    def compute_statistics(flat_moments: jax.Array) -> tuple[jax.Array, jax.Array]:
        moments = Moments(*jnp.split(flat_moments, boundaries, axis=-1))
        return moments.embedding, _summarize_covariance(moments, source_trace)

    def simulate_permutation(indices: jax.Array) -> jax.Array:
        """Returns `[2, 2, grid]`: distance and mismatch, each with its sampling noise."""
        target_mean, source_mean = _split_mean(
            mean, values[indices], probabilities[indices], is_pseudo_target
        )
        error = exact_matmul(normalize_mask(is_pseudo_target), errors[indices])
        means = jnp.stack([target_mean, source_mean, target_mean + error])
        results = []
        for statistic, source_statistic, perturbed_statistic in compute_statistics(means):
            noise = perturbed_statistic - statistic
            difference = statistic - source_statistic + added_noise * noise
            results.append(jnp.square(jnp.stack([difference, noise])).sum(-1))
        return jnp.stack(results)

    class_indices = _sample_classes(gumbel_noise, probabilities, max_count)
    results = map_in_blocks(simulate_permutation, class_indices, max_count * values.shape[1])
    # A pseudo-target with fewer items than the target is noisier: subtract the expected excess.
    excess_noise = jnp.maximum(1 - noise_ratios, 0) * results[:, :, 1].mean(0)
    distances, mismatches = jnp.unstack(results[:, :, 0] - excess_noise, axis=1)

    predict_distance = _fit_distance_model(mismatches, distances)
    critical_ratio = compute_critical_value((distances / predict_distance(mismatches)).T)
    max_critical_distance = compute_critical_value(distances.T)

    def predict_critical_distance(mismatch: jax.Array) -> jax.Array:
        estimate = critical_ratio * predict_distance(mismatch)
        return jnp.maximum(jnp.minimum(estimate, max_critical_distance), _EPSILON)

    source_covariance = _summarize_covariance(source_moments, source_trace)
    target_covariance = _summarize_covariance(target, source_trace)
    target_mismatch = jnp.square(target_covariance - source_covariance).sum()
    statistics = distances / predict_critical_distance(mismatches)
    critical_distance = predict_critical_distance(target_mismatch)
    bounded_distances = distances[:, jnp.maximum((class_counts <= min_class_count).sum() - 1, 0)]
    is_capped = compute_critical_value(bounded_distances[None]) < critical_distance
    is_capped &= min_class_count > class_counts[0]
    return jnp.where(is_capped, bounded_distances, statistics.T * critical_distance)
