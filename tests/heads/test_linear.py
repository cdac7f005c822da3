import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import normalize
from sklearn.utils.class_weight import compute_sample_weight

from iwml_jax.errors import UserError
from iwml_jax.heads.linear import CentroidHead, RidgeHead
from tests.heads.synthetic import compute_logits, create_classes, flatten_classes


def create_uneven_task(width):
    features, labels = flatten_classes(create_classes(3, 12, width))
    is_support = np.arange(len(labels)) % 12 < np.array([1, 4, 9])[labels]
    return features[is_support], labels[is_support], features[~is_support]


def compute_class_means(values, labels):
    return np.stack([values[labels == label].mean(0) for label in np.unique(labels)])


def centre_rows(logits):
    return logits - logits.mean(1, keepdims=True)


def test_centroid_logits_are_scaled_cosine_similarities():
    support, labels, queries = create_uneven_task(32)
    expected = 15 * cosine_similarity(queries, compute_class_means(normalize(support), labels))
    actual = compute_logits(CentroidHead(), {}, support, labels, queries, 3)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("width", [32, 6], ids=["dual", "primal"])
def test_ridge_matches_scikit_learn_with_uneven_shots(width):
    support, labels, queries = create_uneven_task(width)
    sample_weights = compute_sample_weight("balanced", labels)
    model = Ridge(alpha=0.7).fit(normalize(support), np.eye(3)[labels], sample_weights)
    prototypes = compute_class_means(model.predict(normalize(support)), labels)
    expected = -15 / 2 * cdist(model.predict(normalize(queries)), prototypes, "sqeuclidean")
    actual = compute_logits(RidgeHead(ridge_penalty=0.7), {}, support, labels, queries, 3)
    np.testing.assert_allclose(centre_rows(actual), centre_rows(expected), atol=1e-3)


def test_ridge_selects_a_class_that_lies_between_two_others():
    support = np.array([[-0.2, 1], [-0.1, 1], [0, 1], [0.1, 1], [0.2, 1]], np.float32)
    logits = compute_logits(RidgeHead(), {}, support, np.arange(5), support, 5)
    assert logits.argmax(1).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("head", [CentroidHead(), RidgeHead()])
def test_class_without_support_has_zero_probability(head):
    support, labels, queries = create_uneven_task(32)
    expected = jax.nn.softmax(compute_logits(head, {}, support, labels, queries, 3))
    actual = jax.nn.softmax(compute_logits(head, {}, support, labels + 1, queries, 4))
    np.testing.assert_allclose(actual, np.pad(expected, ((0, 0), (1, 0))), atol=1e-5)


@pytest.mark.parametrize("head", [CentroidHead(), RidgeHead()])
def test_zero_features_give_equal_logits(head):
    zeros = np.zeros((2, 4), np.float32)
    np.testing.assert_array_equal(compute_logits(head, {}, zeros, np.arange(2), zeros, 2), 0)


def test_ridge_penalty_must_be_positive():
    with pytest.raises(UserError, match="`ridge_penalty` must be at least"):
        RidgeHead(ridge_penalty=0)
