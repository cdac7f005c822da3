"""95% intervals of accuracy, whose sample size is the number of distinct items."""

import dataclasses
import math
from typing import NamedTuple, Self

import numpy as np
import scipy  # scipy.special is imported on first use

_TAIL_PROBABILITY = 0.025
_NORMAL_QUANTILE = 1.96
# With no error among n items, the 95% upper bound of the error rate is this number divided by n.
_ZERO_ERROR_BOUND = 3


class Estimate(NamedTuple):
    """A value and the bounds of its 95% interval."""

    value: float
    low: float
    high: float


def estimate_accuracy(is_correct: np.ndarray, training_fraction: float = 1.0) -> Estimate:
    """Returns the mean of `[n]` booleans, with its Clopper–Pearson interval.

    Args:
      is_correct: whether each item's prediction is correct.
      training_fraction: in cross-validation, the fraction of the items that each fit used. It
        scales the sample size, because the folds are not independent. Its root scales the lower
        bound of the error rate, which falls about that much when all items are used.

    >>> [round(value, 3) for value in estimate_accuracy(np.arange(50) < 40)]
    [0.8, 0.663, 0.9]
    """
    correct_count = training_fraction * np.count_nonzero(is_correct)
    error_count = training_fraction * np.count_nonzero(~is_correct)

    def compute_lower_bound(count: float, other_count: float) -> float:
        if not count:
            return 0.0
        return float(scipy.special.betaincinv(count, other_count + 1, _TAIL_PROBABILITY))

    return Estimate(
        float(is_correct.mean()),
        compute_lower_bound(correct_count, error_count),
        1 - math.sqrt(training_fraction) * compute_lower_bound(error_count, correct_count),
    )


def estimate_difference(
    is_correct: np.ndarray, is_baseline_correct: np.ndarray, training_fraction: float = 1.0
) -> Estimate:
    """Returns the difference in accuracy on the same `[n]` items.

    The normal interval adds one item that only each classifier gets right, because it is too
    narrow otherwise when the classifiers rarely disagree. `training_fraction` scales the sample
    size, as in `estimate_accuracy`.
    """
    differences = is_correct.astype(int) - is_baseline_correct
    padded = np.append(differences, [-1, 1])
    centre = float(padded.mean())
    half_width = _NORMAL_QUANTILE * float(padded.std()) / math.sqrt(training_fraction * len(padded))
    return Estimate(
        float(differences.mean()), max(centre - half_width, -1), min(centre + half_width, 1)
    )


def _average_groups(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Replaces each value by the mean of the values with the same integer in `groups`."""
    sums = np.bincount(groups.ravel(), np.broadcast_to(values, groups.shape).ravel())
    return sums[groups] / np.bincount(groups.ravel())[groups]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskOutcomes:
    """The result of every query of tasks that were sampled from one test set.

    Attributes:
      rows: `[tasks, ways, shots + queries]` item indices, with the support first.
      classes: `[tasks, ways]` class indices.
      values: `[tasks, ways, queries]`: 1 for a correct query and else 0, or a difference of those.
    """

    rows: np.ndarray
    classes: np.ndarray
    values: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        """`[tasks]`, the mean value of each task."""
        return self.values.mean((1, 2), dtype=np.float32)

    @property
    def item_count(self) -> int:
        """The number of distinct items in the tasks."""
        return len(np.unique(self.rows))

    @property
    def degrees_of_freedom(self) -> int:
        """The degrees of freedom of `compute_item_variance`."""
        return self.item_count - len(np.unique(self.classes))

    def subtract(self, other: Self) -> Self:
        """Returns the differences from another model's outcomes on the same tasks."""
        return dataclasses.replace(self, values=self.values.astype(np.int8) - other.values)

    def _compute_influences(self, tasks: slice) -> np.ndarray:
        """Estimates from some tasks how each item changes the mean value, as query and support."""
        rows = self.rows[tasks]
        values = self.values[tasks].astype(np.float64)
        shots = rows.shape[2] - values.shape[2]
        _, first_indices = np.unique(self.rows, return_index=True)
        all_classes = np.broadcast_to(self.classes[..., None], self.rows.shape)
        classes = all_classes[tasks]
        class_sizes = np.bincount(all_classes.ravel()[first_indices])[classes]

        query_terms = (values - _average_groups(values, classes[..., shots:])) / values.size
        # A support item's effect is measured against the same queries' values in other tasks.
        residuals = values - _average_groups(values, rows[..., shots:])
        task_residuals = residuals.mean((1, 2), keepdims=True)
        support_effects = task_residuals - _average_groups(task_residuals, classes[..., :shots])
        # Sampling a query and its support without replacement shrinks the effect by this factor.
        candidate_counts = class_sizes[..., :shots] - 1
        shrinkage = np.maximum(candidate_counts - shots, 1) / candidate_counts
        support_terms = support_effects / shrinkage / len(rows)

        terms = np.concatenate([support_terms, query_terms], axis=2)
        terms *= np.sqrt(class_sizes / (class_sizes - 1))
        return np.bincount(rows.ravel(), terms.ravel(), minlength=self.rows.max() + 1)

    def compute_item_variance(self) -> float:
        """Estimates the variance of the mean value over test sets of the same classes.

        More tasks do not reduce it. It is the sum of the items' squared influences. Each square is
        a product of estimates from disjoint halves of the tasks, so that their noise adds no bias.
        """
        even_influences = self._compute_influences(slice(0, None, 2))
        odd_influences = self._compute_influences(slice(1, None, 2))
        return max(float(even_influences @ odd_influences), 0.0)

    def compute_half_width(self) -> float:
        """Returns the half-width of the mean value's 95% interval, over both tasks and items.

        It is at least 3 / `item_count`, because a small sample may contain no error.
        """
        task_variance = self.scores.var(ddof=1, dtype=np.float64) / len(self.rows)
        standard_error = math.sqrt(task_variance + self.compute_item_variance())
        quantile = scipy.special.stdtrit(self.degrees_of_freedom, 1 - _TAIL_PROBABILITY)
        return math.hypot(quantile * standard_error, _ZERO_ERROR_BOUND / self.item_count)
