"""The WML weights and the mean-distance ablation, against SciPy."""

import jax
import numpy as np
import pytest
from scipy import optimize
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from iwml_jax.importance.kde import compute_mean_distance_log_ratio
from iwml_jax.importance.simplex import solve_simplex_weights
from iwml_jax.importance.tasks import create_task_set


def test_simplex_weights_match_scipy(rng):
    source = rng.normal(size=(12, 1, 3)) + 0.5 * rng.normal(size=(12, 6, 3))
    target = rng.normal(size=(2, 1, 3)) + rng.normal(size=(2, 8, 3))

    def compute_mean_kernel(x, y):
        return np.exp(-cdist(x, y, "sqeuclidean") / (2 * 1.5**2)).mean()

    rows = np.arange(72).reshape(12, 6)
    target_tasks = create_task_set("target", target, None, 3)
    actual = solve_simplex_weights(source.reshape(72, 3), rows, target_tasks, 1.5)
    gram = np.array([[compute_mean_kernel(x, y) for x in source] for y in source])
    for weights, task in zip(actual, target, strict=True):
        cross = np.array([compute_mean_kernel(x, task) for x in source])
        expected = optimize.minimize(
            lambda a, cross=cross: a @ gram @ a - 2 * cross @ a,
            np.full(12, 1 / 12),
            bounds=[(0, 1)] * 12,
            constraints=optimize.LinearConstraint(np.ones(12), 1, 1),
            tol=1e-14,
        )
        np.testing.assert_allclose(weights, expected.x, atol=2e-3)


def test_mean_distance_log_ratio_uses_mean_squared_distances(rng):
    tasks, references, target = rng.normal(size=(3, 5, 4, 3)) + rng.normal(size=(3, 5, 1, 3))
    task_sets = [create_task_set("tasks", x, None, 3) for x in (tasks, references, target)]
    log_ratios = jax.jit(compute_mean_distance_log_ratio)(*task_sets)
    for actual, task in zip(log_ratios, tasks, strict=True):
        source_distances = np.array([cdist(task, x, "sqeuclidean").mean() for x in references])
        target_distances = np.array([cdist(task, x, "sqeuclidean").mean() for x in target])
        scale = -2 * np.median(source_distances)
        expected = logsumexp(target_distances / scale) - logsumexp(source_distances / scale)
        assert actual == pytest.approx(expected, abs=1e-5)
