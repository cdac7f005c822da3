"""MetaMix (Yao et al., 2021): MAML whose outer loss mixes queries with support items."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from iwml_jax.data.task import Task
from iwml_jax.errors import UserError
from iwml_jax.learners.adaptation import Adapter, InnerLoop
from iwml_jax.learners.base import Learner
from iwml_jax.models.network import Network, Params


def compute_mixed_loss(
    adapter: Adapter,
    params: Params,
    task: Task,
    block_index: jax.Array,
    mixing_ratio: jax.Array,
    support_indices: jax.Array,
    dropout_key: jax.Array | None = None,
) -> jax.Array:
    """Computes the loss at φ of queries that are interpolated with support items.

    Args:
      adapter: the network and its inner loop.
      params: θ.
      task: the task.
      block_index: the block of the network whose input is interpolated.
      mixing_ratio: λ, the weight of a query's own activations and label.
      support_indices: `[q]`, the support item that each query is interpolated with.
      dropout_key: the PRNG key of dropout, or None.
    """
    inner = adapter.inner
    inner_key, support_key, query_key = adapter.split_key(dropout_key, 3)
    phi = adapter.adapt_params(inner.steps, params, task.support, task.support_labels, inner_key)
    support_activations: dict[int, jax.Array] = {}
    _, statistics = adapter.compute_outputs(
        phi, None, task.support, key=support_key, tap=support_activations.setdefault
    )

    def mix_activations(block: int, activations: jax.Array) -> jax.Array:
        support_ratio = jnp.where(block == block_index, 1 - mixing_ratio, 0)
        differences = support_activations[block][support_indices] - activations
        return activations + support_ratio * differences

    statistics = None if inner.transductive else statistics
    outputs, _ = adapter.compute_outputs(
        phi, statistics, task.query, key=query_key, tap=mix_activations
    )
    support_label_loss = inner.criterion(outputs, task.support_labels[support_indices])
    query_label_loss = inner.criterion(outputs, task.query_labels)
    return mixing_ratio * query_label_loss + (1 - mixing_ratio) * support_label_loss


def _sample_support_indices(key: jax.Array, support_count: int, query_count: int) -> jax.Array:
    """Samples `[query_count]` indices from consecutive permutations of the support."""
    permutation_count = math.ceil(query_count / support_count)
    indices = jnp.tile(jnp.arange(support_count), (permutation_count, 1))
    return jax.random.permutation(key, indices, axis=1, independent=True).ravel()[:query_count]


def metamix(
    network: Network, outputs: int, inner: InnerLoop = InnerLoop(), *, concentration: float = 2.0
) -> Learner:
    """Creates a `maml` that trains on queries interpolated with support items at a random block.

    Args:
      network: a backbone with `blocks`.
      outputs: the number of classes in a task, or the dimension of a regression target.
      inner: the inner loop.
      concentration: each task samples its mixing ratio from Beta(concentration, concentration).
    """
    return create_metamix_learner(Adapter(network, outputs, inner), concentration)


def create_metamix_learner(adapter: Adapter, concentration: float = 2.0) -> Learner:
    """Creates `metamix` for any inner loop."""
    network = adapter.network
    if not network.blocks:
        raise UserError("MetaMix requires a `network` with `blocks`, whose inputs it interpolates.")

    def compute_loss(params: Params, task: Task) -> jax.Array:
        if task.key is None:
            raise UserError("MetaMix requires a PRNG key in `task.key`.")
        block_key, ratio_key, index_key = jax.random.split(task.key, 3)
        block_index = jax.random.randint(block_key, (), 0, network.blocks)
        mixing_ratio = jax.random.beta(ratio_key, concentration, concentration)
        indices = _sample_support_indices(
            index_key, len(task.support_labels), len(task.query_labels)
        )
        dropout_key = jax.random.fold_in(task.key, 3) if network.takes_key else None
        return compute_mixed_loss(
            adapter, params, task, block_index, mixing_ratio, indices, dropout_key
        )

    learner = adapter.learner()
    spec = dataclasses.replace(learner.spec, is_stochastic=True)
    return learner._replace(loss=compute_loss, spec=spec)
