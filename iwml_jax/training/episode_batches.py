"""Samples batches of classification tasks on the device."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from iwml_jax.data.augmentation import augment_images
from iwml_jax.data.episodes import ClassTable, sample_pool, sample_tasks
from iwml_jax.data.task import split_task
from iwml_jax.parallel.sharding import map_sharded
from iwml_jax.training.state import Batch

# Maps `[tasks, n]` rows to `[tasks]` values. It is an argument of `jit`, so it is a `Partial`.
type TaskFunction = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchShape:
    """The static description of one step's batch.

    Attributes:
      ways: the number of classes in a task; 1 in regression.
      shots: the number of support items of each class.
      queries: the number of query items of each class.
      task_count: the number of tasks.
      pool_classes: the number of classes in the pool that the tasks share, or None for separate
        tasks.
      augment_fraction: the fraction of images that is augmented.
      spare_count: the number of unlabelled items in each group.
    """

    ways: int
    shots: int
    queries: int
    task_count: int
    pool_classes: int | None = None
    augment_fraction: float = 0.0
    spare_count: int = 0

    @property
    def items_per_class(self) -> int:
        """The number of support and query items of one class."""
        return self.shots + self.queries

    @property
    def input_count(self) -> int:
        """The number of inputs in the batch."""
        group_count = 1 if self.pool_classes else self.task_count
        class_count = self.pool_classes or self.ways
        return group_count * (class_count * self.items_per_class + self.spare_count)


class FixedTaskSet(NamedTuple):
    """A finite set of tasks to sample from."""

    rows: jax.Array  # [tasks, ways, items]
    log_probabilities: jax.Array  # [tasks]


class EpisodeSampler(NamedTuple):
    """The arrays that batches are sampled from, apart from the source's inputs.

    Attributes:
      table: the classes and their sampling weights.
      compute_weights: maps `[tasks, n]` rows to `[tasks]` loss weights. None gives ones.
      fixed_tasks: tasks to sample instead of fresh ones.
      spare_inputs: the inputs that spare items are sampled from. None uses other source classes.
    """

    table: ClassTable
    compute_weights: TaskFunction | None = None
    fixed_tasks: FixedTaskSet | None = None
    spare_inputs: jax.Array | np.ndarray | None = None


def sample_groups(
    key: jax.Array, sampler: EpisodeSampler, shape: BatchShape, spare_class_count: int = 0
) -> tuple[jax.Array, jax.Array]:
    """Samples the rows of one batch.

    The group of a separate task ends with one item of each of `spare_class_count` other classes.

    Returns:
      `(rows, indices)`: each group's rows `[groups, n]`, and its tasks as indices into those rows,
      `[groups, tasks, ways, items]`.
    """
    count, ways, items = shape.task_count, shape.ways, shape.items_per_class
    if shape.pool_classes:
        rows, indices = sample_pool(key, sampler.table, shape.pool_classes, count, ways, items)
        return rows[None], indices[None]
    if sampler.fixed_tasks is None:
        tasks = sample_tasks(key, sampler.table, count, ways + spare_class_count, items)
    else:
        task_key, item_key = jax.random.split(key)
        log_probabilities = sampler.fixed_tasks.log_probabilities
        task_indices = jax.random.categorical(task_key, log_probabilities, shape=(count,))
        tasks = sampler.fixed_tasks.rows[task_indices]
        tasks = jax.random.permutation(item_key, tasks, axis=2, independent=True)
    rows = jnp.concatenate([tasks[:, :ways].reshape(count, -1), tasks[:, ways:, 0]], axis=1)
    indices = jnp.arange(ways * items).reshape(ways, items)
    return rows, jnp.broadcast_to(indices, (count, 1, ways, items))


def gather_task_rows(rows: jax.Array, indices: jax.Array) -> jax.Array:
    """Converts the output of `sample_groups` to `[groups × tasks, ways × items]` rows."""
    return jax.vmap(jnp.take)(rows, indices).reshape(-1, indices.shape[2] * indices.shape[3])


def map_tasks(function: TaskFunction, task_rows: jax.Array, mesh: Mesh) -> jax.Array:
    """Computes `function(task_rows)` under `jit`, with the tasks sharded over the devices."""
    return map_sharded(lambda function, rows: function(rows), function, task_rows, mesh)


class _StepKeys(NamedTuple):
    rows: jax.Array
    augmentation: jax.Array
    tasks: jax.Array
    spare: jax.Array


def _create_step_keys(key: jax.Array, step: jax.Array) -> _StepKeys:
    return _StepKeys(*jax.random.split(jax.random.fold_in(key, step), len(_StepKeys._fields)))


@partial(jax.jit, static_argnames=("shape", "mesh"))
def sample_batch_indices(
    key: jax.Array, steps: jax.Array, sampler: EpisodeSampler, shape: BatchShape, mesh: Mesh
) -> Batch:
    """Returns the stacked batches of these step numbers, with source rows as their `inputs`."""

    def sample_batch(step: jax.Array) -> Batch:
        keys = _create_step_keys(key, step)
        spare_class_count = shape.spare_count if sampler.spare_inputs is None else 0
        rows, indices = sample_groups(keys.rows, sampler, shape, spare_class_count)
        batch_shape = indices.shape[:2]
        tasks = jax.vmap(jax.vmap(lambda items: split_task(items, shape.shots)))(indices)
        tasks = tasks._replace(key=jax.random.split(keys.tasks, batch_shape))
        if shape.spare_count:
            spare = rows.shape[1] - spare_class_count + jnp.arange(shape.spare_count)
            tasks = tasks._replace(spare=jnp.broadcast_to(spare, (*batch_shape, len(spare))))
        weights = jnp.ones(batch_shape)
        if sampler.compute_weights is not None:
            weights = map_tasks(sampler.compute_weights, gather_task_rows(rows, indices), mesh)
        return Batch(rows, tasks, weights.reshape(batch_shape))

    return jax.lax.map(sample_batch, steps)


@partial(jax.jit, static_argnames=("shape", "mesh"))
def prepare_batch_inputs(
    key: jax.Array,
    steps: jax.Array,
    inputs: jax.Array,
    spare_inputs: jax.Array | None,
    shape: BatchShape,
    mesh: Mesh,
) -> jax.Array:
    """Appends spare items to stacked `[steps, groups, n, ...]` inputs, and augments them."""

    def prepare_inputs(step_and_inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
        step, inputs = step_and_inputs
        keys = _create_step_keys(key, step)
        if spare_inputs is not None:
            spare_shape = (len(inputs), shape.spare_count)
            rows = jax.random.randint(keys.spare, spare_shape, 0, len(spare_inputs))
            inputs = jnp.concatenate([inputs, spare_inputs[rows]], axis=1)
        if shape.augment_fraction:
            inputs = augment_images(keys.augmentation, inputs, shape.augment_fraction, mesh)
        return inputs

    return jax.lax.map(prepare_inputs, (steps, inputs))
