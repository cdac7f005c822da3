"""Importance weights for source tasks, given unlabelled target data."""

from functools import partial
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jax.typing import ArrayLike

from iwml_jax.errors import UserError
from iwml_jax.importance import direct, kde
from iwml_jax.importance.comparison import Comparison, compute_pooled_sigma, create_comparison
from iwml_jax.importance.embedding import FREQUENCY_COUNT
from iwml_jax.importance.scaling import scale_sigma
from iwml_jax.importance.tasks import invert_cdf, sample_items
from iwml_jax.importance.tempering import temper_scores
from iwml_jax.ops.validation import (
    Checks,
    check_positive_scalars,
    fill_nan_unless,
    jit_with_checks,
)

Estimator = Literal["logistic", "kliep", "kde", "paper"]

_DIRECT_ESTIMATORS = {
    "logistic": direct.compute_logistic_log_ratio,
    "kliep": direct.compute_kliep_log_ratio,
}
# Tempering selects among these multiples of the median σ.
_SIGMA_FACTORS = (0.25, 0.5, 1.0)
_SOURCE_SAMPLE_SIZE = 2048
_TARGET_SAMPLE_SIZE = 1024


@jit_with_checks
def _compute_checked_ess(log_weights: jax.Array) -> tuple[jax.Array, Checks]:
    if log_weights.ndim != 1 or log_weights.size == 0:
        raise UserError(f"`log_weights` must be a non-empty vector, not {log_weights.shape}.")
    message = "`log_weights` must contain a finite value, and no NaN or positive infinity."
    is_valid = (log_weights < jnp.inf).all() & jnp.isfinite(log_weights).any()
    return 1 / jnp.square(jax.nn.softmax(log_weights)).sum(), {message: is_valid}


def effective_sample_size(log_weights: jax.Array) -> jax.Array:
    """Computes (Σw)² / Σw², the number of equally weighted tasks with the same variance.

    Args:
      log_weights: `[tasks]`, normalised or not.

    >>> round(float(effective_sample_size(jnp.zeros(4))))
    4
    """
    return _compute_checked_ess(log_weights)


class _Samples(NamedTuple):
    """The random inputs of the estimators, and the kernel's bandwidth."""

    source_items: jax.Array  # [_SOURCE_SAMPLE_SIZE, d]
    target_items: jax.Array  # [_TARGET_SAMPLE_SIZE, d]
    sigma: jax.Array
    reference_key: jax.Array
    tempering_key: jax.Array


@jax.jit
def _draw_samples(key: jax.Array, comparison: Comparison, sigma: jax.Array | None) -> _Samples:
    item_key, reference_key, tempering_key = jax.random.split(key, 3)
    split_in_three = jax.vmap(partial(jax.random.split, num=3))
    source_keys, target_keys = split_in_three(jax.random.split(item_key))
    source_items = sample_items(
        source_keys, comparison.source, comparison.source_probabilities, _SOURCE_SAMPLE_SIZE
    )
    target_items = sample_items(
        target_keys, comparison.target, comparison.target_probabilities, _TARGET_SAMPLE_SIZE
    )
    if sigma is None:
        sigma = compute_pooled_sigma(source_items, target_items)
    else:
        sigma = scale_sigma(comparison.scaler, sigma)
    return _Samples(source_items, target_items, sigma, reference_key, tempering_key)


@partial(jax.jit, static_argnames=("estimator", "sigma_factors"))
def _compute_direct_scores(
    comparison: Comparison, samples: _Samples, estimator: str, sigma_factors: tuple[float, ...]
) -> jax.Array:
    """Computes `[len(sigma_factors), T]` log ratios."""
    compute_log_ratio = partial(
        _DIRECT_ESTIMATORS[estimator], comparison.source, samples.source_items, samples.target_items
    )
    return jax.lax.map(compute_log_ratio, samples.sigma * jnp.array(sigma_factors))


@partial(jax.jit, static_argnames=("estimator", "max_references"))
def _compute_kde_scores(
    comparison: Comparison,
    samples: _Samples,
    estimator: str,
    max_references: int,
    bandwidth: ArrayLike | None,
) -> jax.Array:
    """Computes `[1, T]` log ratios by Algorithm 1. No task is its own source reference."""
    source = comparison.source
    task_count = len(source.mask)
    reference_count = min(max_references, task_count)
    # Systematic sampling follows non-uniform probabilities, and repeats no task under uniform ones.
    order = jax.random.permutation(samples.reference_key, task_count)
    quantiles = (jnp.arange(reference_count) + 0.5) / reference_count
    reference_indices = order[invert_cdf(comparison.source_probabilities[order], quantiles)]
    references = source.take(reference_indices)
    is_other_task = reference_indices != jnp.arange(task_count)[:, None]
    usable = is_other_task | ~is_other_task.any(1, keepdims=True)
    if estimator == "paper":
        return kde.compute_paper_log_ratio(source, references, comparison.target, usable)[None]
    items = source.features.reshape(source.mask.size, -1)
    table = kde.create_kde_table(items, references, comparison.target, samples.sigma, bandwidth)
    rows = jnp.arange(source.mask.size).reshape(source.mask.shape)
    return kde.compute_table_log_ratio(table, rows, source.mask, usable)[None]


def _get_default_target_size(comparison: Comparison, is_grouped: bool) -> jax.Array:
    """Returns the number of target tasks, or of source tasks with as many items as the target."""
    if is_grouped:
        return comparison.target.mask.any(1).sum()
    mean_task_size = (comparison.source_probabilities * comparison.source.mask.sum(1)).sum()
    return comparison.target.mask.sum() / mean_task_size


@partial(jax.jit, static_argnames=("temper", "is_grouped"))
def _convert_to_log_weights(
    comparison: Comparison,
    samples: _Samples,
    scores: jax.Array,
    target_size: ArrayLike | None,
    are_options_valid: ArrayLike,
    temper: bool,
    is_grouped: bool,
) -> jax.Array:
    """Tempers `[rows, T]` scores, and normalises the weights to mean one."""
    log_weights = scores[0]
    if temper:
        if target_size is None:
            target_size = _get_default_target_size(comparison, is_grouped)
        shape = (samples.source_items.shape[1], FREQUENCY_COUNT)
        frequencies = jax.random.normal(samples.tempering_key, shape, samples.source_items.dtype)
        frequencies /= samples.sigma
        log_weights = temper_scores(comparison, frequencies, jnp.maximum(target_size, 1), scores)
    probabilities = comparison.source_probabilities
    log_weights = jnp.where(comparison.source.mask.any(1), log_weights, -jnp.inf)
    log_weights -= log_weights.max(where=probabilities > 0, initial=-jnp.inf)
    log_weights -= logsumexp(log_weights, b=probabilities)
    return fill_nan_unless(comparison.is_valid & are_options_valid, log_weights)


def _validate_options(
    estimator: str, references: int, sigma: ArrayLike | None, bandwidth: ArrayLike | None
) -> None:
    if estimator not in get_args(Estimator):
        raise UserError(f"`estimator` must be one of {get_args(Estimator)}, not {estimator!r}.")
    if bandwidth is not None and estimator != "kde":
        raise UserError(f"`bandwidth` applies only to the kde `estimator`, not to {estimator!r}.")
    if sigma is not None and estimator == "paper":
        raise UserError("`sigma` does not apply to the paper `estimator`, which sets one per task.")
    if references < 2:
        raise UserError(f"`references` must be at least 2, not {references}.")


def log_importance_weights(
    source: ArrayLike,
    target: ArrayLike,
    *,
    estimator: Estimator = "logistic",
    temper: bool = True,
    standardize: bool = True,
    source_mask: ArrayLike | None = None,
    target_mask: ArrayLike | None = None,
    shares: ArrayLike | None = None,
    target_size: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    bandwidth: ArrayLike | None = None,
    references: int = 50,
    key: jax.Array | None = None,
) -> jax.Array:
    """Computes the logarithm of `importance_weights`, which describes the arguments."""
    _validate_options(estimator, references, sigma, bandwidth)
    are_options_valid = check_positive_scalars(
        sigma=sigma, bandwidth=bandwidth, target_size=target_size
    )
    # Each stage is compiled separately, so that calls with different options share programs.
    comparison = create_comparison(
        source,
        target,
        source_mask=source_mask,
        target_mask=target_mask,
        shares=shares,
        standardize=standardize and sigma is None and estimator != "paper",
    )
    samples = _draw_samples(jax.random.key(0) if key is None else key, comparison, sigma)
    if estimator in _DIRECT_ESTIMATORS:
        sigma_factors = _SIGMA_FACTORS if temper and sigma is None else (1.0,)
        scores = _compute_direct_scores(comparison, samples, estimator, sigma_factors)
    else:
        scores = _compute_kde_scores(comparison, samples, estimator, references, bandwidth)
    return _convert_to_log_weights(
        comparison,
        samples,
        scores,
        target_size,
        are_options_valid,
        temper=temper and estimator != "paper",
        is_grouped=np.ndim(target) == 3,
    )


def importance_weights(
    source: ArrayLike,
    target: ArrayLike,
    *,
    estimator: Estimator = "logistic",
    temper: bool = True,
    standardize: bool = True,
    source_mask: ArrayLike | None = None,
    target_mask: ArrayLike | None = None,
    shares: ArrayLike | None = None,
    target_size: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    bandwidth: ArrayLike | None = None,
    references: int = 50,
    key: jax.Array | None = None,
) -> jax.Array:
    """Estimates the ratio of each source task's target density to its source density.

    Pass classes as the tasks to get one weight per class. Isolated extreme feature values are
    replaced by their column's median. NaN, infinite or otherwise invalid arguments raise a
    `ValueError` if they are concrete, and give NaN weights under `jit`.

    Args:
      source: task features `[T, n, d]`.
      target: unlabelled task features `[U, m, d]`, or ungrouped items `[m, d]`.
      estimator: `"logistic"` and `"kliep"` fit the ratio directly; `"kde"` divides two densities
        with one σ and one h; `"paper"` is Algorithm 1 with bandwidths for each task.
      temper: whether to regularise the ratio, by an amount selected from the data. It does not
        apply to `"paper"`.
      standardize: whether to divide each column by a robust estimate of its spread, so that the
        weights do not depend on the columns' units. Pass False for embeddings whose columns share
        one metric. It does not apply to `"paper"` or with `sigma`, which refer to the given units.
      source_mask: `[T, n]`, false for padding.
      target_mask: `[U, m]` or `[m]`, false for padding.
      shares: `[T]`, the relative frequency of each source task; uniform by default. A task with
        frequency zero is scored, but is excluded from the fit.
      target_size: the number of independent draws, each like one source task, in the target.
        Tempering ignores a shift that so many draws could show without one. The default is `U`,
        or `m / n` for ungrouped items.
      sigma: the kernel's bandwidth. By default it is derived from the median distance.
      bandwidth: h, for `"kde"`. By default h² is the median MMD² among the target tasks.
      references: the number of source tasks in the source density, for `"kde"` and `"paper"`.
      key: the PRNG key for subsampling. The default is fixed.

    Returns:
      `[T]` non-negative weights, whose mean under `shares` is one.

    >>> noise = jax.random.normal(jax.random.key(0), (50, 20, 3))
    >>> source = noise[:40].at[:10].add(3.0)  # the first ten are like the target
    >>> weights = importance_weights(source, noise[40:] + 3.0)
    >>> round(float(weights[:10].mean())), round(float(weights[10:].mean()))
    (4, 0)
    """
    return jnp.exp(
        log_importance_weights(
            source,
            target,
            estimator=estimator,
            temper=temper,
            standardize=standardize,
            source_mask=source_mask,
            target_mask=target_mask,
            shares=shares,
            target_size=target_size,
            sigma=sigma,
            bandwidth=bandwidth,
            references=references,
            key=key,
        )
    )
