import jax
import numpy as np
import pytest
from sklearn.preprocessing import normalize

from iwml_jax.data.feature_scaling import fit_feature_scaler, scale_features
from iwml_jax.heads.adapted import AdaptedHead
from tests.heads.synthetic import compute_accuracy, create_classes, flatten_classes

PART_SIZES = (64, 20, 12)


def create_parts(offset):
    """Returns features whose primary part is more concentrated the larger `offset` is."""
    features = np.random.default_rng(0).normal(size=(200, sum(PART_SIZES))) + offset
    return features * np.repeat([1, 100, 0.01], PART_SIZES)


def compute_scaled_accuracy(classes):
    """Fits the scaler and the head to half of the items, and classifies the rest at 5 shots."""
    scaler = fit_feature_scaler(flatten_classes(classes[:, 20:])[0])
    scaled = scale_features(scaler, classes)
    head = AdaptedHead()
    state = head.prepare(flatten_classes(scaled[:, 20:])[0])
    return compute_accuracy(head, state, scaled[:, :20], shots=5)


def test_concentrated_primary_part_is_joined_by_the_auxiliary_parts():
    features = create_parts(offset=3)
    parts = np.split(features - features.mean(0), [64, 84], axis=1)
    expected = normalize(np.hstack([normalize(part) for part in parts]))
    actual = scale_features(fit_feature_scaler(features, PART_SIZES), features)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_dispersed_primary_part_is_used_alone():
    features = create_parts(offset=0)
    expected = normalize((features - features.mean(0))[:, :64])
    actual = scale_features(fit_feature_scaler(features, PART_SIZES), features)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_rectified_widest_part_is_used_alone():
    features = np.flip(create_parts(offset=3).clip(0), axis=1)
    expected = np.pad(normalize((features - features.mean(0))[:, 32:]), ((0, 0), (32, 0)))
    actual = scale_features(fit_feature_scaler(features, PART_SIZES[::-1]), features)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_part_sizes_must_sum_to_the_width():
    with pytest.raises(ValueError, match=r"`part_sizes` .* must sum to d = 96"):
        fit_feature_scaler(create_parts(offset=0), (64, 20))


@pytest.mark.parametrize("part_sizes", [PART_SIZES, None])
def test_jit_matches_numpy(part_sizes):
    features = create_parts(offset=3)
    state = fit_feature_scaler(features, part_sizes)
    expected = scale_features(state, features)
    assert isinstance(expected, np.ndarray)
    assert expected.dtype == np.float32
    np.testing.assert_allclose(jax.jit(scale_features)(state, features), expected, atol=1e-5)


def test_embedding_is_only_centred_and_normalised():
    features = np.random.default_rng(0).normal(size=(5000, 128)) * np.linspace(1, 3, 128) + 5
    actual = scale_features(fit_feature_scaler(features), features)
    np.testing.assert_allclose(actual, normalize(features - features.mean(0)), atol=1e-4)


def test_column_scales_and_a_large_noise_column_do_not_reduce_accuracy():
    classes = create_classes(10, 40, width=16, noise=0.5) * np.logspace(-4, 4, 16)
    classes[..., 0] = 2000 + 1000 * np.random.default_rng(1).normal(size=(10, 40))
    assert compute_scaled_accuracy(classes) > 0.95


def test_sparse_outliers_do_not_reduce_accuracy():
    classes = create_classes(10, 40, width=16, noise=0.5)
    for column in range(10):
        classes[column, [0, 25], column] = -9999  # One support and one unlabelled item per class.
    assert compute_scaled_accuracy(classes) > 0.95


def test_classes_that_differ_only_in_norm_stay_separable():
    noise = 0.1 * np.random.default_rng(0).normal(size=(7, 40, 2))
    assert compute_scaled_accuracy(np.arange(7)[:, None, None] + noise) == 1


@pytest.mark.parametrize("part_sizes", [(2, 1), None])
@pytest.mark.parametrize("row_count", [1, 9])
def test_constant_features_give_a_scaler_that_separates_other_rows(part_sizes, row_count):
    state = fit_feature_scaler(np.zeros((row_count, 3)), part_sizes)
    scaled = scale_features(state, np.array([[1.0, 0, 0], [0, 1.0, 0]]))
    np.testing.assert_allclose(np.linalg.norm(scaled, axis=1), 1, atol=1e-5)
    assert scaled[0] @ scaled[1] < 0.8
