import jax
import numpy as np
import pytest

import iwml_jax as iwml
from iwml_jax.datasets.synthetic import sample_gaussian_tasks
from iwml_jax.importance.comparison import create_comparison
from tests.importance.inputs import (
    CLASS_COUNT,
    CLASS_SIZE,
    RARE_COUNT,
    TARGET_SIZE,
    sample_source,
    sample_target,
)
from tests.support.equations import mask_random_items

TEMPERED_ESTIMATORS = ["logistic", "kliep", "kde"]
ESTIMATORS = [*TEMPERED_ESTIMATORS, "paper"]


def compute_weights(source, target, **options):
    return np.asarray(iwml.importance_weights(source, target, **options))


def compute_relative_ess(weights):
    return weights.mean() ** 2 / np.square(weights).mean()


def assert_rare_domain_is_selected(weights):
    assert weights[:RARE_COUNT].sum() / weights.sum() > 0.85
    assert compute_relative_ess(weights[:RARE_COUNT]) > 0.7


@pytest.mark.parametrize("estimator", TEMPERED_ESTIMATORS)
@pytest.mark.parametrize("shift", [4, 1e3])
def test_rare_domain_is_weighted_uniformly(rng, estimator, shift):
    weights = compute_weights(
        sample_source(rng, shift), sample_target(rng, shift), estimator=estimator
    )
    assert_rare_domain_is_selected(weights)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_degenerate_features_give_the_expected_weights(rng, estimator):
    source = sample_source(rng, 4)
    target = sample_target(rng, 4)
    expected = compute_weights(source, target, estimator=estimator)
    assert expected[:RARE_COUNT].min() > expected[RARE_COUNT:].mean()
    for scale in (1e30, 1e-25):
        actual = compute_weights(source * scale, target * scale, estimator=estimator)
        np.testing.assert_allclose(actual, expected, atol=0.02)

    identical_tasks = source[[0] * CLASS_COUNT]
    for symmetric_source, any_target in [
        (np.full_like(source, 3), np.full_like(target, 3)),
        (np.zeros_like(source), np.ones_like(target)),
        (identical_tasks, target),
    ]:
        actual = compute_weights(symmetric_source, any_target, estimator=estimator)
        np.testing.assert_allclose(actual, 1, atol=1e-2)

    source[:, :-1] = 1  # The median distance within the source is now zero.
    actual = compute_weights(source, target, estimator=estimator)
    assert actual.mean() == pytest.approx(1, abs=1e-4)
    if estimator in TEMPERED_ESTIMATORS:
        assert actual[:RARE_COUNT].mean() > actual[RARE_COUNT:].mean()


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("standardize", [True, False])
def test_weights_are_finite_on_any_finite_input(estimator, standardize):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        source = sample_source(rng)
        target = sample_target(rng)
        for features in (source, target):
            # Scale the whole array, or each task, item or value, to anywhere in float32's range.
            shape = np.where(rng.random(features.ndim) < 0.5, features.shape, 1)
            features /= np.abs(features).max()
            features *= np.float32(10 ** rng.uniform(-45, 38.5, shape))
        source = np.round(source) if seed % 3 == 0 else source
        source, mask, _ = mask_random_items(rng, source)
        weights = compute_weights(
            source, target, source_mask=mask, estimator=estimator, standardize=standardize
        )
        assert weights.min() >= 0, seed
        assert weights.mean() == pytest.approx(1, abs=1e-3), seed


@pytest.mark.parametrize("estimator", TEMPERED_ESTIMATORS)
def test_weights_are_invariant_to_the_units_of_each_column(rng, estimator):
    shift = np.array([8, 0, 0, 0])
    source = sample_source(rng, shift)
    target = sample_target(rng, shift)
    scales = np.float32([1e-6, 100, 1, 1e12])
    expected = compute_weights(source, target, estimator=estimator)
    actual = compute_weights((source + 50) * scales, (target + 50) * scales, estimator=estimator)
    assert_rare_domain_is_selected(actual)
    np.testing.assert_allclose(actual, expected, atol=0.02)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("outlier", [-9999, 3e38])
def test_weights_are_robust_to_outliers(rng, estimator, standardize, outlier):
    source = sample_source(rng, 4)
    target = sample_target(rng, 4)
    expected = compute_weights(source, target, estimator=estimator, standardize=standardize)
    for features in (source, target):
        features.flat[rng.choice(features.size, 6)] = outlier
    actual = compute_weights(source, target, estimator=estimator, standardize=standardize)
    assert actual[:RARE_COUNT].mean() == pytest.approx(expected[:RARE_COUNT].mean(), rel=0.1)
    assert np.corrcoef(actual, expected)[0, 1] > 0.95


def test_unstandardized_features_keep_sparse_columns_and_distant_domains(rng):
    source = sample_source(rng, [0, 0, 0, 1e3])
    target = sample_target(rng, [0, 0, 0, -1e3])
    for features in (source, target):
        features[..., 0] = np.maximum(features[..., 0] - 3, 0)
    comparison = create_comparison(
        source, target, source_mask=None, target_mask=None, shares=None, standardize=False
    )
    expected = np.concatenate([source.reshape(-1, 4), target])
    actual = np.concatenate(
        [np.reshape(tasks.features, (-1, 4)) for tasks in (comparison.source, comparison.target)]
    )
    expected -= expected[0]
    actual -= actual[0]
    np.testing.assert_allclose(actual / actual.std(), expected / expected.std(), atol=1e-5)


def test_weights_are_broad_for_no_shift_and_for_an_uncovered_target(rng):
    for _ in range(8):
        weights = compute_weights(sample_source(rng), sample_target(rng))
        assert compute_relative_ess(weights) > 0.8
    assert compute_relative_ess(compute_weights(sample_source(rng), sample_target(rng, 10))) > 0.25


@pytest.mark.slow
def test_weighted_source_mean_approximates_the_target_mean():
    draws = [sample_gaussian_tasks(seed, 1.0) for seed in range(8)]
    means = [
        (compute_weights(draw.source, draw.target) * draw.projections).mean() for draw in draws
    ]
    assert np.mean(means) == pytest.approx(1, abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_single_source_task_has_weight_one(rng, estimator):
    source = sample_source(rng)
    assert compute_weights(source[:1], source[1:2], estimator=estimator) == pytest.approx([1])


def test_task_of_frequency_zero_is_scored_without_changing_other_weights(rng):
    source = sample_source(rng, 4)
    target = sample_target(rng, 4)
    shares = np.r_[0, np.ones(CLASS_COUNT - 1)]
    similar_weights = compute_weights(source, target, shares=shares)
    source[0] -= 4
    dissimilar_weights = compute_weights(source, target, shares=shares)
    np.testing.assert_allclose(similar_weights[1:], dissimilar_weights[1:], atol=1e-3)
    assert similar_weights[0] > 2
    assert dissimilar_weights[0] < 0.5


def test_padding_values_are_ignored(rng):
    source, mask, _ = mask_random_items(rng, sample_source(rng, 4))
    target = sample_target(rng, 4)
    expected = compute_weights(source, target, source_mask=mask)
    assert_rare_domain_is_selected(expected)
    actual = compute_weights(np.nan_to_num(source, nan=1e9), target, source_mask=mask)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["logistic", "paper"])
def test_weights_work_under_transformations(rng, estimator):
    sources = np.stack([sample_source(rng, 2) for _ in range(2)])
    target = sample_target(rng, 2)

    def estimate_weights(source):
        return iwml.importance_weights(source, target, estimator=estimator)

    expected = [estimate_weights(sources[0]), np.full(CLASS_COUNT, np.nan)]
    sources[1, 0, 0, 0] = np.nan
    actual = jax.pmap(jax.vmap(estimate_weights))(sources[None])[0]
    np.testing.assert_allclose(actual, expected, atol=5e-3)
    gradient = jax.grad(lambda source: estimate_weights(source)[0])(sources[0])
    assert np.isfinite(gradient).all()
    assert np.abs(gradient).max() > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": "svm"}, "`estimator` must be one of"),
        ({"bandwidth": 1.0}, "`bandwidth` applies only"),
        ({"sigma": 0.0}, "`sigma` must be positive"),
        ({"target_size": np.nan}, "`target_size` must be positive"),
        ({"target": np.full((TARGET_SIZE, 4), np.inf)}, "`target` contains NaN or infinite"),
        ({"source_mask": np.ones((3, 3))}, "mask of `source` must have shape"),
        ({"target_mask": np.zeros(TARGET_SIZE, bool)}, "mask of `target` excludes every item"),
        ({"shares": np.ones(3)}, "`shares` must have shape"),
        ({"shares": np.zeros(CLASS_COUNT)}, "`shares` must be finite"),
        ({"shares": np.arange(CLASS_COUNT) - 1.0}, "`shares` must be finite"),
    ],
)
def test_invalid_arguments_are_named(options, message):
    source = np.zeros((CLASS_COUNT, CLASS_SIZE, 4))
    arguments = {"source": source, "target": np.zeros((TARGET_SIZE, 4))} | options
    with pytest.raises(ValueError, match=message):
        iwml.importance_weights(**arguments)


def test_effective_sample_size_accepts_zero_weights_and_rejects_nan():
    assert iwml.effective_sample_size(np.array([0, 0, -np.inf])) == pytest.approx(2)
    for log_weights in ([0, 0, np.nan], [0, 0, np.inf], [-np.inf] * 3):
        with pytest.raises(ValueError, match="`log_weights`"):
            iwml.effective_sample_size(np.array(log_weights))
