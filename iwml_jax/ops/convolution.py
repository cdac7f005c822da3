"""3×3 convolution and 2×2 max pooling, with a separate implementation for CPUs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.lax import PrecisionLike

type _Layer = Callable[[jax.Array, jax.Array], tuple[jax.Array, Any]]  # (images, kernel)

# PyTorch's default scale, which the published ProtoNet results use. Under batch norm, the scale
# affects only the effective learning rate of the filters.
KERNEL_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
_CHUNK_PIXEL_COUNT = 6144  # the patches of this many pixels fit a CPU's cache
_MAX_REMATERIALIZED_CHANNELS = 4  # up to this, recomputing a convolution is faster than storing it
_MAX_CHUNKED_FILTERS = 16  # above this, `Convolution` is compute-bound and chunks do not help


def _extract_shifts(x: jax.Array, axis: int) -> list[jax.Array]:
    """Returns `x` at the offsets −1, 0 and 1 along `axis`, padded with zeros."""
    padded = jnp.pad(x, [(1, 1) if i == axis else (0, 0) for i in range(4)])
    return [jax.lax.slice_in_dim(padded, i, i + x.shape[axis], axis=axis) for i in range(3)]


def _convolve_with_matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    count, height, width, channels = x.shape
    filters = kernel.shape[-1]

    def multiply_patches(patches: list[jax.Array], matrix: jax.Array) -> jax.Array:
        product = jnp.concatenate(patches, axis=-1).reshape(-1, len(matrix)) @ matrix
        return product.reshape(count, height, width, -1)

    if 3 * channels < filters:
        patches = [patch for row in _extract_shifts(x, 1) for patch in _extract_shifts(row, 2)]
        return multiply_patches(patches, kernel.reshape(-1, filters))
    # With many channels, 3×3 patches are slow to copy. Apply the kernel's three rows to 1×3
    # patches, and add each row's output at its offset.
    patches = _extract_shifts(x, 2)
    row_matrix = kernel.transpose(1, 2, 0, 3).reshape(3 * channels, -1)
    rows = jnp.split(multiply_patches(patches, row_matrix), 3, axis=-1)
    top, middle, bottom = (_extract_shifts(row, 1)[i] for i, row in enumerate(rows))
    return top + middle + bottom


def _convolve_with_xla(
    x: jax.Array, kernel: jax.Array, precision: PrecisionLike = None
) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=layout, precision=precision
    )


def convolve(x: jax.Array, kernel: jax.Array, precision: PrecisionLike = None) -> jax.Array:
    """Convolves `[n, h, w, c]` with a `[3, 3, c, filters]` kernel and "SAME" padding.

    A CPU multiplies patches by a matrix, because XLA's convolution is over ten times slower there
    inside a loop. `precision` applies to accelerators.
    """
    return jax.lax.platform_dependent(
        x,
        kernel.astype(x.dtype),
        cpu=_convolve_with_matmul,
        default=partial(_convolve_with_xla, precision=precision),
    )


def max_pool(x: jax.Array) -> jax.Array:
    """Applies 2×2 max pooling with `where`, whose derivatives of every order are also `where`."""
    count, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    x = x.reshape(count, height // 2, 2, width // 2, 2, channels)
    for axis in (2, 3):
        first, second = jnp.unstack(x, axis=axis)  # its gradient is cheaper than two slices'
        x = jnp.where(first >= second, first, second)
    return x


def compute_power_sums(x: jax.Array) -> jax.Array:
    """Returns `[2, channels]`: Σx and Σx² over all axes but the last, in at least float32."""
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.promote_types(x.dtype, jnp.float32))
    return jnp.stack([rows.sum(0), (rows * rows).sum(0)])


def _apply_in_chunks(layer: _Layer, x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, Any]:
    """Computes `layer(x, kernel)`, on a CPU in chunks of images whose patches fit the cache.

    The backward pass rematerialises the patches.

    Args:
      layer: returns `(outputs, sums over the images)`. An all-zero image must add 0 to the sums.
      x: `[n, h, w, c]`.
      kernel: `[3, 3, c, filters]`.
    """
    max_chunk_size = max(1, _CHUNK_PIXEL_COUNT // (x.shape[1] * x.shape[2]))
    if len(x) <= 2 * max_chunk_size:
        return layer(x, kernel)
    chunk_count = math.ceil(len(x) / max_chunk_size)
    chunk_size = math.ceil(len(x) / chunk_count)

    def apply_on_cpu(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, Any]:
        padded = jnp.pad(x, [(0, chunk_count * chunk_size - len(x))] + [(0, 0)] * 3)
        saved_names = ["convolved"] if x.shape[-1] > _MAX_REMATERIALIZED_CHANNELS else []
        policy = jax.checkpoint_policies.save_only_these_names(*saved_names)
        apply_chunk = jax.checkpoint(lambda x: layer(x, kernel), prevent_cse=False, policy=policy)
        chunks = padded.reshape(chunk_count, chunk_size, *x.shape[1:])
        outputs, sums = jax.lax.map(apply_chunk, chunks)
        outputs = outputs.reshape(-1, *outputs.shape[2:])[: len(x)]
        return outputs, jax.tree.map(lambda leaf: leaf.sum(0), sums)

    return jax.lax.platform_dependent(x, kernel, cpu=apply_on_cpu, default=layer)


def convolve_and_pool(
    x: jax.Array, kernel: jax.Array, precision: PrecisionLike = None
) -> tuple[jax.Array, jax.Array]:
    """Returns `max_pool` and `compute_power_sums` of the convolution of `x` with `kernel`."""

    def apply_layer(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
        convolved = checkpoint_name(convolve(x, kernel, precision), "convolved")
        return max_pool(convolved), compute_power_sums(convolved)

    return _apply_in_chunks(apply_layer, x, kernel)


class Convolution(nn.Module):
    """Applies `convolve` to `[..., h, w, c]`, with a learned kernel and no bias."""

    filters: int
    precision: PrecisionLike = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def apply_layer(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple[()]]:
            return convolve(x, kernel, self.precision), ()

        kernel = self.param("kernel", KERNEL_INIT, (3, 3, x.shape[-1], self.filters))
        images = x.reshape(-1, *x.shape[-3:])
        if self.filters > _MAX_CHUNKED_FILTERS:
            outputs, _ = apply_layer(images, kernel)
        else:
            outputs, _ = _apply_in_chunks(apply_layer, images, kernel)
        return outputs.reshape(*x.shape[:-1], -1)
