"""A network that fine-tunes the last blocks of a pretrained backbone."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from iwml_jax.data.feature_scaling import ScalerState, scale_features
from iwml_jax.models.network import Network, Params, Statistics
from iwml_jax.models.pretrained.model import PretrainedModel

# Minus the squared distance between two outputs is this times their cosine, up to a constant.
_LOGIT_SCALE = 10.0
OUTPUT_NORM = math.sqrt(_LOGIT_SCALE / 2)


def create_finetuning_network(model: PretrainedModel, trainable_blocks: int) -> Network:
    """Creates a network that maps images to scaled features of norm `OUTPUT_NORM`.

    Its parameters are the last `trainable_blocks` blocks, and a scaler state that gets no gradient
    and that `replace_scaler` sets. The blocks' key contains the hash of the pretrained weights, so
    a saved model or a checkpoint does not load on top of other weights.
    """
    network = model.create_network(trainable_blocks)
    blocks_key = f"blocks_of_sha256_{model.weights_hash}"

    def init(key: jax.Array, inputs: jax.Array) -> Params:
        part_sizes = model.part_sizes
        means = {f"part_mean_{index}": jnp.zeros(size) for index, size in enumerate(part_sizes)}
        scaler = means | {"part_weights": jnp.ones(len(part_sizes))}
        return {blocks_key: network.init(key, inputs), "scaler": scaler}

    def apply(
        params: Params, statistics: Statistics | None, inputs: jax.Array
    ) -> tuple[jax.Array, Statistics]:
        features, _ = network.apply(params[blocks_key], statistics, inputs)
        scaler = jax.lax.stop_gradient(params["scaler"])
        return OUTPUT_NORM * scale_features(scaler, features), {}

    return Network(init, apply)


def replace_scaler(params: Params, scaler: ScalerState) -> Params:
    """Returns the network's `params` with a fitted `scaler`. The parts it omits get weight 0."""
    weights = scaler["part_weights"]
    omitted_count = len(params["scaler"]["part_weights"]) - len(weights)
    padded_scaler = scaler | {"part_weights": np.pad(weights, (0, omitted_count))}
    return params | {"scaler": params["scaler"] | padded_scaler}
