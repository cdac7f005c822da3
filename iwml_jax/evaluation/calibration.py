"""Temperature scaling from a support set, and measures of calibration."""

import math
from typing import Any, NamedTuple

import numpy as np

from iwml_jax.heads.base import Head
from iwml_jax.heads.linear import RidgeHead
from iwml_jax.ops.validation import get_array_module

_LOG_SCALES = np.linspace(-7, 7, 281)
_BIN_COUNT = 10

# The prior of the log of the factor that calibrates a ridge head's logits. It was fitted to tasks
# of 2 to 30 ways and 1 to 5 shots, on the tuning classes that docs/classifier.md lists.
_RIDGE_INTERCEPT = -0.1
_RIDGE_INVERSE_SHOTS_COEFFICIENT = 0.35
_RIDGE_LOG_WAYS_COEFFICIENT = 0.3
_RIDGE_REFERENCE_WAYS = 10
_RIDGE_MAX_WAYS = 30
_RIDGE_PRIOR_WIDTH = 0.5
# Other logits were trained with cross-entropy, or have an unknown scale.
_DEFAULT_PRIOR_WIDTH = 1.0


def _get_prior(head: Head | None, class_count: int, support_count: int) -> tuple[float, float]:
    """Returns the mean and the standard deviation of the log of the logit scale."""
    if not isinstance(head, RidgeHead):
        return 0.0, _DEFAULT_PRIOR_WIDTH
    relative_ways = min(class_count, _RIDGE_MAX_WAYS) / _RIDGE_REFERENCE_WAYS
    mean = (
        _RIDGE_INTERCEPT
        + _RIDGE_INVERSE_SHOTS_COEFFICIENT * class_count / support_count
        + _RIDGE_LOG_WAYS_COEFFICIENT * math.log(relative_ways)
    )
    return mean, _RIDGE_PRIOR_WIDTH


def fit_logit_scale(
    logits: np.ndarray, labels: np.ndarray, head: Head | None, class_count: int, support_count: int
) -> float:
    """Returns the maximum a posteriori factor of the logits, the inverse of the temperature.

    Args:
      logits: `[n, class_count]` held-out logits. With n = 0, the prior determines the result.
      labels: `[n]` class indices.
      head: the head that computed the logits, or None for a learner's own.
      class_count: the number of classes.
      support_count: the number of distinct support items.
    """
    prior_mean, prior_width = _get_prior(head, class_count, support_count)
    if not len(labels):
        return math.exp(prior_mean)
    shifted_logits = logits - logits.max(1, keepdims=True)
    true_logit_sum = shifted_logits[np.arange(len(labels)), labels].sum()

    def compute_loss(log_scale: float) -> float:
        scale = math.exp(log_scale)
        log_normalizers = np.log(np.exp(scale * shifted_logits).sum(1))
        penalty = ((log_scale - prior_mean) / prior_width) ** 2 / 2
        return log_normalizers.sum() - scale * true_logit_sum + penalty

    return math.exp(min(_LOG_SCALES, key=compute_loss))


def compute_probabilities(logits: Any, logit_scale: float = 1.0) -> Any:
    """Returns the softmax of the scaled `[..., classes]` logits, in NumPy outside a trace."""
    xp = get_array_module(logits)
    weights = xp.exp(logit_scale * (logits - logits.max(-1, keepdims=True)))
    return weights / weights.sum(-1, keepdims=True)


class ReliabilityBins(NamedTuple):
    """The predictions in each of ten equal intervals of confidence that contains any."""

    counts: np.ndarray
    confidences: np.ndarray
    accuracies: np.ndarray

    @property
    def calibration_error(self) -> float:
        """The expected calibration error: the mean of |accuracy − confidence| over predictions."""
        return float(np.average(np.abs(self.accuracies - self.confidences), weights=self.counts))


def compute_reliability(confidences: np.ndarray, is_correct: np.ndarray) -> ReliabilityBins:
    """Bins `[n]` predictions by the probability of their predicted class.

    >>> bins = compute_reliability(np.array([0.75, 0.75, 1, 1]), np.array([1, 0, 1, 1]))
    >>> bins.accuracies.tolist(), bins.calibration_error
    ([0.5, 1.0], 0.125)
    """
    indices = np.minimum(confidences * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
    _, bin_indices, counts = np.unique(indices, return_inverse=True, return_counts=True)
    return ReliabilityBins(
        counts,
        np.bincount(bin_indices, confidences) / counts,
        np.bincount(bin_indices, is_correct) / counts,
    )
