"""Whitening by the within-class scatter, which is estimated from unlabelled nearest neighbours."""

import jax
import numpy as np
import scipy.sparse

from iwml_jax.data.feature_scaling import normalize_rows
from iwml_jax.heads.base import HeadState
from iwml_jax.heads.neighbours import compute_principal_axes, create_adjacency, find_neighbours
from iwml_jax.ops.distances import exact_matmul

MIN_ITEM_COUNT = 8

_MAX_RANK = 192
_ITERATION_COUNT = 5
# The number of neighbours grows with the number of items, within this range.
_NEIGHBOUR_COUNT_RANGE = (3, 10)
_ITEMS_PER_NEIGHBOUR = 150
# The regulariser is this fraction of the scatter's trace, times the scatter's effective rank.
_REGULARIZATION = 6e-5
# Above this effective rank the regulariser grows quadratically. Such a scatter is nearly isotropic,
# and its leading directions are partly differences between similar classes.
_ISOTROPIC_RANK = 60.0
# The regulariser is at least this many mean eigenvalues. With few features, the directions that
# separate classes are not distinct from those in which neighbours differ.
_MIN_REGULARIZATION = 3.0
# The regulariser doubles at this number of items. Among few items, neighbours differ in class.
_SMALL_SAMPLE_SIZE = 400


def _compute_gains(
    eigenvalues: np.ndarray, trace: float, item_count: int, width: int
) -> np.ndarray:
    """Returns the factor in (0, 1] that scales the direction of each eigenvalue of the scatter."""
    if trace <= 0 or eigenvalues.max() <= 0:
        return np.ones_like(eigenvalues)
    fractions = np.maximum(eigenvalues, 0) / trace
    effective_rank = 1 / np.square(fractions).sum()
    regularizer = _REGULARIZATION * effective_rank * max(1, effective_rank / _ISOTROPIC_RANK)
    regularizer = max(regularizer, _MIN_REGULARIZATION / width)
    regularizer *= 1 + _SMALL_SAMPLE_SIZE / item_count
    return (1 + fractions / regularizer) ** -0.5


def fit_whitening(features: np.ndarray) -> HeadState:
    """Finds the directions in which neighbours differ most, and how much to shrink each.

    Finding neighbours alternates with whitening, because the neighbours in the whitened space are
    more often of the same class. Neighbours are found after whitening twice: that suppresses the
    dominant within-class directions, where whitening once only equalises them. Only the leading
    principal subspace is changed.

    Args:
      features: `[m, d]` unit vectors, with m >= `MIN_ITEM_COUNT`.

    Returns:
      The orthonormal `whitening_axes` `[d, rank]` and their `whitening_gains` `[rank]`.
    """
    principal_axes = compute_principal_axes(features, _MAX_RANK)
    coordinates = features @ principal_axes
    neighbour_count = int(np.clip(len(features) // _ITEMS_PER_NEIGHBOUR, *_NEIGHBOUR_COUNT_RANGE))
    whitened = coordinates
    for _ in range(_ITERATION_COUNT):
        neighbour_indices, _ = find_neighbours(normalize_rows(whitened), neighbour_count)
        adjacency = create_adjacency(neighbour_indices)
        adjacency += adjacency.T
        # For the graph Laplacian L, XᵀLX is the scatter of the differences along the edges.
        laplacian = scipy.sparse.diags_array(adjacency.sum(1)) - adjacency
        eigenvalues, eigenvectors = np.linalg.eigh(coordinates.T @ (laplacian @ coordinates))
        trace = float(np.vdot(features, laplacian @ features))
        gains = _compute_gains(eigenvalues, trace, *features.shape)
        whitened = coordinates @ eigenvectors * np.square(gains)
    return {"whitening_axes": principal_axes @ eigenvectors, "whitening_gains": gains}


def whiten_features[Array: (np.ndarray, jax.Array)](
    state: HeadState, features: Array, stage: str = "whitening"
) -> Array:
    """Scales `[n, d]` features along each axis of `stage` by its gain, and normalises them."""
    matmul = np.matmul if isinstance(features, np.ndarray) else exact_matmul
    axes = state[f"{stage}_axes"]
    corrections = matmul(features, axes) * (state[f"{stage}_gains"] - 1)
    return normalize_rows(features + matmul(corrections, axes.T))
