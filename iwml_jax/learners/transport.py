"""The earth mover's distance between two image sets of equal size."""

import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp

from iwml_jax.ops.distances import compute_squared_distances


def compute_earth_movers_distance(
    x: jax.Array, y: jax.Array, epsilon: float = 0.01, iterations: int = 50
) -> jax.Array:
    """Computes the mean squared distance between `x` and `y` under Sinkhorn's transport plan.

    The plan is a constant in the gradient, which the envelope theorem permits at its optimum.

    Args:
      x: `[n, ...]` images.
      y: `[n, ...]` images.
      epsilon: the entropic regularisation, in units of squared distance summed over pixels.
      iterations: the number of Sinkhorn iterations.

    >>> images = jnp.eye(3)
    >>> round(float(compute_earth_movers_distance(images, images[::-1])), 6)
    0.0
    """
    cost = compute_squared_distances(x.reshape(len(x), -1), y.reshape(len(y), -1))

    def normalize_plan(_: int, log_plan: jax.Array) -> jax.Array:
        log_plan -= logsumexp(log_plan, axis=0, keepdims=True)
        return log_plan - logsumexp(log_plan, axis=1, keepdims=True)

    log_kernel = jax.lax.stop_gradient(cost) / -epsilon
    log_plan = jax.lax.fori_loop(0, iterations, normalize_plan, log_kernel)
    return (jnp.exp(log_plan) * cost).sum() / len(x)
