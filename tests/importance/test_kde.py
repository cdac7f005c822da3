import numpy as np
import pytest

import iwml_jax as iwml
from iwml_jax.importance import kde
from iwml_jax.importance.tasks import TaskSet
from tests.support import equations
from tests.support.equations import mask_random_items, sample_clusters


def test_density_matches_equation_8(rng):
    distances = rng.uniform(-0.1, 1, (3, 7))
    expected = [equations.compute_density(row, 0.3**2) for row in distances]
    np.testing.assert_allclose(np.exp(iwml.log_density(distances, 0.3)), expected, rtol=1e-5)


def test_log_density_is_finite_where_the_density_underflows():
    np.testing.assert_allclose(iwml.log_density(np.full((3, 7), 2.0), 0.01), -1e4, rtol=1e-6)


def test_log_density_rejects_invalid_values():
    with pytest.raises(ValueError, match="`bandwidth` must be positive"):
        iwml.log_density(np.ones((3, 7)), 0.0)
    with pytest.raises(ValueError, match="`distances` contains NaN"):
        iwml.log_density(np.full((3, 7), np.nan), 1.0)


def sample_masked_tasks(rng):
    """Returns padded arguments, whose last target task is all padding, and the ragged tasks."""
    source, source_mask, source_tasks = mask_random_items(rng, sample_clusters(rng, 12, 15))
    target, target_mask, target_tasks = mask_random_items(rng, sample_clusters(rng, 6, 11, 1))
    target_mask[-1] = False
    masks = {"source_mask": source_mask, "target_mask": target_mask}
    return {"source": source, "target": target, **masks}, source_tasks, target_tasks[:-1]


@pytest.mark.parametrize("seed", range(5))
def test_paper_weights_match_algorithm_1_at_any_scale_and_offset(seed):
    rng = np.random.default_rng(seed)
    arguments, source_tasks, target_tasks = sample_masked_tasks(rng)
    scale = np.float32(10 ** rng.uniform(-20, 20))
    for name in ("source", "target"):
        arguments[name] = scale * (arguments[name] + 100)
    actual = iwml.importance_weights(**arguments, estimator="paper")
    expected = equations.compute_weights(source_tasks, target_tasks)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_paper_weights_do_not_collapse_where_distances_are_sampling_noise(seed):
    source, target = np.split(np.random.default_rng(seed).normal(size=(430, 10, 8)), [400])
    weights = iwml.importance_weights(source, target, estimator="paper")
    assert iwml.effective_sample_size(np.log(weights)) / len(weights) > 0.8


def test_shared_bandwidth_weights_match_the_equations(rng):
    arguments, source_tasks, target_tasks = sample_masked_tasks(rng)
    target_distances = equations.compute_mmd2_matrix(target_tasks, target_tasks, 2.5)
    squared_bandwidth = np.median(equations.get_off_diagonal(target_distances))
    expected = equations.compute_weights(source_tasks, target_tasks, 2.5, squared_bandwidth)
    actual = iwml.importance_weights(**arguments, estimator="kde", temper=False, sigma=2.5)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_table_matches_the_direct_computation(rng):
    items = np.float32(rng.normal(size=(60, 4)))
    rows = np.array([rng.choice(60, 8, replace=False) for _ in range(20)])
    references = sample_clusters(rng, 6, 9)
    target = sample_clusters(rng, 6, 9, shift=0.5)
    mask = np.ones((6, 9), bool)
    table = kde.create_kde_table(items, TaskSet(references, mask), TaskSet(target, mask), 2.0, 0.2)

    def compute_densities(others):
        distances = equations.compute_mmd2_matrix(items[rows], others, 2.0)
        return np.array([equations.compute_density(row, 0.2**2) for row in distances])

    expected = compute_densities(target) / compute_densities(references)
    actual = np.exp(kde.compute_table_log_ratio(table, rows))
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
