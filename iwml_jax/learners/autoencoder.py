"""A metric learner with an auxiliary reconstruction loss (Table 6 of the IWML paper)."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from iwml_jax.data.task import Task
from iwml_jax.errors import UserError
from iwml_jax.learners.base import Learner
from iwml_jax.models.network import Network, Params, Statistics
from iwml_jax.ops.inputs import Inputs, flatten_inputs

_TARGET_ITEM_COUNT = 16  # unlabelled target items in each group of a batch
_DECODER_WIDTH = 256


def _create_decoder(input_size: int) -> nn.Module:
    return nn.Sequential([nn.Dense(_DECODER_WIDTH), nn.relu, nn.Dense(input_size)])


def with_autoencoder(learner: Learner, network: Network) -> Learner:
    """Adds the mean squared reconstruction errors of the labelled items and of `task.spare`.

    `embed` appends an item's reconstruction error to its features, so that tasks still share
    embeddings.

    Args:
      learner: a metric learner whose embeddings are the features of `network`.
      network: the backbone.
    """

    def init(key: jax.Array, inputs: Inputs) -> Params:
        params = learner.init(key, inputs)
        features = jnp.zeros(network.infer_feature_shape(params["backbone"], inputs))
        decoder = _create_decoder(flatten_inputs(inputs).shape[1])
        return params | {"decoder": decoder.init(jax.random.fold_in(key, 1), features)}

    def embed(
        params: Params, statistics: Statistics | None, inputs: Inputs, **options: Any
    ) -> tuple[jax.Array, Statistics]:
        features, statistics = network.compute_features(
            params["backbone"], statistics, inputs, **options
        )
        targets = flatten_inputs(inputs)
        decoded = jnp.asarray(_create_decoder(targets.shape[1]).apply(params["decoder"], features))
        errors = jnp.square(targets - decoded).mean(1, keepdims=True)
        return jnp.concatenate([features, errors], axis=1), statistics

    def compute_loss(params: Params, task: Task) -> jax.Array:
        if task.spare is None:
            raise UserError("The autoencoder requires unlabelled items in `task.spare`.")
        source_error = jnp.concatenate([task.support, task.query])[:, -1].mean()
        target_error = task.spare[:, -1].mean()
        feature_task = task._replace(support=task.support[:, :-1], query=task.query[:, :-1])
        return learner.loss(params, feature_task) + source_error + target_error

    def predict(
        params: Params, support: jax.Array, labels: jax.Array, query: jax.Array
    ) -> jax.Array:
        return learner.predict(params, support[:, :-1], labels, query[:, :-1])

    spec = dataclasses.replace(learner.spec, spare_count=_TARGET_ITEM_COUNT, spare_from_target=True)
    return Learner(init, compute_loss, predict, embed, spec=spec, hooks=learner.hooks)
