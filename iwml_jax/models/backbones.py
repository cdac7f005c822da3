"""Linen backbones, which map inputs `[n, ...]` to features `[n, d]`.

Parameter and submodule names are keys of stored models.
"""

from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.lax import Precision

from iwml_jax.errors import UserError
from iwml_jax.models.batch_norm import BatchNorm
from iwml_jax.ops.convolution import KERNEL_INIT, Convolution, max_pool
from iwml_jax.ops.inputs import Inputs, flatten_inputs, get_shapes

type Tap = Callable[[int, jax.Array], jax.Array]  # see `Network.blocks`

_MIN_IMAGE_SIZE = 16  # four 2×2 poolings
_LEAKY_RELU_SLOPE = 0.1


def _apply_identity(_: int, x: jax.Array) -> jax.Array:
    return x


def _validate_images(backbone_name: str, x: Inputs) -> None:
    if getattr(x, "ndim", None) != 4 or min(x.shape[1:3]) < _MIN_IMAGE_SIZE:
        raise UserError(
            f"{backbone_name} requires `inputs` of shape [n, height, width, channels] with height "
            f"and width at least {_MIN_IMAGE_SIZE}, not {get_shapes(x)}."
        )


def _promote_to_float32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _select_precision(dtype: Any) -> Precision | None:
    """Requests full precision for float32, which accelerators multiply in bfloat16 or TF32."""
    return Precision.HIGHEST if dtype is not None and jnp.dtype(dtype) == jnp.float32 else None


class Conv4(nn.Module):
    """Four blocks of 3×3 convolution, batch norm, ReLU and 2×2 max pooling (Vinyals et al.).

    Attributes:
      filters: the number of filters in each block.
      dtype: of the activations. "float32" requests full precision on accelerators, and None uses
        the inputs' dtype at JAX's default precision. Parameters, statistics and features are at
        least float32.
      global_pooling: "average" averages the last block's output over its positions, so that the
        features do not depend on where an object is. "none" flattens it.

    >>> features, _ = Conv4().init_with_output(jax.random.key(0), jnp.zeros((2, 28, 28, 1)))
    >>> features.shape
    (2, 64)
    """

    filters: int = 64
    dtype: Any = None
    global_pooling: Literal["none", "average"] = "none"
    tapped_blocks = 4

    @nn.compact
    def __call__(self, x: jax.Array, tap: Tap = _apply_identity) -> jax.Array:
        _validate_images("Conv4", x)
        precision = _select_precision(self.dtype)
        for block in range(4):
            kernel = self.param(f"kernel{block}", KERNEL_INIT, (3, 3, x.shape[-1], self.filters))
            x = tap(block, x).astype(self.dtype or x.dtype)
            x = nn.relu(BatchNorm(precision, name=f"norm{block}")(x, kernel))
        x = _promote_to_float32(x)
        return x.mean((1, 2)) if self.global_pooling == "average" else x.reshape(len(x), -1)


class ResNet12(nn.Module):
    """Four residual blocks of three convolutions and a max pooling, then global average pooling.

    Attributes:
      filters: the number of filters in the first block. The others have 2.5, 5 and 10 times that.
      dtype: as for `Conv4`.
    """

    filters: int = 64
    dtype: Any = None
    tapped_blocks = 4

    @nn.compact
    def __call__(self, x: jax.Array, tap: Tap = _apply_identity) -> jax.Array:
        _validate_images("ResNet12", x)
        precision = _select_precision(self.dtype)
        for block, factor in enumerate((1, 2.5, 5, 10)):
            width = round(factor * self.filters)
            x = tap(block, x).astype(self.dtype or x.dtype)
            residual = x
            for layer in range(3):
                if layer > 0:
                    residual = nn.leaky_relu(residual, _LEAKY_RELU_SLOPE)
                convolution = Convolution(width, precision, name=f"Convolution_{3 * block + layer}")
                residual = BatchNorm(name=f"BatchNorm_{4 * block + layer}")(convolution(residual))
            projection = nn.Dense(
                width,
                use_bias=False,
                dtype=x.dtype,
                precision=precision,
                kernel_init=KERNEL_INIT,
                name=f"Dense_{block}",
            )
            shortcut = BatchNorm(name=f"BatchNorm_{4 * block + 3}")(projection(x))
            x = nn.leaky_relu(max_pool(residual + shortcut), _LEAKY_RELU_SLOPE)
        return _promote_to_float32(x).mean((1, 2))


class MLP(nn.Module):
    """Dense layers with ReLU, applied to the flattened and concatenated leaves of the inputs.

    Attributes:
      widths: the number of units in each layer.
      dtype: as for `Conv4`.
    """

    widths: tuple[int, ...] = (256, 128, 64)
    dtype: Any = None

    @property
    def tapped_blocks(self) -> int:
        """The number of layers, each of which is a block."""
        return len(self.widths)

    @nn.compact
    def __call__(self, x: Inputs, tap: Tap = _apply_identity) -> jax.Array:
        x = flatten_inputs(x)
        precision = _select_precision(self.dtype)
        for block, width in enumerate(self.widths):
            dense = nn.Dense(width, dtype=self.dtype, precision=precision, name=f"Dense_{block}")
            x = nn.relu(dense(tap(block, x)))
        return _promote_to_float32(x)
