"""A pretrained backbone as a frozen feature extractor, or as a network to fine-tune."""

import dataclasses
import functools
from pathlib import Path
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.errors import UserError
from iwml_jax.models.network import Network, Params, Statistics
from iwml_jax.models.pretrained.checkpoint import Tensors, read_tensors

# Increment when the features of unchanged weights and pixels change. It invalidates cached ones.
_FEATURE_VERSION = 1


class Architecture(Protocol):
    """A stem and a sequence of blocks, some of whose outputs are pooled into features.

    Implementations are frozen dataclasses whose fields determine the computation. Their parameters
    are a dict whose `"blocks"` entry is a list with one pytree per block.
    """

    @property
    def block_count(self) -> int:
        """The number of blocks."""

    @property
    def part_sizes(self) -> tuple[int, ...]:
        """The sizes of the parts that the feature vector concatenates."""

    def convert_tensors(self, tensors: Tensors) -> Params:
        """Converts a checkpoint's tensors to parameters."""

    def compute_features(self, params: Params, inputs: jax.Array) -> jax.Array:
        """Maps normalised images `[n, h, w, 3]` to features `[n, sum(part_sizes)]`."""


@dataclasses.dataclass(frozen=True)
class Encoder:
    """The pure function `(params, images) -> features`. Equal encoders share compiled code.

    Attributes:
      architecture: the network.
      mean: the per-channel mean subtracted from pixels in [0, 1].
      std: the per-channel standard deviation that they are then divided by.
    """

    architecture: Architecture
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, params: Params, images: jax.Array | np.ndarray) -> jax.Array:
        """Computes features `[n, d]` of images `[n, h, w, 1 or 3]`: uint8, or floats in [0, 1]."""
        pixels = jnp.asarray(images)
        if pixels.dtype == jnp.uint8:
            pixels = pixels.astype(jnp.float32) / 255
        mean = np.asarray(self.mean, np.float32)
        std = np.asarray(self.std, np.float32)
        return self.architecture.compute_features(params, (pixels - mean) / std)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedModel:
    """A pretrained image backbone.

    Attributes:
      name: the name that `load_pretrained` loads it by.
      weights_path: the safetensors file.
      weights_hash: the SHA-256 of that file, in hexadecimal.
      preprocessing: how to decode an image to the uint8 pixels that `apply` takes.
      apply: the pure function `(params, images) -> features [n, sum(part_sizes)]`.
    """

    name: str
    weights_path: Path
    weights_hash: str
    preprocessing: Preprocessing
    apply: Encoder

    @property
    def part_sizes(self) -> tuple[int, ...]:
        """The sizes of the parts that the feature vector concatenates."""
        return self.apply.architecture.part_sizes

    @property
    def block_count(self) -> int:
        """The number of transformer or residual blocks."""
        return self.apply.architecture.block_count

    @property
    def feature_key(self) -> str:
        """A string that identifies the function from pixels to features."""
        return repr((_FEATURE_VERSION, self.weights_hash, dataclasses.astuple(self.apply)))

    @functools.cached_property
    def params(self) -> Params:
        """The parameters, which are read on first use."""
        params = self.apply.architecture.convert_tensors(read_tensors(self.weights_path))
        with jax.ensure_compile_time_eval():  # The first use may be inside a trace.
            return jax.device_put(params)

    def create_network(self, trainable_blocks: int) -> Network:
        """Creates a network whose parameters are those of the last `trainable_blocks` blocks.

        It takes images in [0, 1] and initially computes the features of `apply`. All other weights
        and batch norm statistics are constants, so differentiation with respect to the parameters
        stores no activations of the earlier blocks.
        """
        if not 1 <= trainable_blocks <= self.block_count:
            raise UserError(
                f"`trainable_blocks` must be between 1 and {self.block_count} for {self.name}, "
                f"but is {trainable_blocks}."
            )
        blocks = self.params["blocks"]

        def init(key: jax.Array, inputs: jax.Array) -> Params:
            # A copy, because training may donate its buffers.
            return jax.tree.map(jnp.copy, blocks[-trainable_blocks:])

        def apply(
            params: Params, statistics: Statistics | None, inputs: jax.Array
        ) -> tuple[jax.Array, Statistics]:
            all_params = self.params | {"blocks": [*blocks[:-trainable_blocks], *params]}
            return self.apply(all_params, inputs), {}

        return Network(init, apply)
