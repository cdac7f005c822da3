import jax
import jax.numpy as jnp
import numpy as np
import pytest

import iwml_jax as iwml
from iwml_jax.importance.kernel import compute_positive_median
from iwml_jax.ops.distances import compute_squared_distances
from tests.support import equations
from tests.support.equations import mask_random_items, sample_clusters


@pytest.mark.parametrize("offset", [0, 1e4])
def test_mmd2_matches_equation_13(rng, offset):
    x, y = sample_clusters(rng, 2, 12, offset)
    assert iwml.mmd2(x, y, 1.7) == pytest.approx(equations.compute_mmd2(x, y, 1.7), abs=1e-6)
    assert iwml.mmd2(x, x, 1.7) == pytest.approx(equations.compute_mmd2(x, x, 1.7), abs=1e-6)
    assert iwml.mmd2(x, x, 1.7) < 0


@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1e20, 1e37])
def test_results_do_not_overflow_or_underflow(rng, scale):
    x, y = sample_clusters(rng, 2, 12)
    expected = equations.compute_mmd2(x, y, 2.0)
    assert iwml.mmd2(x * scale, y * scale, 2 * scale) == pytest.approx(expected, abs=1e-5)
    assert float(iwml.median_sigma(x * scale)) / scale == pytest.approx(
        equations.compute_median_sigma(x), rel=1e-5
    )


@pytest.mark.parametrize("outlier", [-9999, 1e9, 3e38])
def test_outlier_affects_only_its_own_distances(rng, outlier):
    x, y = sample_clusters(rng, 2, 12)
    y[0, 0] = outlier
    expected = equations.compute_squared_distances(x, y[1:])
    np.testing.assert_allclose(jax.jit(compute_squared_distances)(x, y)[:, 1:], expected, atol=1e-4)
    assert iwml.mmd2(x, y, 2.0) == pytest.approx(equations.compute_mmd2(x, y, 2.0), abs=1e-5)
    assert iwml.median_sigma(y) == pytest.approx(equations.compute_median_sigma(y), rel=1e-5)


def test_uint8_features_do_not_wrap_around(rng):
    x, y = rng.integers(0, 256, (2, 8, 5), dtype=np.uint8)
    assert iwml.mmd2(x, y, 200) == pytest.approx(equations.compute_mmd2(x, y, 200), abs=1e-6)


def test_single_items_give_their_kernel_distance():
    assert iwml.mmd2(np.zeros((1, 2)), np.ones((1, 2)), 1.0) == pytest.approx(2 - 2 / np.e)


def test_padded_blocks_with_a_sigma_per_row_match_the_dense_matrix(rng):
    tasks = sample_clusters(rng, 23, 100)
    others = sample_clusters(rng, 11, 90)
    sigmas = rng.uniform(1, 3, 23)
    expected = [
        equations.compute_mmd2_matrix([task], others, sigma)[0]
        for task, sigma in zip(tasks, sigmas, strict=True)
    ]
    np.testing.assert_allclose(iwml.mmd2_matrix(tasks, others, sigmas), expected, atol=1e-5)


def test_large_samples_match_the_dense_computation(rng):
    x, y = sample_clusters(rng, 2, 1201)
    assert iwml.mmd2(x, y, 2.0) == pytest.approx(equations.compute_mmd2(x, y, 2.0), abs=1e-5)
    assert iwml.median_sigma(x) == pytest.approx(equations.compute_median_sigma(x), rel=0.03)


@pytest.mark.parametrize("seed", range(10))
def test_masked_matrix_matches_ragged_tasks_at_any_scale_and_offset(seed):
    rng = np.random.default_rng(seed)
    scale = 10 ** rng.uniform(-3, 3)
    x, x_mask, x_tasks = mask_random_items(rng, scale * sample_clusters(rng, 4, 10, 100))
    y, y_mask, y_tasks = mask_random_items(rng, scale * sample_clusters(rng, 3, 12, 100))
    actual = iwml.mmd2_matrix(x, y, 2 * scale, tasks_mask=x_mask, others_mask=y_mask)
    expected = equations.compute_mmd2_matrix(x_tasks, y_tasks, 2 * scale)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_gradient_matches_finite_differences(rng):
    x, y = np.float64(sample_clusters(rng, 2, 12))
    step = 1e-5 * rng.normal(size=x.shape)
    difference = equations.compute_mmd2(x + step, y, 2.0) - equations.compute_mmd2(x - step, y, 2.0)
    gradient = np.asarray(jax.grad(iwml.mmd2)(x, y, 2.0))
    assert (gradient * step).sum() == pytest.approx(difference / 2, rel=1e-3)


def test_deep_kernel_is_the_kernel_of_the_encodings(rng):
    x, y = sample_clusters(rng, 2, 5)
    expected = equations.compute_kernel(np.tanh(x), np.tanh(y), 0.5)
    actual = iwml.gaussian_kernel(x, y, 0.5, encoder=jnp.tanh)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("values", "expected"),
    [([1, 2, 4, 1e12], 3), ([0, 0, 0, 8], 2), ([-3, -2, -1, 2], 2), ([0, 0, 0, 0], 1)],
)
def test_positive_median_falls_back_to_the_mean_magnitude(values, expected):
    assert jax.jit(compute_positive_median)(np.float32(values), np.ones(4, bool)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": np.zeros(4)}, "`x` must be"),
        ({"y": np.zeros((0, 4))}, "`y` must be"),
        ({"y": np.zeros((12, 3))}, "`y` has 3"),
        ({"y": np.full((12, 4), np.nan)}, "`y` contains NaN"),
        ({"sigma": -1.0}, "`sigma` must be positive"),
        ({"x_mask": np.zeros(12)}, "mask of `x` excludes every item"),
        ({"x_mask": np.full(12, 0.5)}, "mask of `x` must contain only booleans"),
    ],
)
def test_invalid_arguments_are_named(options, message):
    arguments = {"x": np.zeros((12, 4)), "y": np.zeros((12, 4)), "sigma": 1.0} | options
    with pytest.raises(ValueError, match=message):
        iwml.mmd2(**arguments)


def test_nan_raises_eagerly_and_propagates_under_jit(rng):
    x = sample_clusters(rng, 1, 12)[0]
    x[3, 1] = np.nan
    with pytest.raises(ValueError, match="`x` contains NaN"):
        iwml.median_sigma(x)
    assert np.isnan(jax.jit(iwml.median_sigma)(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda items: iwml.median_sigma(items),
        lambda items: iwml.mmd2_matrix(items[None], items[None], 1.0),
        lambda items: jax.grad(iwml.mmd2)(items, items, 1.0),
        pytest.param(
            lambda items: [
                iwml.importance_weights(items[:60].reshape(6, 10, 8), items, estimator=estimator)
                for estimator in ("kde", "paper")
            ],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["median_sigma", "mmd2_matrix", "mmd2_gradient", "kde_and_paper"],
)
def test_memory_is_linear_in_the_item_count(function):
    item_count = 20_000
    compiled = jax.jit(function).lower(jax.ShapeDtypeStruct((item_count, 8), np.float32)).compile()
    pair_matrix_bytes = 4 * item_count**2
    assert compiled.memory_analysis().temp_size_in_bytes < pair_matrix_bytes / 10
