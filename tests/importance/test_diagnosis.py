import jax
import numpy as np
import pytest

import iwml_jax as iwml
from tests.importance.inputs import CLASS_SIZE, sample_source, sample_target
from tests.support.equations import sample_clusters


def compute_rejection_rate(rng, create_target, draw_count, **options):
    draws = (
        iwml.diagnose(sample_source(rng), create_target(), **options) for _ in range(draw_count)
    )
    return np.mean([diagnosis.shifted for diagnosis in draws])


@pytest.mark.parametrize("class_count", [2, 5, 50])
def test_level_holds_for_an_unknown_class_count(rng, class_count):
    rate = compute_rejection_rate(rng, lambda: sample_target(rng, 0, class_count), 40)
    assert rate <= 0.125  # The 99th percentile of Binomial(40, 0.05) is 6.


def test_shift_that_two_classes_could_explain_is_detected_for_many(rng):
    assert compute_rejection_rate(rng, lambda: sample_target(rng, 0.8, 50), 20) >= 0.8


def test_many_distinct_classes_from_one_region_of_the_source_are_a_shift(rng):
    def sample_classes(class_count, offsets):
        centres = 2 * rng.normal(size=(class_count, 1, 4)) + np.reshape(offsets, (-1, 1, 1))
        return np.float32(centres + 0.3 * rng.normal(size=(class_count, CLASS_SIZE, 4)))

    source = sample_classes(60, np.where(np.arange(60) < 20, 6, 0))
    assert iwml.diagnose(source, sample_classes(25, 6).reshape(-1, 4)).shifted
    two_classes = np.tile(sample_classes(2, 6), (1, 13, 1)).reshape(-1, 4)[:200]
    assert not iwml.diagnose(source, two_classes).shifted


def test_level_holds_for_a_known_class_count(rng):
    rate = compute_rejection_rate(rng, lambda: sample_target(rng, 0, 5), 40, target_size=5)
    assert rate <= 0.125
    rate = compute_rejection_rate(rng, lambda: sample_target(rng, 1.5, 5), 10, target_size=5)
    assert rate >= 0.9


def test_p_values_are_uniform_for_independent_tasks(rng):
    targets = (sample_clusters(rng, 10, CLASS_SIZE) for _ in range(100))
    p_values = np.array([iwml.diagnose(sample_source(rng), target).p_value for target in targets])
    assert np.mean(p_values <= 0.05) <= 0.1
    assert 0.4 < p_values.mean() < 0.6


@pytest.mark.parametrize(
    ("target_shift", "test_shift", "expected"),
    [(4, 4, (True, True, True)), (-6, -6, (True, False, True)), (4, -4, (True, True, False))],
)
def test_shift_coverage_and_test_similarity_are_distinguished(
    rng, target_shift, test_shift, expected
):
    target = sample_target(rng, target_shift)
    diagnosis = iwml.diagnose(sample_source(rng, 4), target, test=sample_target(rng, test_shift))
    assert (diagnosis.shifted, diagnosis.covered, diagnosis.representative) == expected
    assert diagnosis.distance > diagnosis.chance


def test_column_units_and_outliers_do_not_hide_a_shift(rng):
    source = sample_source(rng)
    target = sample_target(rng, np.array([5, 0, 0, 0]))
    expected = iwml.diagnose(source, target)
    scales = np.float32([1e-3, 100, 1, 1e9])
    source *= scales
    target *= scales
    source[0, 0, 0] = target[0, 0] = -9999
    actual = iwml.diagnose(source, target)
    assert actual.shifted
    assert actual.distance == pytest.approx(float(expected.distance), rel=0.1)


def test_constant_features_show_no_shift(rng):
    diagnosis = iwml.diagnose(np.ones_like(sample_source(rng)), np.ones_like(sample_target(rng)))
    assert not diagnosis.shifted
    assert diagnosis.covered


@pytest.mark.parametrize("name", ["source", "target", "test"])
def test_nan_raises(rng, name):
    arguments = {
        "source": sample_source(rng),
        "target": sample_target(rng),
        "test": sample_target(rng),
    }
    arguments[name].flat[0] = np.nan
    with pytest.raises(ValueError, match=f"`{name}` contains NaN"):
        iwml.diagnose(**arguments)


@pytest.mark.slow
def test_nan_gives_nan_under_jit_and_vmap(rng):
    source = sample_source(rng)
    targets = np.stack([sample_target(rng)] * 2)
    targets[1, 0, 0] = np.nan
    diagnosis = jax.jit(jax.vmap(iwml.diagnose, (None, 0)))(source, targets)
    assert np.isnan(jax.tree.leaves(diagnosis)).tolist() == [[False, True]] * 4
    assert diagnosis.shifted.tolist() == [False, True]
    assert diagnosis.covered.tolist() == [True, False]
