"""Objectives that train a backbone before its episodes. Each has a metric learner's form."""

import functools

import jax
import jax.numpy as jnp
import optax

from iwml_jax.data.task import Task
from iwml_jax.learners.base import Learner
from iwml_jax.learners.criteria import cross_entropy
from iwml_jax.learners.metric import create_metric_learner
from iwml_jax.learners.protonet import protonet
from iwml_jax.models.network import Network, Params
from iwml_jax.ops.inputs import Inputs

_CACHE_SIZE = 16
_CONTRASTIVE_TEMPERATURE = 0.2


@functools.lru_cache(_CACHE_SIZE)
def create_classification_objective(network: Network, class_count: int) -> Learner:
    """Creates a linear classifier of queries among all source classes. It reads no support."""

    def init(key: jax.Array, inputs: Inputs) -> Params:
        params = network.init(key, inputs)
        _, width = network.infer_feature_shape(params, inputs)
        return {"backbone": params, "classifier": jnp.zeros((width, class_count))}

    def predict(params: Params, _: jax.Array, __: jax.Array, query: jax.Array) -> jax.Array:
        return query @ params["classifier"]

    return create_metric_learner(network, init, predict, cross_entropy)


def compute_contrastive_loss(first: jax.Array, second: jax.Array) -> jax.Array:
    """Computes NT-Xent (Chen et al., 2020) on the centred `[n, d]` features of two views.

    There is no projection head, because it would absorb much of what a short run learns.
    """
    features = jnp.concatenate([first, second])
    labels = jnp.tile(jnp.arange(len(first)), 2)
    return optax.losses.ntxent(features - features.mean(0), labels, _CONTRASTIVE_TEMPERATURE)


@functools.lru_cache(_CACHE_SIZE)
def create_contrastive_objective(network: Network) -> Learner:
    """Creates the objective of a task whose support and query are two views of the same inputs."""

    def compute_loss(_: Params, task: Task) -> jax.Array:
        return compute_contrastive_loss(task.support, task.query)

    return protonet(network, ways=2)._replace(loss=compute_loss)
