"""The vision transformers ViT and DINOv2, from transformers checkpoints."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from iwml_jax.models.network import Params
from iwml_jax.models.pretrained.checkpoint import Tensors

_POOLED_BLOCK_COUNT = 4
_BICUBIC_COEFFICIENT = -0.75  # PyTorch's. `jax.image.resize` uses -0.5.
# The checkpoint's names of a block's layers, by model type.
_LAYER_NAMES = {
    "dinov2": {
        "attention_norm": "norm1",
        "projection": "attention.output.dense",
        "mlp_norm": "norm2",
        "mlp_input": "mlp.fc1",
        "mlp_output": "mlp.fc2",
    },
    "vit": {
        "attention_norm": "layernorm_before",
        "projection": "attention.output.dense",
        "mlp_norm": "layernorm_after",
        "mlp_input": "intermediate.dense",
        "mlp_output": "output.dense",
    },
}


@dataclasses.dataclass(frozen=True)
class VisionTransformer:
    """A pre-norm transformer over image patches and a class token.

    Its features are the class token of the last block, then the mean patch token of each of four
    evenly spaced blocks. Every token first passes through the final layer norm.
    """

    model_type: str
    block_count: int
    width: int
    head_count: int
    patch_size: int
    epsilon: float

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Creates the architecture that a transformers `config.json` describes."""
        return cls(
            model_type=config["model_type"],
            block_count=config["num_hidden_layers"],
            width=config["hidden_size"],
            head_count=config["num_attention_heads"],
            patch_size=config["patch_size"],
            epsilon=config["layer_norm_eps"],
        )

    @property
    def pooled_blocks(self) -> set[int]:
        """The indices of the blocks whose mean patch token is a part of the features."""
        return {
            math.ceil(self.block_count * part / _POOLED_BLOCK_COUNT) - 1
            for part in range(1, _POOLED_BLOCK_COUNT + 1)
        }

    @property
    def part_sizes(self) -> tuple[int, ...]:
        """The sizes of the parts that the feature vector concatenates."""
        return (self.width,) * (1 + len(self.pooled_blocks))

    def convert_tensors(self, tensors: Tensors) -> Params:
        """Converts a checkpoint's tensors to parameters. Weights keep the shape `[out, in]`."""
        tensors = {name.removeprefix(f"{self.model_type}."): t for name, t in tensors.items()}
        patch_layer = _get_layer(tensors, "embeddings.patch_embeddings.projection")
        patch_layer["weight"] = patch_layer["weight"].transpose(0, 2, 3, 1).reshape(self.width, -1)
        positions = tensors["embeddings.position_embeddings"][0]
        grid_size = math.isqrt(len(positions) - 1)
        return {
            "patch": patch_layer,
            "class_token": tensors["embeddings.cls_token"][0] + positions[:1],
            "positions": positions[1:].reshape(grid_size, grid_size, self.width),
            "blocks": [self._convert_block(tensors, index) for index in range(self.block_count)],
            "norm": _get_layer(tensors, "layernorm"),
        }

    def compute_features(self, params: Params, inputs: jax.Array) -> jax.Array:
        """Maps normalised images `[n, h, w, 3]` to features `[n, sum(part_sizes)]`."""
        image_count = len(inputs)
        # Tokens are `[n * token_count, width]`, so each linear layer is one matrix product.
        tokens = self._embed_patches(params, inputs).reshape(-1, self.width)
        patch_means = []
        for index, block in enumerate(params["blocks"]):
            tokens = self._apply_block(block, tokens, image_count)
            if index in self.pooled_blocks:
                outputs = self._normalize_tokens(params["norm"], tokens)
                outputs = outputs.reshape(image_count, -1, self.width)
                patch_means.append(outputs[:, 1:].mean(axis=1))
        return jnp.concatenate([outputs[:, 0], *patch_means], axis=-1)

    def _convert_block(self, tensors: Tensors, index: int) -> Params:
        prefix = f"encoder.layer.{index}"
        block: Params = {
            layer: _get_layer(tensors, f"{prefix}.{name}")
            for layer, name in _LAYER_NAMES[self.model_type].items()
        }
        projections = [
            _get_layer(tensors, f"{prefix}.attention.attention.{name}")
            for name in ("query", "key", "value")
        ]
        block["qkv"] = jax.tree.map(lambda *arrays: np.concatenate(arrays), *projections)
        if self.model_type == "dinov2":
            block["projection"]["scale"] = tensors[f"{prefix}.layer_scale1.lambda1"]
            block["mlp_output"]["scale"] = tensors[f"{prefix}.layer_scale2.lambda1"]
        return block

    def _embed_patches(self, params: Params, inputs: jax.Array) -> jax.Array:
        """Returns the class token and the patch tokens, `[n, 1 + rows * columns, width]`."""
        image_count, height, width, _ = inputs.shape
        size = self.patch_size
        rows = height // size
        columns = width // size
        patches = inputs[:, : rows * size, : columns * size]
        patches = patches.reshape(image_count, rows, size, columns, -1).swapaxes(2, 3)
        tokens = _apply_linear(params["patch"], patches.reshape(image_count * rows * columns, -1))
        positions = _resize_positions(params["positions"], rows, columns)
        tokens = tokens.reshape(image_count, -1, self.width) + positions.reshape(-1, self.width)
        class_tokens = jnp.broadcast_to(params["class_token"], (image_count, 1, self.width))
        return jnp.concatenate([class_tokens, tokens], axis=1)

    def _apply_block(self, block: Params, tokens: jax.Array, image_count: int) -> jax.Array:
        qkv = _apply_linear(block["qkv"], self._normalize_tokens(block["attention_norm"], tokens))
        qkv = qkv.reshape(image_count, -1, 3, self.head_count, self.width // self.head_count)
        attended = _compute_attention(qkv).reshape(tokens.shape)
        tokens = tokens + _apply_linear(block["projection"], attended)
        hidden = self._normalize_tokens(block["mlp_norm"], tokens)
        hidden = _apply_gelu(_apply_linear(block["mlp_input"], hidden))
        return tokens + _apply_linear(block["mlp_output"], hidden)

    def _normalize_tokens(self, layer: Params, tokens: jax.Array) -> jax.Array:
        centred = tokens - tokens.mean(axis=-1, keepdims=True)
        variance = jnp.square(centred).mean(axis=-1, keepdims=True)
        return centred * jax.lax.rsqrt(variance + self.epsilon) * layer["weight"] + layer["bias"]


def _get_layer(tensors: Tensors, name: str) -> Tensors:
    weight = tensors[f"{name}.weight"]
    bias = tensors.get(f"{name}.bias", np.zeros(len(weight), np.float32))
    return {"weight": weight, "bias": bias}


def _apply_linear(layer: Params, inputs: jax.Array) -> jax.Array:
    outputs = jnp.einsum("ni,oi->no", inputs, layer["weight"]) + layer["bias"]
    return outputs * layer["scale"] if "scale" in layer else outputs


def _apply_gelu(inputs: jax.Array) -> jax.Array:
    return 0.5 * inputs * (1 + jax.lax.erf(inputs * math.sqrt(0.5)))


def _compute_attention(qkv: jax.Array) -> jax.Array:
    """Maps `[n, tokens, 3, heads, head_size]` to `[n, tokens, heads, head_size]`."""
    query, key, value = qkv.transpose(2, 0, 3, 1, 4)
    logits = (query / math.sqrt(query.shape[-1])) @ key.swapaxes(-1, -2)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
    return ((weights @ value) / weights.sum(axis=-1, keepdims=True)).swapaxes(1, 2)


def _resize_positions(positions: jax.Array, rows: int, columns: int) -> jax.Array:
    """Resizes position embeddings `[size, size, width]` to `[rows, columns, width]`."""
    row_weights = _compute_bicubic_weights(len(positions), rows)
    column_weights = _compute_bicubic_weights(len(positions), columns)
    return jnp.einsum("ri,cj,ijd->rcd", row_weights, column_weights, positions, precision="highest")


def _compute_bicubic_weights(input_size: int, output_size: int) -> np.ndarray:
    """Computes the `[output_size, input_size]` matrix of PyTorch's bicubic interpolation.

    It matches `align_corners=False` without antialiasing, and replicates the border.
    """
    centres = (np.arange(output_size)[:, None] + 0.5) * input_size / output_size - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    distances = np.abs(taps - centres)
    a = _BICUBIC_COEFFICIENT
    inner_weights = np.polyval([a + 2, -(a + 3), 0, 1], distances)
    outer_weights = np.polyval([a, -5 * a, 8 * a, -4 * a], distances)
    tap_weights = np.where(distances <= 1, inner_weights, outer_weights)
    one_hot_taps = np.eye(input_size)[taps.clip(0, input_size - 1)]
    return np.einsum("ot,oti->oi", tap_weights, one_hot_taps).astype(np.float32)
