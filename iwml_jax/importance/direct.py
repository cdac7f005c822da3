"""Density ratios of items, fitted without estimating either density, and averaged over tasks.

Each estimator takes the `T` tasks to score, samples `[n, d]` of source and target items in random
order, and the kernel's σ. It returns `[T]` log ratios, up to a constant.
"""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular

from iwml_jax.importance.blocks import map_in_blocks
from iwml_jax.importance.embedding import compute_task_means
from iwml_jax.importance.kernel import apply_gaussian, compute_kernel_matrix
from iwml_jax.importance.tasks import TaskSet
from iwml_jax.ops.distances import exact_matmul

_CENTRE_COUNT = 128
_GRAM_JITTER = 1e-2
_RIDGE = 1e-3
_NEWTON_STEP_COUNT = 8
_EM_STEP_COUNT = 100
_KERNEL_FLOOR = 1e-12


def _compute_whitening_matrix(centres: jax.Array, sigma: jax.Array) -> jax.Array:
    """Computes the inverse transposed Cholesky factor of the centres' Gram matrix."""
    # Explicit differences keep the matrix positive definite when some centres are outliers.
    distances = map_in_blocks(
        lambda centre: jnp.square(centres - centre).sum(1), centres, centres.size
    )
    identity = jnp.eye(len(centres))
    factor = jnp.linalg.cholesky(apply_gaussian(distances, sigma) + _GRAM_JITTER * identity)
    return solve_triangular(factor, identity, lower=True).T


def compute_logistic_log_ratio(
    tasks: TaskSet, source: jax.Array, target: jax.Array, sigma: jax.Array
) -> jax.Array:
    """Computes each task's mean logit under a kernel logistic regression of target on source."""
    centres = jnp.concatenate([source[: _CENTRE_COUNT // 2], target[: _CENTRE_COUNT // 2]])
    # Whitening makes the ridge a penalty on the function's norm in the kernel's Hilbert space.
    whitening = _compute_whitening_matrix(centres, sigma)
    kernel = compute_kernel_matrix(jnp.concatenate([source, target]), centres, sigma)
    design = jnp.pad(exact_matmul(kernel, whitening), ((0, 0), (0, 1)), constant_values=1)
    is_target = jnp.arange(len(design)) >= len(source)
    item_weights = jnp.where(is_target, 0.5 / len(target), 0.5 / len(source))

    def run_newton_step(_: int, coefficients: jax.Array) -> jax.Array:
        probabilities = jax.nn.sigmoid(exact_matmul(design, coefficients))
        residuals = item_weights * (probabilities - is_target)
        curvatures = item_weights * probabilities * (1 - probabilities)
        gradient = exact_matmul(residuals, design) + _RIDGE * coefficients
        hessian = exact_matmul(design.T * curvatures, design) + _RIDGE * jnp.eye(len(coefficients))
        return coefficients - cho_solve(cho_factor(hessian), gradient)

    initial = jnp.zeros(design.shape[1], design.dtype)
    coefficients = jax.lax.fori_loop(0, _NEWTON_STEP_COUNT, run_newton_step, initial)
    means = compute_task_means(lambda items: compute_kernel_matrix(items, centres, sigma), tasks)
    return exact_matmul(means, exact_matmul(whitening, coefficients[:-1]))


def compute_kliep_log_ratio(
    tasks: TaskSet, source: jax.Array, target: jax.Array, sigma: jax.Array
) -> jax.Array:
    """Computes each task's log mean of w = Σ β k(·, centre), fitted by KLIEP.

    β >= 0 maximises the target's mean log w. Dividing each kernel by its source mean turns the
    constraint that w has source mean one into β on the simplex. The objective is then a mixture's
    likelihood, which EM maximises.
    """
    centres, held_out = jnp.split(target, [_CENTRE_COUNT])
    source_means = compute_kernel_matrix(source, centres, sigma).mean(0) + _KERNEL_FLOOR
    basis = (compute_kernel_matrix(held_out, centres, sigma) + _KERNEL_FLOOR) / source_means

    def run_em_step(_: int, beta: jax.Array) -> jax.Array:
        return beta * (basis / exact_matmul(basis, beta)[:, None]).mean(0)

    uniform = jnp.full(len(centres), 1 / len(centres), basis.dtype)
    beta = jax.lax.fori_loop(0, _EM_STEP_COUNT, run_em_step, uniform)
    means = compute_task_means(lambda items: compute_kernel_matrix(items, centres, sigma), tasks)
    return jnp.log(exact_matmul(means + _KERNEL_FLOOR, beta / source_means))
