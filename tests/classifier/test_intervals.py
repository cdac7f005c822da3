import numpy as np
import pytest
from scipy import stats

from iwml_jax.evaluation.cross_validation import create_folds
from iwml_jax.evaluation.intervals import TaskOutcomes, estimate_accuracy, estimate_difference

CLASS_MEANS = np.random.default_rng(0).normal(size=(10, 1, 8))


def simulate_outcomes(rng, class_size, shots, task_count=500):
    """Returns a nearest-centroid classifier's outcomes, with all features and without the last."""
    features = (CLASS_MEANS + rng.normal(size=(10, class_size, 8))).reshape(-1, 8)
    classes = rng.random((task_count, 10)).argsort(1)[:, :5]
    offsets = rng.random((task_count, 5, class_size)).argsort(2)[..., : shots + 3]
    rows = class_size * classes[..., None] + offsets
    items = features[rows]
    errors = np.square(items[:, :, shots:, None] - items[:, :, :shots].mean(2)[:, None, None])
    return [
        TaskOutcomes(
            rows=rows,
            classes=classes,
            values=errors[..., :width].sum(4).argmin(3) == np.arange(5)[:, None],
        )
        for width in (8, 7)
    ]


@pytest.mark.parametrize(("class_size", "shots"), [(5, 1), (8, 5), (40, 1)])
def test_task_interval_covers_the_mean_over_test_sets(rng, class_size, shots):
    pairs = [simulate_outcomes(rng, class_size, shots) for _ in range(80)]
    for draws in ([full for full, _ in pairs], [full.subtract(other) for full, other in pairs]):
        means = np.array([outcomes.values.mean() for outcomes in draws])
        half_widths = np.array([outcomes.compute_half_width() for outcomes in draws])
        assert np.mean(np.abs(means - means.mean()) < half_widths) >= 0.9
        variances = [o.compute_item_variance() + o.scores.var() / len(o.rows) for o in draws]
        assert 0.8 < np.sqrt(np.mean(variances)) / means.std() < 1.8


@pytest.mark.parametrize("correct_count", [0, 31, 50])
def test_accuracy_interval_is_the_exact_binomial_one(correct_count):
    _, *actual = estimate_accuracy(np.arange(50) < correct_count)
    assert actual == pytest.approx(tuple(stats.binomtest(correct_count, 50).proportion_ci()))


@pytest.mark.parametrize(("gain_count", "is_significant"), [(0, False), (4, False), (8, True)])
def test_significance_requires_enough_disagreements(gain_count, is_significant):
    difference = estimate_difference(np.ones(50, bool), np.arange(50) >= gain_count)
    assert difference.value == gain_count / 50
    assert (difference.low > 0) == is_significant


def test_folds_hold_out_copies_together_and_keep_every_class():
    items = np.array([[0.0], [0], [1], [2], [3], [3], [4], [5], [6]])
    labels = np.array([0, 0, 0, 0, 1, 1, 2, 2, 3])
    folds = create_folds(items, labels)

    def predict(training_rows, held_out_rows):
        assert set(labels[training_rows]) == {0, 1, 2, 3}
        assert not np.isin(items[held_out_rows], items[training_rows]).any()
        return held_out_rows

    assert folds.predict_held_out(predict).tolist() == [0, 2, 3, 6, 7]
