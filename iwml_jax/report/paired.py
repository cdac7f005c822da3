"""Paired t-tests on seeds, or on the test tasks of a single seed.

All tasks and seeds of a user's run reuse one test set, so its variance is added to theirs.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping

import numpy as np
import scipy  # scipy.special is imported on first use

from iwml_jax.evaluation.intervals import TaskOutcomes

type Scores = Mapping[int, np.ndarray]  # seed -> `[tasks]` test scores
type Outcomes = Mapping[int, TaskOutcomes]  # by seed; empty if the runs did not store them

SIGNIFICANCE_LEVEL = 0.05

# Differences whose range is below this are constant up to rounding, and have no t statistic.
_CONSTANT_TOLERANCE = 1e-12


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairedDifference:
    """The result of a two-sided paired t-test.

    Attributes:
      mean: the mean difference; NaN if any score is not finite.
      half_width: half the width of its 95% interval; infinite for a single pair.
      p_value: the p-value of a zero mean difference.
      seed_count: the number of matched seeds.
      pair_count: the number of pairs: seeds if `seed_count > 1`, else test tasks.
      item_count: the number of distinct test items, if the interval includes their variance.
    """

    mean: float
    half_width: float
    p_value: float
    seed_count: int
    pair_count: int
    item_count: int | None = None

    @property
    def is_significant(self) -> bool:
        """Whether the 95% interval excludes zero."""
        return self.p_value < SIGNIFICANCE_LEVEL


def get_samples(scores: Scores) -> np.ndarray:
    """Returns each seed's mean score, or each task's score if there is only one seed."""
    if len(scores) == 1:
        (task_scores,) = scores.values()
        return np.asarray(task_scores, np.float64)
    return np.array([np.mean(task_scores, dtype=np.float64) for task_scores in scores.values()])


def average_item_variance(outcomes: Iterable[TaskOutcomes]) -> float:
    """Returns the mean over seeds of the variance that is due to the test items, or 0."""
    variances = [each.compute_item_variance() for each in outcomes]
    return float(np.mean(variances)) if variances else 0.0


def _run_t_test(
    samples: np.ndarray, baseline_samples: np.ndarray, outcomes: list[TaskOutcomes]
) -> tuple[float, float, float]:
    """Returns the mean difference, the half-width of its 95% interval, and the p-value."""
    if not (np.isfinite(samples) & np.isfinite(baseline_samples)).all():
        return math.nan, math.inf, 1.0
    differences = samples - baseline_samples
    mean = float(differences.mean())
    if len(differences) == 1:
        return mean, math.inf, 1.0
    item_variance = average_item_variance(outcomes)
    if np.ptp(differences) < _CONSTANT_TOLERANCE and not item_variance:
        return (0.0, 0.0, 1.0) if abs(mean) < _CONSTANT_TOLERANCE else (mean, 0.0, 0.0)
    variances = np.array([differences.var(ddof=1) / len(differences), item_variance])
    freedoms = [len(differences) - 1, outcomes[0].degrees_of_freedom if outcomes else 1]
    # The Welch–Satterthwaite approximation. Without an item variance, this is a paired t-test.
    freedom = variances.sum() ** 2 / (variances**2 / freedoms).sum()
    standard_error = math.sqrt(variances.sum())
    quantile = scipy.special.stdtrit(freedom, 1 - SIGNIFICANCE_LEVEL / 2)
    p_value = 2 * scipy.special.stdtr(freedom, -abs(mean) / standard_error)
    return mean, float(quantile * standard_error), float(p_value)


def _subtract_outcomes(outcomes: Outcomes, baseline_outcomes: Outcomes) -> list[TaskOutcomes]:
    """Returns the differences on each common seed, or the first operand if their tasks differ."""
    return [
        each.subtract(baseline) if np.array_equal(each.rows, baseline.rows) else each
        for seed, each in outcomes.items()
        if (baseline := baseline_outcomes.get(seed))
    ]


def compute_paired_difference(
    scores: Scores,
    baseline_scores: Scores,
    outcomes: Outcomes | None = None,
    baseline_outcomes: Outcomes | None = None,
) -> PairedDifference:
    """Tests `scores - baseline_scores` on the seeds, and the leading test tasks, that both have.

    The arguments must have at least one seed in common.
    """
    task_counts = {
        seed: min(len(scores[seed]), len(baseline_scores[seed]))
        for seed in sorted(scores.keys() & baseline_scores.keys())
    }
    samples, baseline_samples = (
        get_samples({seed: operand[seed][:count] for seed, count in task_counts.items()})
        for operand in (scores, baseline_scores)
    )
    differences = _subtract_outcomes(outcomes or {}, baseline_outcomes or {})
    mean, half_width, p_value = _run_t_test(samples, baseline_samples, differences)
    return PairedDifference(
        mean=mean,
        half_width=half_width,
        p_value=p_value,
        seed_count=len(task_counts),
        pair_count=len(samples),
        item_count=max((each.item_count for each in differences), default=None),
    )
