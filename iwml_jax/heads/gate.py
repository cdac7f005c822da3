"""Decides from a task's support set how much weight the graph features get.

Graph features help where the task's classes are dense regions of the unlabelled target. They hurt
where the target lacks those classes, or where its dense regions are not classes.
"""

import jax

from iwml_jax.data.feature_scaling import normalize_rows
from iwml_jax.heads.linear import compute_centroids
from iwml_jax.ops.validation import get_array_module

# The coefficients of a logistic function, fitted to maximise query accuracy on tasks from CUB,
# Flowers, miniImageNet's validation classes and CLINC150, with losses counted twice.
_MAX_WEIGHT = 1.6
_INTERCEPT = -3.8
_COVERAGE_COEFFICIENT = 5.25
_AGREEMENT_COEFFICIENT = 2.25
_OVERLAP_COEFFICIENT = -5.0
_LOG_SHOTS_COEFFICIENT = -0.17
# Mean coverage is 0.5 in expectation for a support set from the target's distribution. Values above
# this one differ by sampling noise alone.
_FULL_COVERAGE = 0.35


def compute_graph_weight(
    embeddings: jax.Array, coverage: jax.Array, labels: jax.Array, class_count: int
) -> jax.Array:
    """Returns the scalar weight of the graph features, relative to the unit-norm features.

    The weight rises with the support's coverage and with the agreement, the mean squared norm of
    the classes' mean embeddings. It falls with the overlap, the mean cosine similarity between
    different classes' mean embeddings, and with the number of shots.

    Args:
      embeddings: `[n, g]`, from `graph.compute_graph_features`.
      coverage: `[n]`, from `graph.compute_graph_features`.
      labels: `[n]` integers in `range(class_count)`.
      class_count: the number of classes.
    """
    xp = get_array_module(embeddings, coverage, labels)
    centroids, counts = compute_centroids(embeddings, labels, class_count)
    present_count = xp.count_nonzero(counts)
    directions = normalize_rows(centroids)
    # The sum of u·v over ordered pairs of different classes is ‖Σu‖² - Σ‖u‖².
    similarity_sum = xp.square(directions.sum(0)).sum() - xp.square(directions).sum()
    overlap = similarity_sum / xp.maximum(present_count * (present_count - 1), 1)
    agreement = xp.square(centroids).sum() / present_count
    logit = (
        _INTERCEPT
        + _COVERAGE_COEFFICIENT * xp.minimum(coverage.mean(), _FULL_COVERAGE)
        + _AGREEMENT_COEFFICIENT * agreement
        + _OVERLAP_COEFFICIENT * overlap
        + _LOG_SHOTS_COEFFICIENT * xp.log(len(labels) / present_count)
    )
    return _MAX_WEIGHT / (1 + xp.exp(-logit))
