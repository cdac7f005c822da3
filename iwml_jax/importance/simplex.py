"""Weighted meta-learning's weights (Cai et al., 2020): the nearest mixture of source tasks."""

import jax
import jax.numpy as jnp
import optax

from iwml_jax.importance.mmd import compute_cross_table
from iwml_jax.importance.tasks import TaskSet, create_task_set
from iwml_jax.ops.distances import exact_matmul

_ITERATION_COUNT = 2000


def _minimize_quadratic(gram: jax.Array, linear: jax.Array, step_size: jax.Array) -> jax.Array:
    """Minimises aᵀ·gram·a − 2·linearᵀa on the simplex, by accelerated projected gradients."""

    def run_step(index: int, iterates: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        previous, current = iterates
        extrapolated = current + index / (index + 3) * (current - previous)
        gradient = exact_matmul(gram, extrapolated) - linear
        return current, optax.projections.projection_simplex(extrapolated - step_size * gradient)

    uniform = jnp.full(len(gram), 1 / len(gram))
    _, solution = jax.lax.fori_loop(0, _ITERATION_COUNT, run_step, (uniform, uniform))
    return solution


@jax.jit
def solve_simplex_weights(
    items: jax.Array, rows: jax.Array, target: TaskSet, sigma: jax.Array
) -> jax.Array:
    """Finds, for each target task, the a on the simplex that minimises MMD²(Σ a_j P_j, target).

    Args:
      items: `[items, d]` features.
      rows: `[J, n]`, each source task's row indices in `items`.
      target: the `U` target tasks.
      sigma: the kernel's bandwidth.

    Returns:
      `[U, J]` mixture weights.
    """
    items, target_features = optax.tree.cast((items, target.features), jnp.float32)
    target = target._replace(features=target_features)

    def compute_kernel_means(others: TaskSet) -> jax.Array:
        table = compute_cross_table(items, others, sigma)
        return jax.lax.map(lambda task_rows: table[task_rows].mean(0), rows)

    gram = compute_kernel_means(create_task_set("items", items[rows], None, 3))
    linear = compute_kernel_means(target).T
    # Centring changes nothing on the simplex, and removes the eigenvalue that would limit the step.
    row_means = gram.mean(1)
    gram = gram - row_means - row_means[:, None] + row_means.mean()
    linear = linear - row_means
    linear = linear - linear.mean(1, keepdims=True)
    step_size = 1 / jnp.maximum(jnp.linalg.norm(gram), 1e-12)
    return jax.vmap(_minimize_quadratic, (None, 0, None))(gram, linear, step_size)
