"""The losses and gradient of a batch, sharded over devices and accumulated over micro-batches."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from iwml_jax.learners.base import Learner, TaskLoss
from iwml_jax.models.network import Params, Statistics
from iwml_jax.ops.inputs import count_rows, scale_inputs, take_rows
from iwml_jax.parallel.sharding import AXIS, estimate_max_batch_size, split_evenly
from iwml_jax.training.state import Batch

# Folded into a task's key to derive the dropout key of its group. `split(key, n)[i]` equals
# `fold_in(key, i)`, so this exceeds any count that a loss would split its key into.
_EMBEDDING_KEY_INDEX = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class BatchPartitioner:
    """Partitions the groups of a batch into micro-batches on the devices of `mesh`.

    Attributes:
      mesh: the devices.
      micro_batch: the maximum number of groups that a device processes at once. None estimates
        it from the shape of the inputs.
    """

    mesh: Mesh
    micro_batch: int | None

    def partition_batch(self, batch: Batch) -> tuple[Batch, jax.Array]:
        """Reshapes the group axis to `[devices × micro-batches, micro-batch size]`.

        Returns:
          The batch, and each group's coefficient in the mean over groups. Padding repeats real
          groups, so that its loss is finite, and has coefficient zero.
        """
        group_count = count_rows(batch.inputs)
        max_size = self.micro_batch or min(
            estimate_max_batch_size(self.mesh, leaf.shape[1:])
            for leaf in jax.tree.leaves(batch.inputs)
        )
        micro_batch_count, size = split_evenly(group_count, self.mesh, max_size)
        indices = jnp.arange(self.mesh.size * micro_batch_count * size).reshape(-1, size)
        return take_rows(batch, indices % group_count), (indices < group_count) / group_count

    def shard_function(self, function: Callable[..., Any], out_specs: P) -> Callable[..., Any]:
        """Wraps `function(params, micro_batches)` to run on each device's shard."""
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=(P(), P(AXIS)), out_specs=out_specs, check_vma=False
        )


def _map_leading_axis(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `jax.vmap(function)`, but calls `function` directly if the axis has size one.

    Without a batch axis, a CPU uses its fast matrix product, and `lax.cond` runs only one branch.
    """
    if count_rows(tree) > 1:
        return jax.vmap(function)(tree)
    return jax.tree.map(lambda leaf: leaf[None], function(take_rows(tree, 0)))


def _evaluate_group(
    learner: Learner, loss: TaskLoss, params: Params, group: Batch
) -> tuple[jax.Array, Statistics]:
    """Returns the `[tasks]` losses of one group, and the batch-norm statistics of `embed`."""
    items = scale_inputs(group.inputs)
    statistics: Statistics = {}
    if learner.embed:
        options = {}
        if learner.spec.embed_takes_key and group.tasks.key is not None:
            options["key"] = jax.random.fold_in(group.tasks.key[0], _EMBEDDING_KEY_INDEX)
        items, statistics = learner.embed(params, None, items, **options)
    losses = _map_leading_axis(lambda task: loss(params, task.gather_items(items)), group.tasks)
    return losses, statistics


def _compute_group_loss(
    learner: Learner, params: Params, group: Batch
) -> tuple[jax.Array, Statistics]:
    losses, statistics = _evaluate_group(learner, learner.loss, params, group)
    return (losses if group.weights is None else group.weights * losses).mean(), statistics


def evaluate_tasks(
    learner: Learner, partitioner: BatchPartitioner, batch: Batch, loss: TaskLoss, params: Params
) -> jax.Array:
    """Returns `loss(params, task)` for each task of `batch`, as `[groups, tasks]`."""

    def evaluate_shard(params: Params, micro_batches: Batch) -> jax.Array:
        evaluate_group = partial(_evaluate_group, learner, loss, params)
        return jax.lax.map(
            lambda groups: _map_leading_axis(evaluate_group, groups)[0], micro_batches
        )

    micro_batches, _ = partitioner.partition_batch(batch)
    losses = partitioner.shard_function(evaluate_shard, P(AXIS))(params, micro_batches)
    return losses.reshape(-1, *losses.shape[2:])[: count_rows(batch.inputs)]


def compute_batch_gradient(
    learner: Learner, partitioner: BatchPartitioner, batch: Batch, params: Params
) -> tuple[tuple[jax.Array, Statistics], Params]:
    """Returns `((loss, statistics), gradient)`, each averaged over the groups of `batch`.

    A metric learner's batch of one group is sharded by item, and any other batch by group.
    """
    if count_rows(batch.inputs) == 1 and learner.embed:
        group = take_rows(batch, 0)
        sharding = NamedSharding(partitioner.mesh, P(AXIS))
        group = group._replace(inputs=jax.lax.with_sharding_constraint(group.inputs, sharding))
        compute_loss = partial(_compute_group_loss, learner)
        return jax.value_and_grad(compute_loss, has_aux=True)(params, group)

    def compute_micro_batch_loss(params: Params, groups: Batch, coefficients: jax.Array) -> Any:
        results = _map_leading_axis(partial(_compute_group_loss, learner, params), groups)
        return jax.tree.map(lambda leaf: (leaf.T * coefficients).T.sum(0), results)

    def accumulate_gradient(params: Params, micro_batches: tuple[Batch, jax.Array]) -> Any:
        def add_micro_batch(total: Any, micro_batch: tuple[Batch, jax.Array]) -> tuple[Any, None]:
            compute_gradient = jax.value_and_grad(compute_micro_batch_loss, has_aux=True)
            return optax.tree.add(total, compute_gradient(params, *micro_batch)), None

        shapes = jax.eval_shape(compute_micro_batch_loss, params, *take_rows(micro_batches, 0))
        zeros = optax.tree.zeros_like((shapes, params))
        total, _ = jax.lax.scan(add_micro_batch, zeros, micro_batches)
        return jax.lax.psum(total, AXIS)

    compute_sharded = partitioner.shard_function(accumulate_gradient, P())
    return compute_sharded(params, partitioner.partition_batch(batch))
