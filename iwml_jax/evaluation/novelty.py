"""Scores how unlike every class an item is, and finds the threshold of a false-rejection rate.

The functions that take `Array` compute with NumPy, or with JAX inside a trace.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from iwml_jax.data.feature_scaling import normalize_rows
from iwml_jax.errors import UserError
from iwml_jax.evaluation.cross_validation import Folds
from iwml_jax.ops.distances import multiply_matrices
from iwml_jax.ops.validation import get_array_module

type Array = Any


class ClassCentroids(NamedTuple):
    """The `[classes, d]` mean novelty vector of each class, and the `[classes]` item counts."""

    means: np.ndarray
    counts: np.ndarray


def normalize_parts(features: Array, part_sizes: Sequence[int]) -> Array:
    """Maps a pretrained backbone's `[n, d]` features to unit vectors.

    The primary part, as `fit_feature_scaler` defines it, has half of the squared norm. Nothing is
    centred, because the mean of a data set is what distinguishes it best from other data sets.
    """
    xp = get_array_module(features)
    weights = np.ones(len(part_sizes))
    weights[np.argmax(part_sizes)] = math.sqrt(max(len(part_sizes) - 1, 1))
    parts = xp.split(features, np.cumsum(part_sizes)[:-1], axis=1)
    weighted_parts = [
        float(weight) * normalize_rows(part) for weight, part in zip(weights, parts, strict=True)
    ]
    return normalize_rows(xp.concatenate(weighted_parts, axis=1))


def compute_class_centroids(vectors: np.ndarray, labels: np.ndarray) -> ClassCentroids:
    """Averages `[n, d]` vectors by their `[n]` class indices. Every class must be present."""
    counts = np.bincount(labels)
    means = np.stack([vectors[labels == label].mean(0) for label in range(len(counts))])
    return ClassCentroids(means, counts.astype(np.float32))


def _compute_class_distances(centroids: ClassCentroids, vectors: Array) -> Array:
    """Returns `[n, classes]` squared distances, corrected for the noise of each class's mean.

    An item's expected squared distance to the mean of k others is proportional to (k + 1) / k.
    """
    centre = centroids.means.mean(0)
    means = centroids.means - centre
    vectors = vectors - centre
    squared_norm_sums = (vectors * vectors).sum(1)[:, None] + (means * means).sum(1)
    distances = (squared_norm_sums - 2 * multiply_matrices(vectors, means.T)).clip(0)
    return distances * centroids.counts / (centroids.counts + 1)


def compute_novelty_scores(centroids: ClassCentroids, vectors: Array) -> Array:
    """Returns the `[n]` corrected squared distances of `[n, d]` vectors to their nearest class."""
    return _compute_class_distances(centroids, vectors).min(1)


def compute_held_out_scores(vectors: np.ndarray, labels: np.ndarray, folds: Folds) -> np.ndarray:
    """Returns the novelty scores of `folds.scored_rows`, each without its own fold."""

    def score_fold(training_rows: np.ndarray, held_out_rows: np.ndarray) -> np.ndarray:
        centroids = compute_class_centroids(vectors[training_rows], labels[training_rows])
        return compute_novelty_scores(centroids, vectors[held_out_rows])

    return folds.predict_held_out(score_fold)


def compute_threshold(reference_scores: np.ndarray, false_rejection_rate: float) -> float:
    """Returns the conformal quantile, which a new score exceeds with at most this probability.

    >>> compute_threshold(np.arange(1.0, 40.0), 0.05)
    38.0
    """
    if not 0 < false_rejection_rate < 1:
        raise UserError(
            f"`false_rejection_rate` must be between 0 and 1, but is {false_rejection_rate}."
        )
    count = len(reference_scores)
    rank_from_top = math.floor(false_rejection_rate * (count + 1))
    if rank_from_top < 1:
        raise UserError(
            f"A `false_rejection_rate` of {false_rejection_rate} needs "
            f"{math.ceil(1 / false_rejection_rate) - 1} reference items, and there are {count}. "
            "Those are the `support` items of classes with several, or else the unlabelled items "
            "of `target`. Add some, or raise the rate."
        )
    return float(np.sort(reference_scores)[-rank_from_top])
