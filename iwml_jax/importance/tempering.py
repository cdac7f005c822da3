"""Converts estimated log ratios to weights, trading bias against variance without target labels.

The candidates are w = sigmoid(β (score − cap)). The power β ranges from uniform to concentrated
weights, and tasks that score above the cap get equal weights. The selected candidate minimises the
MMD² from the weighted source to the target, plus a penalty for a small effective sample size.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from iwml_jax.importance.comparison import Comparison
from iwml_jax.importance.embedding import compute_mean_embeddings
from iwml_jax.ops.distances import exact_matmul

# The values of β, for scores of unit variance.
_POWERS = np.concatenate([[0], np.geomspace(0.05, 50, 63)])
# The caps, as fractions of the scores' range.
_CAP_FRACTIONS = np.append(np.linspace(0.1, 1, 10), 3)
# SNR is the source-target MMD² over its expected value under no shift. The target mean is scaled
# by 0 at SNR <= 1.5, by 1 at SNR >= 3.0, and linearly in between.
_SHRINKAGE_SNR_RANGE = (1.5, 3.0)
# A learner overfits fewer effective tasks than this, so their variance is penalised more.
_OVERFITTING_TASK_COUNT = 100
_MIN_EFFECTIVE_TASK_COUNT = 8
# An upper bound on the variance of an item's embedding, under a median σ.
_MAX_ITEM_VARIANCE = 0.5


def _shrink_target_mean(
    comparison: Comparison, target_size: jax.Array, task_variance: jax.Array, target_mean: jax.Array
) -> jax.Array:
    """Shrinks the centred target mean towards zero if sampling noise could explain it."""
    source_collision = jnp.square(comparison.source_probabilities).sum()
    noise = task_variance * (1 / target_size + source_collision)
    noise += _MAX_ITEM_VARIANCE / comparison.target.mask.sum()
    snr = jnp.square(target_mean).sum() / noise
    min_snr, max_snr = _SHRINKAGE_SNR_RANGE
    return target_mean * jnp.clip((snr - min_snr) / (max_snr - min_snr), 0, 1)


def _standardize_scores(scores: jax.Array, mask: jax.Array) -> jax.Array:
    """Scales each row of `[rows, T]` scores to mean 0 and variance 1 where `mask` is true."""
    scores = scores - scores.mean(1, where=mask, keepdims=True)
    return scores * jax.lax.rsqrt(jnp.square(scores).mean(1, where=mask, keepdims=True) + 1e-12)


def temper_scores(
    comparison: Comparison, frequencies: jax.Array, target_size: jax.Array, scores: jax.Array
) -> jax.Array:
    """Selects the candidate weights with the lowest estimated risk.

    Args:
      comparison: the source and the target.
      frequencies: the random Fourier frequencies that define MMD².
      target_size: the effective number of independent tasks in the target.
      scores: `[rows, T]`, one or more estimates of the log ratios.

    Returns:
      `[T]` log weights, up to a constant.
    """
    comparison, frequencies, target_size = jax.lax.stop_gradient(
        (comparison, frequencies, target_size)
    )
    probabilities = comparison.source_probabilities
    is_sampled = probabilities > 0
    source = compute_mean_embeddings(frequencies, comparison.source)
    target = compute_mean_embeddings(frequencies, comparison.target)
    source_mean = exact_matmul(probabilities, source)
    source = source - source_mean
    squared_norms = jnp.square(source).sum(1)
    target_mean = exact_matmul(comparison.target_probabilities, target) - source_mean
    task_variance = exact_matmul(probabilities, squared_norms)
    target_mean = _shrink_target_mean(comparison, target_size, task_variance, target_mean)
    shift = jnp.square(target_mean).sum()

    scores = _standardize_scores(scores, is_sampled)
    min_scores = scores.min(1, where=is_sampled, initial=jnp.inf, keepdims=True)
    max_scores = scores.max(1, where=is_sampled, initial=-jnp.inf, keepdims=True)
    caps = (min_scores + (max_scores - min_scores) * _CAP_FRACTIONS).ravel()
    rows = jnp.repeat(jnp.arange(len(scores)), len(_CAP_FRACTIONS))

    def compute_candidates(row: jax.Array, cap: jax.Array) -> jax.Array:
        return jax.nn.log_sigmoid(_POWERS[:, None] * (scores[row] - cap))

    def evaluate_candidates(row_and_cap: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        log_weights = compute_candidates(*row_and_cap)
        log_weights -= logsumexp(log_weights, axis=1, b=probabilities, keepdims=True)
        weights = jnp.exp(jnp.where(is_sampled, log_weights, 0))
        mixtures = probabilities * weights
        means = exact_matmul(mixtures, source)
        bias = jnp.square(means - target_mean).sum(1)
        dispersion = exact_matmul(mixtures, squared_norms) - jnp.square(means).sum(1)
        collision = jnp.square(mixtures).sum(1)
        relative_ess = 1 / (mixtures * weights).sum(1)
        return bias, dispersion, collision, relative_ess

    statistics = jax.lax.map(evaluate_candidates, (rows, caps))
    bias, dispersion, collision, relative_ess = jax.lax.stop_gradient(statistics)
    max_collision = jnp.maximum(1 / _MIN_EFFECTIVE_TASK_COUNT, 2 * jnp.square(probabilities).sum())
    is_allowed = collision <= max_collision
    # If no candidate reaches the target, the nearest tasks are arbitrary: require a larger ESS.
    residual_fraction = bias.min(where=is_allowed, initial=jnp.inf) / jnp.maximum(shift, 1e-12)
    is_allowed = (is_allowed & (relative_ess >= residual_fraction**2)) | (_POWERS == 0)
    variance = dispersion * collision / jnp.maximum(1 - collision, 1e-6)
    risk = bias + variance * (1 + _OVERFITTING_TASK_COUNT * collision)
    best_index = jnp.where(is_allowed, risk, jnp.inf).argmin()
    cap_index, power_index = jnp.divmod(best_index, len(_POWERS))
    power_index = jnp.where(shift > 0, power_index, 0)
    return compute_candidates(rows[cap_index], caps[cap_index])[power_index]
