"""Validates and scales a source and a target, as the input of the weights and the diagnosis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from iwml_jax.errors import UserError
from iwml_jax.importance.kernel import compute_median_sigma
from iwml_jax.importance.scaling import (
    ColumnScaler,
    find_domain_columns,
    fit_column_scaler,
    replace_outliers,
    scale_tasks,
)
from iwml_jax.importance.tasks import (
    TaskSet,
    check_feature_counts,
    convert_to_tasks,
    create_task_set,
    create_value_checks,
    normalize_mask,
    select_items,
)
from iwml_jax.ops.validation import Checks, check_conditions, combine_conditions

# The number of source items, and of target items, on which the scaler is fitted.
_SCALER_ITEM_COUNT = 256
# The number of source items, and of target items, whose median distance is the kernel's σ.
SIGMA_ITEM_COUNT = 64


class Comparison(NamedTuple):
    """A source and a target whose features are centred, scaled and free of isolated outliers."""

    source: TaskSet
    target: TaskSet  # an ungrouped target is one task
    source_probabilities: jax.Array  # [T]
    target_probabilities: jax.Array  # [U]
    source_items: jax.Array  # [SIGMA_ITEM_COUNT, d], selected deterministically
    target_items: jax.Array  # [SIGMA_ITEM_COUNT, d], likewise
    scaler: ColumnScaler
    is_valid: jax.Array  # false if an argument failed a check under `jit`


@jax.jit
def _create_checked_comparison(
    source: ArrayLike,
    target: ArrayLike,
    source_mask: ArrayLike,
    target_mask: ArrayLike,
    shares: ArrayLike,
    standardize: jax.Array,
) -> tuple[Comparison, Checks]:
    source_tasks = create_task_set("source", source, source_mask, 3)
    target_tasks = convert_to_tasks("target", target, target_mask)
    check_feature_counts(source=source_tasks, target=target_tasks)
    checks = create_value_checks("source", source_tasks, source_mask)
    checks |= create_value_checks("target", target_tasks, target_mask)

    frequencies = jnp.asarray(shares, source_tasks.features.dtype)
    expected_shape = (len(source_tasks.mask),)
    if frequencies.shape != expected_shape:
        raise UserError(f"`shares` must have shape {expected_shape}, not {frequencies.shape}.")
    is_non_negative = (frequencies >= 0).all()
    frequencies = frequencies * source_tasks.mask.any(1)
    total = frequencies.sum()
    message = "`shares` must be finite, non-negative, and positive for a task with unmasked items."
    checks[message] = is_non_negative & jnp.isfinite(total) & (total > 0)
    source_probabilities = frequencies / total
    target_probabilities = normalize_mask(target_tasks.mask.any(1))

    source_items = select_items(source_tasks, source_probabilities, _SCALER_ITEM_COUNT)
    target_items = select_items(target_tasks, target_probabilities, _SCALER_ITEM_COUNT)
    scaler = fit_column_scaler(source_items, target_items, standardize)
    source_tasks = scale_tasks(scaler, source_tasks)
    target_tasks = scale_tasks(scaler, target_tasks)
    is_domain_column = find_domain_columns(scaler, source_tasks, target_tasks)

    def clean_tasks(tasks: TaskSet, median: jax.Array | int) -> TaskSet:
        features = replace_outliers(scaler, tasks.features, is_domain_column, median)
        return TaskSet(features, tasks.mask)

    def clean_items(items: jax.Array, median: jax.Array | int) -> jax.Array:
        subsample = create_task_set("items", items[:: len(items) // SIGMA_ITEM_COUNT], None, 2)
        return clean_tasks(scale_tasks(scaler, subsample), median).features

    comparison = Comparison(
        source=clean_tasks(source_tasks, 0),
        target=clean_tasks(target_tasks, scaler.target_median),
        source_probabilities=source_probabilities,
        target_probabilities=target_probabilities,
        source_items=clean_items(source_items, 0),
        target_items=clean_items(target_items, scaler.target_median),
        scaler=scaler,
        is_valid=combine_conditions(checks),
    )
    return comparison, checks


def create_comparison(
    source: ArrayLike,
    target: ArrayLike,
    *,
    source_mask: ArrayLike | None,
    target_mask: ArrayLike | None,
    shares: ArrayLike | None,
    standardize: bool,
) -> Comparison:
    """Validates and scales the arguments that `importance_weights` describes.

    Defaults become arrays, so all estimators and the diagnosis share one program for each shape.
    """
    if source_mask is None:
        source_mask = np.ones(np.shape(source)[:-1], bool)
    if target_mask is None:
        target_mask = np.ones(np.shape(target)[:-1], bool)
    if shares is None:
        shares = np.ones(np.shape(source)[:1])
    comparison, checks = _create_checked_comparison(
        source, target, source_mask, target_mask, shares, standardize
    )
    check_conditions(checks)
    return comparison


def compute_pooled_sigma(source_items: jax.Array, target_items: jax.Array) -> jax.Array:
    """Computes the median σ of the first `SIGMA_ITEM_COUNT` rows of both `[n, d]` samples."""
    pooled = jnp.concatenate([source_items[:SIGMA_ITEM_COUNT], target_items[:SIGMA_ITEM_COUNT]])
    return compute_median_sigma(create_task_set("pooled", pooled, None, 2))
