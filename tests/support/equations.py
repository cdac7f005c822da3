"""The paper's equations in float64 NumPy, independent of the library, and random test inputs."""

import numpy as np


def compute_squared_distances(x, y):
    return ((np.float64(x)[:, None] - np.float64(y)[None]) ** 2).sum(-1)


def get_off_diagonal(matrix):
    return matrix[~np.eye(len(matrix), dtype=bool)]


def compute_median_sigma(x):
    return np.sqrt(np.median(get_off_diagonal(compute_squared_distances(x, x))))


def compute_kernel(x, y, sigma):
    return np.exp(-compute_squared_distances(x, y) / (2 * sigma**2))


def compute_mmd2(x, y, sigma):
    x_mean = get_off_diagonal(compute_kernel(x, x, sigma)).mean()
    y_mean = get_off_diagonal(compute_kernel(y, y, sigma)).mean()
    return x_mean + y_mean - 2 * compute_kernel(x, y, sigma).mean()


def compute_mmd2_matrix(tasks, others, sigma):
    return np.array([[compute_mmd2(task, other, sigma) for other in others] for task in tasks])


def compute_density(distances, squared_bandwidth):
    return np.exp(-np.array(distances) / (2 * squared_bandwidth)).mean()


def compute_weights(source, target, sigma=None, squared_bandwidth=None):
    """Runs Algorithm 1 and scales to mean one. An omitted bandwidth is the task's own median."""
    ratios = []
    for index, task in enumerate(source):
        task_sigma = sigma or compute_median_sigma(task)
        source_distances = np.delete(compute_mmd2_matrix([task], source, task_sigma), index)
        target_distances = compute_mmd2_matrix([task], target, task_sigma)
        task_bandwidth = squared_bandwidth or np.median(np.abs(source_distances))
        target_density = compute_density(target_distances, task_bandwidth)
        ratios.append(target_density / compute_density(source_distances, task_bandwidth))
    return np.array(ratios) / np.mean(ratios)


def sample_clusters(rng, task_count, item_count, shift=0.0, feature_count=4):
    """Samples tasks of items from N(centre, I), with centres from N(shift, I)."""
    centres = rng.normal(size=(task_count, 1, feature_count)) + shift
    return np.float32(centres + rng.normal(size=(task_count, item_count, feature_count)))


def mask_random_items(rng, tasks):
    """Returns the tasks with random items replaced by NaN, their mask, and the ragged tasks."""
    mask = rng.random(tasks.shape[:2]) < 0.6
    mask[:, -3:] = True
    ragged_tasks = [task[task_mask] for task, task_mask in zip(tasks, mask, strict=True)]
    return np.where(mask[..., None], tasks, np.nan), mask, ragged_tasks
