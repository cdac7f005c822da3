"""Matrix products and pairwise distances in full precision."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from iwml_jax.ops.validation import is_traced

# Accelerators otherwise multiply float32 in bfloat16 or TF32.
exact_matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)

_MAX_CENTRE_ROWS = 9


def multiply_matrices(x: Any, y: Any) -> Any:
    """Computes `exact_matmul`, with NumPy unless an argument is traced, so nothing is compiled."""
    return exact_matmul(x, y) if is_traced(x, y) else np.matmul(x, y)


def compute_robust_centre(rows: jax.Array) -> jax.Array:
    """Returns the `[d]` column medians of a few evenly spaced `[n, d]` rows, without a gradient.

    Of two middle values, it takes the point between them that is nearest zero. Ranks are counted
    by comparison, which is faster than sorting so few rows.
    """
    stride = max(len(rows) // _MAX_CENTRE_ROWS, 1)
    sample = jax.lax.stop_gradient(rows[::stride][:_MAX_CENTRE_ROWS])
    ranks = (sample[:, None] >= sample).sum(1)
    lower_median = jnp.where(2 * ranks >= len(sample), sample, jnp.inf).min(0)
    upper_median = jnp.where(2 * ranks > len(sample), sample, jnp.inf).min(0)
    return jnp.clip(0, lower_median, upper_median)


def compute_squared_distances(x: jax.Array, y: jax.Array) -> jax.Array:
    """Computes ‖x − y‖² for all pairs of rows: `[n, d]` and `[m, d]` to `[n, m]`.

    ‖x‖² + ‖y‖² − 2x·y loses precision far from the origin, so both arguments are centred first.
    The centre is a median of `y`: an outlier affects only its own distances.
    """
    centre = compute_robust_centre(y)
    x = x - centre
    y = y - centre
    squared_norm_sums = (x * x).sum(1)[:, None] + (y * y).sum(1)
    return jnp.maximum(squared_norm_sums - 2 * exact_matmul(x, y.T), 0)
