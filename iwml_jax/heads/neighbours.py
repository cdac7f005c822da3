"""Nearest neighbours and principal axes on the host, in memory linear in the number of items."""

import numpy as np
import scipy.sparse

_BLOCK_ROWS = 512
_OVERSAMPLING = 16
_POWER_ITERATION_COUNT = 2


def find_neighbours(features: np.ndarray, neighbour_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Finds the other rows with the largest inner product with each row.

    Args:
      features: `[n, d]` unit vectors.
      neighbour_count: k, less than n.

    Returns:
      `(indices, similarities)`, each `[n, k]`, in order of decreasing similarity.
    """
    index_blocks = []
    similarity_blocks = []
    for start in range(0, len(features), _BLOCK_ROWS):
        similarities = features[start : start + _BLOCK_ROWS] @ features.T
        np.fill_diagonal(similarities[:, start:], -np.inf)
        indices = np.argpartition(similarities, -neighbour_count, axis=1)[:, -neighbour_count:]
        order = np.argsort(-np.take_along_axis(similarities, indices, axis=1), axis=1)
        indices = np.take_along_axis(indices, order, axis=1)
        index_blocks.append(indices)
        similarity_blocks.append(np.take_along_axis(similarities, indices, axis=1))
    return np.concatenate(index_blocks), np.concatenate(similarity_blocks)


def create_adjacency(neighbour_indices: np.ndarray) -> scipy.sparse.csr_array:
    """Returns the directed `[n, n]` adjacency matrix of `[n, k]` neighbour indices."""
    item_count, neighbour_count = neighbour_indices.shape
    row_starts = neighbour_count * np.arange(item_count + 1)
    values = np.ones(neighbour_indices.size, np.float32)
    shape = (item_count, item_count)
    return scipy.sparse.csr_array((values, neighbour_indices.flatten(), row_starts), shape)


def compute_principal_axes(features: np.ndarray, max_rank: int) -> np.ndarray:
    """Approximates the leading right singular vectors of `[n, d]` features, as `[d, rank]`.

    It uses randomised subspace iteration with a fixed seed. Importing scikit-learn's version would
    take longer than running this one on a thousand items.
    """
    basis_size = min(max_rank + _OVERSAMPLING, *features.shape)
    basis = np.random.default_rng(0).standard_normal((features.shape[1], basis_size), np.float32)
    for _ in range(_POWER_ITERATION_COUNT):
        basis = np.linalg.qr(features.T @ (features @ basis)).Q
    coordinates = features @ basis
    eigenvectors = np.linalg.eigh(coordinates.T @ coordinates).eigenvectors
    return basis @ np.flip(eigenvectors, axis=1)[:, :max_rank]
