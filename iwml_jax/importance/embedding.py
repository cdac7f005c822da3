"""Kernel mean embeddings: one vector per task, with MMD as the distance between vectors."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from iwml_jax.importance.blocks import map_in_blocks
from iwml_jax.importance.tasks import TaskSet, normalize_mask
from iwml_jax.ops.distances import exact_matmul

FREQUENCY_COUNT = 256


def compute_task_means(function: Callable[[jax.Array], jax.Array], tasks: TaskSet) -> jax.Array:
    """Computes each task's mean of a function from items `[n, d]` to `[n, k]`, with k <= 512."""

    def compute_mean(task: TaskSet) -> jax.Array:
        return exact_matmul(normalize_mask(task.mask), function(task.features))

    return map_in_blocks(compute_mean, tasks, tasks.mask.shape[1] * 2 * FREQUENCY_COUNT)


def compute_fourier_features(frequencies: jax.Array, items: jax.Array) -> jax.Array:
    """Maps `[n, d]` items to random Fourier features `[n, 2 * FREQUENCY_COUNT]`.

    With `[d, FREQUENCY_COUNT]` frequencies from N(0, 1 / σ²), inner products approximate the
    Gaussian kernel. The map depends on the data only through σ, so it does not bias a test.
    """
    phases = exact_matmul(items, frequencies)
    return jnp.concatenate([jnp.cos(phases), jnp.sin(phases)], axis=1) / FREQUENCY_COUNT**0.5


def compute_mean_embeddings(frequencies: jax.Array, tasks: TaskSet) -> jax.Array:
    """Computes each task's mean of `compute_fourier_features`."""
    return compute_task_means(partial(compute_fourier_features, frequencies), tasks)
