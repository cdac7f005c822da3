"""Spectral features of the unlabelled target's nearest-neighbour graph."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from iwml_jax.data.feature_scaling import normalize_rows
from iwml_jax.heads.base import HeadState
from iwml_jax.heads.neighbours import compute_principal_axes, create_adjacency, find_neighbours
from iwml_jax.ops.distances import exact_matmul

MIN_ITEM_COUNT = 50

_SEARCH_WIDTH = 96
_NEIGHBOUR_COUNT = 10
_EIGENVECTOR_COUNT = 128
# An eigenvector with eigenvalue λ is scaled by 1 / (1 - _DIFFUSION_RATE · λ).
_DIFFUSION_RATE = 0.98
_QUERY_BLOCK_ROWS = 512

_EXTRA_EIGENVECTOR_COUNT = 32
_FILTER_ROUND_COUNT = 5
_FILTER_DEGREE = 10


def _apply_chebyshev_filter(
    matrix: scipy.sparse.csr_array, vectors: np.ndarray, cutoff: float
) -> np.ndarray:
    """Amplifies the components of `[n, k]` vectors whose eigenvalues are above `cutoff`."""
    identity = scipy.sparse.eye_array(matrix.shape[0])
    # This maps the eigenvalues in [-1, cutoff] to [-1, 1], where Chebyshev polynomials are small.
    shifted = (2 * matrix + (1 - cutoff) * identity) / (1 + cutoff)
    previous = vectors
    current = shifted @ vectors
    for _ in range(_FILTER_DEGREE - 1):
        previous, current = current, 2 * (shifted @ current) - previous
    return current


def compute_top_eigenpairs(
    matrix: scipy.sparse.csr_array, max_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Approximates the largest eigenpairs of a symmetric matrix whose spectrum is in [-1, 1].

    It uses Chebyshev-filtered subspace iteration. Unlike Lanczos iteration, that has a fixed cost
    and resolves the repeated eigenvalue 1 of a disconnected graph.

    Returns:
      `(eigenvalues [k], eigenvectors [n, k])` in ascending order, where k = min(max_count, n).
    """
    size = matrix.shape[0]
    basis_size = min(max_count + _EXTRA_EIGENVECTOR_COUNT, size)
    basis = np.random.default_rng(0).standard_normal((size, basis_size))
    cutoff = 0.0
    for _ in range(_FILTER_ROUND_COUNT):
        basis = np.linalg.qr(_apply_chebyshev_filter(matrix, basis, cutoff)).Q
        eigenvalues, rotation = np.linalg.eigh(basis.T @ (matrix @ basis))
        cutoff = max(eigenvalues[0], 0.0)
    return eigenvalues[-max_count:], basis @ rotation[:, -max_count:]


def fit_graph(features: np.ndarray) -> HeadState:
    """Embeds unlabelled items so that those in one densely connected region are close.

    Args:
      features: `[m, d]` unit vectors, with m >= `MIN_ITEM_COUNT`.

    Returns:
      `graph_projection` `[d, s]` to the space in which neighbours are found; the items'
      `graph_keys` `[m, s]` in that space; their `graph_embeddings` `[m, g]`; and
      `graph_similarities` `[m]`, their mean similarities to their neighbours, sorted.
    """
    projection = compute_principal_axes(features, _SEARCH_WIDTH)
    keys = normalize_rows(features @ projection)
    neighbour_indices, similarities = find_neighbours(keys, _NEIGHBOUR_COUNT)
    adjacency = create_adjacency(neighbour_indices)
    adjacency = adjacency.maximum(adjacency.T).astype(np.float64)
    inverse_root_degrees = scipy.sparse.diags_array(adjacency.sum(1) ** -0.5)
    transitions = (inverse_root_degrees @ adjacency @ inverse_root_degrees).tocsr()
    eigenvalues, eigenvectors = compute_top_eigenpairs(transitions, _EIGENVECTOR_COUNT)
    embeddings = normalize_rows(eigenvectors / (1 - _DIFFUSION_RATE * eigenvalues))
    return {
        "graph_projection": projection,
        "graph_keys": keys,
        "graph_embeddings": normalize_rows(embeddings - embeddings.mean(0)),
        "graph_similarities": np.sort(similarities.mean(1)),
    }


def compute_graph_agreement(state: HeadState, features: np.ndarray, views: np.ndarray) -> float:
    """Returns the mean embedding similarity of an item's neighbours to its view's neighbours.

    Args:
      state: the graph.
      features: `[n, d]` items of the graph. None is a neighbour of itself or of its view.
      views: `[n, d]`, a view of each.
    """
    keys = np.stack([features, views]) @ state["graph_projection"]
    similarities = keys @ state["graph_keys"].T
    similarities[:, np.arange(len(features)), similarities[0].argmax(1)] = -np.inf
    indices = np.argpartition(similarities, -_NEIGHBOUR_COUNT)[..., -_NEIGHBOUR_COUNT:]
    embeddings = state["graph_embeddings"][indices].mean(2)
    return float(embeddings.prod(0).sum(1).mean())


def compute_graph_features(state: HeadState, features: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Extends the graph embedding to each row of `[n, d]` features.

    Returns:
      `(embeddings [n, g], coverage [n])`. An embedding is the mean of those of the row's nearest
      unlabelled items, weighted by reciprocal rank, so it is short where they disagree. Coverage is
      the fraction of unlabelled items that are further from their neighbours than the row is from
      its own. It is uniform on [0, 1] for rows from the target's distribution, and lower otherwise.
    """
    rank_weights = 1 / np.arange(1, _NEIGHBOUR_COUNT + 1, dtype=np.float32)
    rank_weights /= rank_weights.sum()
    embeddings = jnp.asarray(state["graph_embeddings"])

    def embed_row(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        all_similarities = exact_matmul(key, state["graph_keys"].T)
        similarities, indices = jax.lax.top_k(all_similarities, _NEIGHBOUR_COUNT)
        coverage = jnp.mean(state["graph_similarities"] < similarities.mean())
        return exact_matmul(rank_weights, embeddings[indices]), coverage

    keys = normalize_rows(exact_matmul(features, state["graph_projection"]))
    return jax.lax.map(embed_row, keys, batch_size=_QUERY_BLOCK_ROWS)
