"""Tests for a shift, for coverage of the target, and for its similarity to the test data."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jax.typing import ArrayLike

from iwml_jax.importance.comparison import Comparison, compute_pooled_sigma, create_comparison
from iwml_jax.importance.embedding import FREQUENCY_COUNT, compute_mean_embeddings
from iwml_jax.importance.permutation import (
    PERMUTATION_COUNT,
    SIGNIFICANCE_LEVEL,
    compute_class_moments,
    compute_critical_value,
    estimate_min_class_count,
    simulate_known_size,
    simulate_unknown_size,
)
from iwml_jax.importance.scaling import find_domain_columns, replace_outliers, scale_tasks
from iwml_jax.importance.tasks import (
    TaskSet,
    check_feature_counts,
    convert_to_tasks,
    create_value_checks,
)
from iwml_jax.ops.distances import exact_matmul
from iwml_jax.ops.validation import (
    Checks,
    check_positive_scalars,
    fill_nan_unless,
    get_array_module,
    jit_with_checks,
)

# A distance below this fraction of the source-target distance is negligible.
_NEGLIGIBLE_FRACTION = 0.2
_ROUNDING_TOLERANCE = 1e-9
_FRANK_WOLFE_STEP_COUNT = 100
# Target sizes up to this one share one compiled program.
_SHARED_TARGET_SIZE = 64


class Diagnosis(NamedTuple):
    """The result of `diagnose`. Distances are MMD² between pooled items, under one kernel.

    NaN fields, which invalid arguments give under `jit`, count as shifted, not covered and not
    representative.
    """

    distance: jax.Array  # from the source to the target
    p_value: jax.Array  # of that distance, under the hypothesis of no shift
    chance: jax.Array  # the critical distance of that test, at the 5% level
    residual: jax.Array  # from the nearest mixture of source tasks to the target
    test_distance: jax.Array | None  # from the target to the test data

    @property
    def shifted(self) -> jax.Array:
        """Whether the test detects a shift at the 5% level."""
        xp = get_array_module(self)
        return ~(xp.asarray(self.p_value) > SIGNIFICANCE_LEVEL)

    @property
    def covered(self) -> jax.Array:
        """Whether `residual` is at most `chance`, or at most a fifth of `distance`."""
        return self._is_negligible(self.residual, chance_factor=1)

    @property
    def representative(self) -> jax.Array | None:
        """Whether `test_distance` is at most twice `chance`, or at most a fifth of `distance`."""
        if self.test_distance is None:
            return None
        return self._is_negligible(self.test_distance, chance_factor=2)

    def _is_negligible(self, distance: jax.Array, chance_factor: int) -> jax.Array:
        xp = get_array_module(self)
        noise_bound = chance_factor * xp.asarray(self.chance)
        relative_bound = _NEGLIGIBLE_FRACTION * xp.asarray(self.distance)
        return xp.asarray(distance) <= xp.maximum(noise_bound, relative_bound)


def _compute_residual(source: jax.Array, probabilities: jax.Array, target: jax.Array) -> jax.Array:
    """Minimises the squared distance from `target` to a mixture of `source` rows (Frank–Wolfe)."""
    offsets = source - target

    def run_step(_: int, residual: jax.Array) -> jax.Array:
        vertex = jnp.where(probabilities > 0, exact_matmul(offsets, residual), jnp.inf).argmin()
        direction = offsets[vertex] - residual
        step_size = -(residual * direction).sum() / (jnp.square(direction).sum() + 1e-20)
        return residual + direction * jnp.clip(step_size, 0, 1)

    initial = exact_matmul(probabilities, offsets)
    return jnp.square(jax.lax.fori_loop(0, _FRANK_WOLFE_STEP_COUNT, run_step, initial)).sum()


def _draw_noise(key: jax.Array, feature_count: int, task_count: int) -> tuple[jax.Array, jax.Array]:
    """Draws normal `[d, FREQUENCY_COUNT]` and Gumbel `[PERMUTATION_COUNT, tasks]` noise.

    One call of the generator supplies both, because each call is slow to compile.
    """
    normal_count = feature_count * FREQUENCY_COUNT
    total_count = normal_count + PERMUTATION_COUNT * task_count
    uniform = jax.random.uniform(key, (total_count,), minval=1e-7)
    normal_noise = ndtri(uniform[:normal_count])
    gumbel_noise = -jnp.log(-jnp.log(uniform[normal_count:]))
    return normal_noise.reshape(feature_count, -1), gumbel_noise.reshape(-1, task_count)


@jit_with_checks
def _compute_test_distance(
    comparison: Comparison, frequencies: jax.Array, target_embedding: jax.Array, test: ArrayLike
) -> tuple[jax.Array, Checks]:
    """Computes the distance from the target to test items, which are scaled as the target was."""
    tasks = convert_to_tasks("test", test, None)
    check_feature_counts(source=comparison.source, test=tasks)
    checks = create_value_checks("test", tasks, None)
    scaler = comparison.scaler
    tasks = scale_tasks(scaler, tasks)
    is_domain_column = find_domain_columns(scaler, comparison.source, tasks)
    features = replace_outliers(scaler, tasks.features, is_domain_column, scaler.target_median)
    embedding = compute_mean_embeddings(frequencies, TaskSet(features, tasks.mask)).mean(0)
    distance = jnp.square(embedding - target_embedding).sum()
    return fill_nan_unless(comparison.is_valid, distance), checks


def _simulate_pooled_tasks(
    gumbel_noise: jax.Array, comparison: Comparison, source: jax.Array, target: jax.Array
) -> jax.Array:
    """Simulates null distances by permuting the source and target task embeddings together."""
    source_count = (comparison.source_probabilities > 0).sum()
    has_items = comparison.target_probabilities > 0
    frequencies = jnp.concatenate([comparison.source_probabilities * source_count, has_items])
    embeddings = jnp.concatenate([source, target])
    probabilities = frequencies / frequencies.sum()
    return simulate_known_size(
        gumbel_noise, embeddings, probabilities, has_items.sum(), len(target)
    )


@partial(jax.jit, static_argnames=("max_target_size", "is_grouped"))
def _compute_diagnosis(
    key: jax.Array,
    comparison: Comparison,
    target_size: int | None,
    max_target_size: int,
    is_grouped: bool,
) -> tuple[Diagnosis, jax.Array, jax.Array]:
    """Returns the diagnosis without test data, the frequencies and the target's embedding."""
    source_count, _, feature_count = comparison.source.features.shape
    is_pooled = target_size is None and is_grouped
    permuted_count = source_count + len(comparison.target.mask) if is_pooled else source_count
    normal_noise, gumbel_noise = _draw_noise(key, feature_count, permuted_count)
    sigma = compute_pooled_sigma(comparison.source_items, comparison.target_items)
    frequencies = normal_noise / sigma
    source, source_errors = compute_class_moments(frequencies, sigma, comparison.source)
    target_tasks, _ = compute_class_moments(frequencies, sigma, comparison.target)
    target = jax.tree.map(partial(exact_matmul, comparison.target_probabilities), target_tasks)
    probabilities = comparison.source_probabilities
    distance = jnp.square(exact_matmul(probabilities, source.embedding) - target.embedding).sum()

    if is_pooled:
        null_distances = _simulate_pooled_tasks(
            gumbel_noise, comparison, source.embedding, target_tasks.embedding
        )
    elif target_size is not None:
        max_size = min(max_target_size, source_count)
        null_distances = simulate_known_size(
            gumbel_noise, source.embedding, probabilities, target_size, max_size
        )
    else:
        class_sizes = comparison.source.mask.sum(1)
        item_count = comparison.target.mask.sum()
        null_distances = simulate_unknown_size(
            gumbel_noise,
            source,
            source_errors,
            probabilities,
            class_sizes,
            target,
            item_count,
            estimate_min_class_count(comparison.source, comparison.target_items),
        )
    # Each row is one null hypothesis, and the least favourable row decides.
    null_distances += _ROUNDING_TOLERANCE
    exceedance_count = (null_distances >= distance).sum(1).max()

    diagnosis = Diagnosis(
        distance=distance,
        p_value=(1 + exceedance_count) / (1 + PERMUTATION_COUNT),
        chance=compute_critical_value(null_distances),
        residual=_compute_residual(source.embedding, probabilities, target.embedding),
        test_distance=None,
    )
    return fill_nan_unless(comparison.is_valid, diagnosis), frequencies, target.embedding


def diagnose(
    source: ArrayLike,
    target: ArrayLike,
    *,
    test: ArrayLike | None = None,
    standardize: bool = True,
    source_mask: ArrayLike | None = None,
    target_mask: ArrayLike | None = None,
    shares: ArrayLike | None = None,
    target_size: int | None = None,
    key: jax.Array | None = None,
) -> Diagnosis:
    """Compares a source and a target by a permutation test of whole tasks or classes.

    Items of one class are not independent, so the critical distance depends on the number of
    classes in the target. For an ungrouped target, that number is estimated from the data, and the
    test keeps its level for two or more classes. The tasks of a grouped target are independent
    draws; if they share classes, pass their items ungrouped and the source's classes as `source`.

    Outliers and invalid arguments are handled as in `importance_weights`.

    Args:
      source: task or class features `[T, n, d]`.
      target: unlabelled task features `[U, m, d]`, or ungrouped items `[m, d]`.
      test: features of test items, in either shape of `target`.
      standardize: whether to divide each column by a robust estimate of its spread. Pass False for
        embeddings whose columns share one metric.
      source_mask: `[T, n]`, false for padding.
      target_mask: `[U, m]` or `[m]`, false for padding.
      shares: `[T]`, the relative frequency of each source task; uniform by default.
      target_size: the number of independent draws, each like one source task, in the target.
        Knowing it increases the test's power. It must be static under `jit`.
      key: the PRNG key for the permutations and the kernel features. The default is fixed.

    Returns:
      A `Diagnosis`.

    >>> tasks = jax.random.normal(jax.random.key(0), (50, 20, 3))
    >>> diagnosis = diagnose(tasks[:40], tasks[40:] + 5.0)
    >>> bool(diagnosis.shifted), bool(diagnosis.covered)
    (True, False)
    """
    check_positive_scalars(target_size=target_size)
    comparison = create_comparison(
        source,
        target,
        source_mask=source_mask,
        target_mask=target_mask,
        shares=shares,
        standardize=standardize,
    )
    size = None if target_size is None else max(round(target_size), 1)
    diagnosis, frequencies, target_embedding = _compute_diagnosis(
        jax.random.key(0) if key is None else key,
        comparison,
        target_size=size,
        max_target_size=max(size or 0, _SHARED_TARGET_SIZE),
        is_grouped=np.ndim(target) == 3,
    )
    if test is None:
        return diagnosis
    test_distance = _compute_test_distance(comparison, frequencies, target_embedding, test)
    return diagnosis._replace(test_distance=test_distance)
