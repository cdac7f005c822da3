import numpy as np
import pytest
from scipy import stats

from iwml_jax.report.paired import compute_paired_difference


def test_pairs_are_matched_seeds_on_their_common_tasks(rng):
    scores = {seed: rng.random(50) for seed in (0, 1, 2, 3)}
    baseline = {seed: rng.random(4) for seed in (4, 2, 1, 0)}
    differences = np.array([scores[seed][:4].mean() - baseline[seed].mean() for seed in range(3)])
    actual = compute_paired_difference(scores, baseline)
    assert (actual.seed_count, actual.pair_count) == (3, 3)
    assert actual.mean == pytest.approx(differences.mean())
    assert actual.half_width == pytest.approx(4.30265 * differences.std(ddof=1) / np.sqrt(3))
    assert actual.p_value == pytest.approx(stats.ttest_1samp(differences, 0).pvalue)


def test_pairs_are_tasks_with_one_matched_seed(rng):
    scores = {seed: rng.random(50) for seed in range(3)}
    baseline = {1: rng.random(4)}
    actual = compute_paired_difference(scores, baseline)
    assert (actual.seed_count, actual.pair_count) == (1, 4)
    assert actual.p_value == pytest.approx(stats.ttest_1samp(scores[1][:4] - baseline[1], 0).pvalue)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("offset", "expected"), [(0, False), (0.1, True), (np.inf, False)])
def test_significance_of_constant_difference(rng, offset, expected):
    baseline = rng.random(10)
    difference = compute_paired_difference({0: baseline + offset}, {0: baseline})
    assert difference.is_significant == expected
