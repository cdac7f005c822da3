"""ResNets with basic or bottleneck blocks, from transformers and timm checkpoints."""

import dataclasses
import itertools
from collections.abc import Container, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from iwml_jax.models.network import Params
from iwml_jax.models.pretrained.checkpoint import Tensors

_POOLED_STAGE_COUNT = 2
_BATCH_NORM_EPSILON = 1e-5

# The checkpoint's names of a convolution and of the batch norm after it.
type _LayerNames = tuple[str, str]


@dataclasses.dataclass(frozen=True)
class ResNet:
    """A ResNet v1.5. Its features are the spatial means of its last two stages.

    Batch norm parameters are kept outside `params["blocks"]`, so fine-tuning leaves them frozen.

    Attributes:
      layout: the library whose tensor names the checkpoint has: "transformers" or "timm".
      stage_depths: the number of blocks in each stage.
      stage_widths: the number of output channels of each stage.
    """

    layout: str
    stage_depths: tuple[int, ...]
    stage_widths: tuple[int, ...]

    @classmethod
    def from_shapes(cls, layout: str, shapes: Mapping[str, list[int]]) -> Self:
        """Creates the architecture that has tensors of these names and shapes."""
        shapes = {name.removeprefix("resnet."): shape for name, shape in shapes.items()}
        depths = []
        widths = []
        for stage in itertools.count():
            depth = 0
            while _list_block_layers(layout, stage, depth, shapes):
                depth += 1
            if depth == 0:
                break
            layers = _list_block_layers(layout, stage, 0, shapes)
            convolution_name, _ = layers.get("conv3", layers["conv2"])
            depths.append(depth)
            widths.append(shapes[f"{convolution_name}.weight"][0])
        return cls(layout, tuple(depths), tuple(widths))

    @property
    def block_count(self) -> int:
        """The number of residual blocks."""
        return sum(self.stage_depths)

    @property
    def part_sizes(self) -> tuple[int, ...]:
        """The sizes of the parts that the feature vector concatenates."""
        return self.stage_widths[-_POOLED_STAGE_COUNT:]

    def convert_tensors(self, tensors: Tensors) -> Params:
        """Converts a checkpoint's tensors to parameters, with kernels `[h, w, in, out]`."""
        tensors = {name.removeprefix("resnet."): tensor for name, tensor in tensors.items()}
        stem = ("conv1", "bn1")
        if self.layout == "transformers":
            stem = _get_transformers_names("embedder.embedder")
        blocks = [
            _list_block_layers(self.layout, stage, index, tensors)
            for stage, depth in enumerate(self.stage_depths)
            for index in range(depth)
        ]
        return {
            "stem": _convert_kernel(tensors, stem),
            "stem_norm": _convert_batch_norm(tensors, stem),
            "blocks": [
                {layer: _convert_kernel(tensors, names) for layer, names in block.items()}
                for block in blocks
            ],
            "block_norms": [
                {layer: _convert_batch_norm(tensors, names) for layer, names in block.items()}
                for block in blocks
            ],
        }

    def compute_features(self, params: Params, inputs: jax.Array) -> jax.Array:
        """Maps normalised images `[n, h, w, 3]` to features `[n, sum(part_sizes)]`."""
        hidden = jax.nn.relu(_apply_layer(params["stem"], params["stem_norm"], inputs, stride=2))
        padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
        hidden = jax.lax.reduce_window(
            hidden, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding
        )
        blocks = zip(params["blocks"], params["block_norms"], strict=True)
        stage_means = []
        for stage, depth in enumerate(self.stage_depths):
            for index, (kernels, norms) in enumerate(itertools.islice(blocks, depth)):
                stride = 2 if stage > 0 and index == 0 else 1
                hidden = _apply_block(kernels, norms, hidden, stride)
            stage_means.append(hidden.mean(axis=(1, 2)))
        return jnp.concatenate(stage_means[-_POOLED_STAGE_COUNT:], axis=-1)


def _get_transformers_names(prefix: str) -> _LayerNames:
    return f"{prefix}.convolution", f"{prefix}.normalization"


def _list_block_layers(
    layout: str, stage: int, index: int, tensor_names: Container[str]
) -> dict[str, _LayerNames]:
    """Returns the layers of block `index` of `stage` that are present in the checkpoint."""
    if layout == "timm":
        prefix = f"layer{stage + 1}.{index}"
        layers = {f"conv{i}": (f"{prefix}.conv{i}", f"{prefix}.bn{i}") for i in (1, 2, 3)}
        layers["shortcut"] = (f"{prefix}.downsample.0", f"{prefix}.downsample.1")
    else:
        prefix = f"encoder.stages.{stage}.layers.{index}"
        layers = {f"conv{i + 1}": _get_transformers_names(f"{prefix}.layer.{i}") for i in range(3)}
        layers["shortcut"] = _get_transformers_names(f"{prefix}.shortcut")
    return {layer: names for layer, names in layers.items() if f"{names[0]}.weight" in tensor_names}


def _convert_kernel(tensors: Tensors, names: _LayerNames) -> np.ndarray:
    convolution_name, _ = names
    return np.ascontiguousarray(tensors[f"{convolution_name}.weight"].transpose(2, 3, 1, 0))


def _convert_batch_norm(tensors: Tensors, names: _LayerNames) -> Tensors:
    """Returns the per-channel scale and offset of a batch norm in inference mode."""
    _, name = names
    variance = tensors[f"{name}.running_var"]
    scale = tensors[f"{name}.weight"] / np.sqrt(variance + _BATCH_NORM_EPSILON)
    offset = tensors[f"{name}.bias"] - tensors[f"{name}.running_mean"] * scale
    return {"scale": scale, "offset": offset}


def _apply_layer(kernel: jax.Array, norm: Params, inputs: jax.Array, stride: int) -> jax.Array:
    """Applies a convolution and a frozen batch norm."""
    padding = len(kernel) // 2
    outputs = jax.lax.conv_general_dilated(
        inputs,
        kernel.astype(inputs.dtype),
        window_strides=(stride, stride),
        padding=[(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return outputs * norm["scale"] + norm["offset"]


def _apply_block(kernels: Params, norms: Params, inputs: jax.Array, stride: int) -> jax.Array:
    def apply_layer(name: str, inputs: jax.Array, stride: int = 1) -> jax.Array:
        return _apply_layer(kernels[name], norms[name], inputs, stride)

    if "conv3" in kernels:
        hidden = jax.nn.relu(apply_layer("conv1", inputs))
        hidden = jax.nn.relu(apply_layer("conv2", hidden, stride))
        hidden = apply_layer("conv3", hidden)
    else:
        hidden = jax.nn.relu(apply_layer("conv1", inputs, stride))
        hidden = apply_layer("conv2", hidden)
    shortcut = apply_layer("shortcut", inputs, stride) if "shortcut" in kernels else inputs
    return jax.nn.relu(hidden + shortcut)
