"""Candidate forms of Conv4's first layer, whose three input channels underuse an accelerator."""

import functools
from collections.abc import Callable, Iterator
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike

from benchmarks.jax_step import JaxStep, StepShape, create_jax_step
from benchmarks.timing import Row, measure_medians
from iwml_jax.models import batch_norm
from iwml_jax.ops.convolution import convolve_and_pool

_IMAGE_CHANNELS = 3


def _apply_with_padded_channels(
    channels: int, x: jax.Array, kernel: jax.Array, precision: PrecisionLike
) -> tuple[jax.Array, jax.Array]:
    padding = (0, channels - x.shape[-1])
    x = jnp.pad(x, [(0, 0), (0, 0), (0, 0), padding])
    return convolve_and_pool(x, jnp.pad(kernel, [(0, 0), (0, 0), padding, (0, 0)]), precision)


def _apply_to_strided_patches(
    x: jax.Array, kernel: jax.Array, precision: PrecisionLike
) -> tuple[jax.Array, jax.Array]:
    """Multiplies 4×4 patches at stride 2 by four shifted kernels, and takes the maximum.

    The power sums follow from the patches' sum and Gram matrix. The image size must be even.
    """
    count, height, width, channels = x.shape
    padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    slices = [padded[:, i : i + height : 2, j : j + width : 2] for i, j in np.ndindex(4, 4)]
    patches = jnp.concatenate(slices, axis=-1).reshape(-1, 16 * channels)
    shifts = [[(i, 1 - i), (j, 1 - j), (0, 0), (0, 0)] for i, j in np.ndindex(2, 2)]
    matrices = jnp.stack([jnp.pad(kernel, shift).reshape(16 * channels, -1) for shift in shifts])
    outputs = [jnp.matmul(patches, m.astype(x.dtype), precision=precision) for m in matrices]
    pooled = functools.reduce(lambda a, b: jnp.where(a >= b, a, b), outputs)
    gram = jnp.matmul(patches.T, patches, precision=precision, preferred_element_type=jnp.float32)
    patch_sums = patches.sum(0, dtype=jnp.float32)
    sums = jnp.einsum("p,spf->f", patch_sums, matrices, precision="highest")
    square_sums = jnp.einsum("spf,pq,sqf->f", matrices, gram, matrices, precision="highest")
    return pooled.reshape(count, height // 2, width // 2, -1), jnp.stack([sums, square_sums])


_CANDIDATES: dict[str, Callable[..., tuple[jax.Array, jax.Array]]] = {
    "4 channels": functools.partial(_apply_with_padded_channels, 4),
    "8 channels": functools.partial(_apply_with_padded_channels, 8),
    "strided patches": _apply_to_strided_patches,
}


def _create_candidate_step(shape: StepShape, name: str) -> JaxStep:
    def apply_layer(
        x: jax.Array, kernel: jax.Array, precision: PrecisionLike = None
    ) -> tuple[jax.Array, jax.Array]:
        layer = _CANDIDATES[name] if x.shape[-1] == _IMAGE_CHANNELS else convolve_and_pool
        return layer(x, kernel, precision)

    with mock.patch.object(batch_norm, "convolve_and_pool", apply_layer):
        step = create_jax_step(shape)
        step.run()
    return step


def compare_first_layers(shape: StepShape) -> Iterator[Row]:
    """Times the step with each candidate. A ratio below one means that the candidate is faster."""
    current = create_jax_step(shape)
    for name in _CANDIDATES:
        candidate = _create_candidate_step(shape, name)
        np.testing.assert_allclose(
            candidate.loss, current.loss, 0.05 if shape.uses_bfloat16 else 1e-3
        )
        times = measure_medians({"current": current.run, name: candidate.run})
        yield Row(shape.workload, times["current"], times[name], f"first layer: {name}")
