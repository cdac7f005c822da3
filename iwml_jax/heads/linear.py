"""Linear classifiers that are fitted to the support set in closed form.

Outside a trace, `fit` and `predict` run in NumPy, so a new support size compiles nothing.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from iwml_jax.data.feature_scaling import normalize_rows
from iwml_jax.heads.base import HeadState
from iwml_jax.ops.distances import multiply_matrices
from iwml_jax.ops.validation import get_array_module, is_traced
from iwml_jax.options import Options, option

_COSINE_LOGIT_SCALE = 15.0
_RIDGE_LOGIT_SCALE = 15.0
# The logit of a class with no support item. It is finite so that losses and gradients are too.
_ABSENT_CLASS_LOGIT = -1e4


class LinearParams(NamedTuple):
    """The classifier `logits = features @ weights + bias`."""

    weights: jax.Array  # [e, class_count]
    bias: jax.Array  # [class_count]


def _encode_one_hot(labels: jax.Array, class_count: int) -> jax.Array:
    return (labels[:, None] == np.arange(class_count)).astype(np.float32)


def compute_centroids(
    support: jax.Array, labels: jax.Array, class_count: int
) -> tuple[jax.Array, jax.Array]:
    """Returns each class's mean `[class_count, e]`, zero if absent, and size `[class_count]`."""
    xp = get_array_module(support, labels)
    one_hot = _encode_one_hot(labels, class_count)
    counts = one_hot.sum(0)
    return multiply_matrices(one_hot.T, support) / xp.maximum(counts, 1)[:, None], counts


def _solve_regularized(gram: jax.Array, targets: jax.Array, penalty: float) -> Any:
    matrix = gram + penalty * np.eye(len(gram), dtype=np.float32)
    if is_traced(matrix, targets):
        return jax.scipy.linalg.solve(matrix, targets, assume_a="pos")
    return np.linalg.solve(matrix, targets)


def fit_ridge(
    support: jax.Array, labels: jax.Array, class_count: int, penalty: float
) -> LinearParams:
    """Fits class-balanced ridge regression to one-hot labels, with an unpenalised intercept.

    A class's logit is proportional to minus the squared distance between the regression's output
    for the query and its mean output for that class. Taking the largest output instead would never
    select a class that lies between two others, which is common when there are few features.

    Args:
      support: `[n, e]` features of about unit norm. The linear system has size min(n, e).
      labels: `[n]` integers in `range(class_count)`.
      class_count: the number of classes.
      penalty: the coefficient of the squared norm of the weights.
    """
    xp = get_array_module(support, labels)
    item_count, width = support.shape
    centroids, counts = compute_centroids(support, labels, class_count)
    is_present = counts > 0
    prior = is_present / is_present.sum(dtype=support.dtype)
    mean = multiply_matrices(prior, centroids)
    root_weights = xp.sqrt(item_count * prior[labels] / counts[labels])[:, None]
    design = root_weights * (support - mean)
    targets = root_weights * (_encode_one_hot(labels, class_count) - prior)
    if item_count <= width:
        dual_weights = _solve_regularized(multiply_matrices(design, design.T), targets, penalty)
        weights = multiply_matrices(design.T, dual_weights)
    else:
        moments = multiply_matrices(design.T, targets)
        weights = _solve_regularized(multiply_matrices(design.T, design), moments, penalty)

    # -‖y - p‖² / 2 = y·p - ‖p‖² / 2 + constant, for a query's output y and a class's mean output p.
    prototypes = multiply_matrices(centroids - mean, weights)
    weights = _RIDGE_LOGIT_SCALE * multiply_matrices(weights, prototypes.T)
    bias = -multiply_matrices(mean, weights) - _RIDGE_LOGIT_SCALE * xp.square(prototypes).sum(1) / 2
    return LinearParams(weights, xp.where(is_present, bias, _ABSENT_CLASS_LOGIT))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearHead(Options):
    """Base class of heads that are linear in the L2-normalised features."""

    def prepare(self, unlabelled: np.ndarray | None) -> HeadState:
        """Ignores the target, and returns an empty state."""
        return {}

    def transform(self, state: HeadState, features: jax.Array) -> jax.Array:
        """Normalises each row of `[n, d]` features."""
        return normalize_rows(jnp.asarray(features, jnp.float32))

    def predict(self, params: LinearParams, queries: jax.Array) -> jax.Array:
        """Returns the `[q, class_count]` logits of `[q, e]` transformed features."""
        return multiply_matrices(queries, params.weights) + params.bias


@dataclasses.dataclass(frozen=True, kw_only=True)
class CentroidHead(LinearHead):
    """Selects the class whose centroid has the highest cosine similarity to the query."""

    def fit(
        self, state: HeadState, support: jax.Array, labels: jax.Array, class_count: int
    ) -> LinearParams:
        """Computes the normalised class centroids of `[n, e]` transformed features."""
        centroids, counts = compute_centroids(support, labels, class_count)
        weights = _COSINE_LOGIT_SCALE * normalize_rows(centroids).T
        return LinearParams(weights, (counts == 0).astype(weights.dtype) * _ABSENT_CLASS_LOGIT)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RidgeHead(LinearHead):
    """Classifies by ridge regression on the support set's one-hot labels."""

    ridge_penalty: float = option(0.3, "L2 penalty of the head's ridge regression.", minimum=0.01)

    def fit(
        self, state: HeadState, support: jax.Array, labels: jax.Array, class_count: int
    ) -> LinearParams:
        """Fits ridge regression to `[n, e]` transformed features."""
        return fit_ridge(support, labels, class_count, self.ridge_penalty)
