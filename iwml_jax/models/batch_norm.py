"""Batch norm that uses the given statistics, or else computes those of the batch."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike

from iwml_jax.errors import UserError
from iwml_jax.ops.convolution import compute_power_sums, convolve_and_pool

STATISTICS_COLLECTION = "batch_stats"


def compute_moments(
    x: jax.Array, power_sums: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Computes each channel's mean and variance.

    Args:
      x: `[..., channels]`.
      power_sums: if given, the moments are those of an array with these `compute_power_sums` and
        the leading shape of `x`.
    """
    if power_sums is None:
        power_sums = compute_power_sums(x)
    mean, mean_square = power_sums / (x.size // x.shape[-1])
    return mean, jnp.maximum(mean_square - mean**2, 0)


def normalize_channels(
    x: jax.Array, moments: Sequence[jax.Array], scale: Any, bias: Any, epsilon: float = 1e-5
) -> jax.Array:
    """Standardises the last axis with `moments`, `(mean, variance)`, then scales and shifts it."""
    mean, variance = moments
    return ((x - mean) * (scale * jax.lax.rsqrt(variance + epsilon)) + bias).astype(x.dtype)


def get_or_compute_moments(
    layer: nn.Module, names: Sequence[str], x: jax.Array, power_sums: jax.Array | None = None
) -> list[jax.Array]:
    """Returns the layer's variables `names`, and first sets them to `compute_moments` if absent."""
    if not layer.has_variable(STATISTICS_COLLECTION, names[0]):
        for name, value in zip(names, compute_moments(x, power_sums), strict=True):
            layer.put_variable(STATISTICS_COLLECTION, name, value)
    return [layer.get_variable(STATISTICS_COLLECTION, name) for name in names]


def validate_batch_norm_call(axis: int, x: jax.Array, mask: jax.Array | None) -> None:
    """Raises `UserError` if a Flax batch norm is called in a way that has no equivalent here."""
    if axis not in (-1, x.ndim - 1) or mask is not None:
        raise UserError("`module` may apply BatchNorm only to the last axis, and with no mask.")


class BatchNorm(nn.Module):
    """Normalises the last axis.

    Given a kernel, it fuses convolution, batch norm and max pooling. Pooling then precedes the
    normalisation, which gives the same result from a quarter of the values.

    Attributes:
      precision: of the fused convolution.
    """

    precision: PrecisionLike = None

    @nn.compact
    def __call__(self, x: jax.Array, kernel: jax.Array | None = None) -> jax.Array:
        names = ("mean", "variance")  # keys of stored models
        channel_shape = (x if kernel is None else kernel).shape[-1:]
        scale = self.param("scale", nn.initializers.ones, channel_shape)
        bias = self.param("bias", nn.initializers.zeros, channel_shape)
        if kernel is None:
            return normalize_channels(x, get_or_compute_moments(self, names, x), scale, bias)
        sign = jnp.where(scale < 0, -1, 1).astype(x.dtype)  # a negative scale turns max into min
        pooled, power_sums = convolve_and_pool(x, kernel * sign, self.precision)
        power_sums = jnp.stack([power_sums[0] * sign, power_sums[1]])
        moments = get_or_compute_moments(self, names, x, power_sums)
        return normalize_channels(pooled * sign, moments, scale, bias)
