import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.csgraph import laplacian
from sklearn.neighbors import NearestNeighbors, kneighbors_graph
from sklearn.preprocessing import normalize

from iwml_jax.heads.graph import compute_graph_features, compute_top_eigenpairs, fit_graph
from iwml_jax.heads.neighbours import compute_principal_axes, find_neighbours
from tests.heads.synthetic import create_classes, flatten_classes


@pytest.fixture(scope="module")
def features():
    return normalize(flatten_classes(create_classes(10, 70, noise=2.0))[0])


def create_normalized_adjacency(features):
    adjacency = kneighbors_graph(features.astype(np.float64), 10).toarray()
    return np.eye(len(features)) - laplacian(np.maximum(adjacency, adjacency.T), normed=True)


def test_neighbours_match_scikit_learn_across_blocks(features):
    distances, expected = (
        NearestNeighbors(n_neighbors=4, metric="cosine").fit(features).kneighbors()
    )
    indices, similarities = find_neighbours(features, 4)
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_allclose(similarities, 1 - distances, atol=1e-5)


def test_principal_axes_match_the_singular_vectors():
    matrix = np.random.default_rng(0).normal(size=(200, 60)) * 0.8 ** np.arange(60)
    expected = np.linalg.svd(matrix).Vh[:4]
    cosines = np.diag(expected @ compute_principal_axes(matrix, 4))
    np.testing.assert_allclose(np.abs(cosines), 1, atol=1e-4)


def test_eigenpairs_of_a_disconnected_graph_match_a_dense_solver():
    matrix = create_normalized_adjacency(flatten_classes(create_classes(10, 40, noise=0.1))[0])
    eigenvalues, eigenvectors = compute_top_eigenpairs(scipy.sparse.csr_array(matrix), 20)
    np.testing.assert_allclose(eigenvalues[-10:], 1)
    np.testing.assert_allclose(eigenvalues, np.linalg.eigvalsh(matrix)[-20:], atol=1e-6)
    np.testing.assert_allclose(matrix @ eigenvectors, eigenvectors * eigenvalues, atol=1e-4)


def test_graph_features_match_a_dense_reference(features):
    is_query = np.arange(len(features)) % 7 == 0
    unlabelled = features[~is_query]
    queries = features[is_query]
    eigenvalues, eigenvectors = np.linalg.eigh(create_normalized_adjacency(unlabelled))
    rows = normalize(eigenvectors[:, -128:] / (1 - 0.98 * eigenvalues[-128:]))
    rows = normalize(rows - rows.mean(0))
    search = NearestNeighbors(n_neighbors=10, metric="cosine").fit(unlabelled)
    distances, indices = search.kneighbors(queries)
    expected = np.average(rows[indices], axis=1, weights=1 / np.arange(1, 11))
    expected_coverage = (search.kneighbors()[0].mean(1) > distances.mean(1)[:, None]).mean(1)

    actual, coverage = compute_graph_features(fit_graph(unlabelled), queries)
    # Eigenvectors are defined up to sign, so compare inner products.
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=1e-2)
    np.testing.assert_allclose(coverage, expected_coverage, atol=1e-2)
