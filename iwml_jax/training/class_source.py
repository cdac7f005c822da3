"""Classification tasks that are sampled from a set of classes."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jax.sharding import Mesh
from jax.tree_util import Partial

from iwml_jax.data.class_dataset import ClassDataset, join_domains
from iwml_jax.data.episodes import create_class_table, sample_task_blocks
from iwml_jax.evaluation.metrics import compute_task_logits, find_correct_queries
from iwml_jax.evaluation.predictor import Predictor, PredictorState
from iwml_jax.ops.lazy_arrays import gather_rows
from iwml_jax.parallel.sharding import replicate
from iwml_jax.training.episode_batches import (
    BatchShape,
    EpisodeSampler,
    FixedTaskSet,
    TaskFunction,
    gather_task_rows,
    map_tasks,
    prepare_batch_inputs,
    sample_batch_indices,
    sample_groups,
)
from iwml_jax.training.loop import BatchLoader, get_block_size
from iwml_jax.training.state import Batch
from iwml_jax.training.task_source import Evaluator, LossWeightSummary, TaskShape

_NORMALIZATION_TASK_COUNT = 2048


def get_max_resident_bytes(mesh: Mesh) -> int:
    """Returns the input bytes that a device may hold: a quarter of its memory, or 1 GB on a CPU."""
    return (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", 2**32) // 4


@partial(jax.jit, static_argnames="row_shape")
def _gather_inputs(
    flat_inputs: jax.Array, rows: jax.Array, row_shape: tuple[int, ...]
) -> jax.Array:
    return flat_inputs[rows].reshape(*rows.shape, *row_shape)


@partial(jax.jit, static_argnames=("shape", "mesh"))
def _sample_log_ratios(
    key: jax.Array, sampler: EpisodeSampler, log_ratio_fn: Partial, shape: BatchShape, mesh: Mesh
) -> tuple[jax.Array, jax.Array]:
    """Samples training tasks, and returns their classes `[tasks, ways]` and log ratios."""

    def sample_batch(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = gather_task_rows(*sample_groups(key, sampler, shape))
        first_rows = rows[:, :: shape.items_per_class]
        class_indices = jnp.searchsorted(sampler.table.starts, first_rows, "right") - 1
        return class_indices, map_tasks(log_ratio_fn, rows, mesh)

    keys = jax.random.split(key, math.ceil(_NORMALIZATION_TASK_COUNT / shape.task_count))
    class_indices, log_ratios = jax.lax.map(sample_batch, keys)
    return class_indices.reshape(-1, shape.ways), log_ratios.ravel()


def _compute_loss_weights(log_ratio_fn: Partial, log_mean: jax.Array, rows: jax.Array) -> jax.Array:
    # No weight in the normalisation sample can exceed its size. Fresh tasks get the same bound.
    return jnp.minimum(jnp.exp(log_ratio_fn(rows) - log_mean), _NORMALIZATION_TASK_COUNT)


@dataclasses.dataclass(frozen=True)
class ClassTaskSource:
    """A `TaskSource` that samples classes in proportion to their frequencies.

    Attributes:
      dataset: the classes.
      compute_weights: maps `[tasks, n]` rows to loss weights, or None for equal weights.
      fixed_tasks: tasks that training samples instead of fresh ones.
      warps_all: whether every training image is warped, whatever the batch's `augment_fraction`.
    """

    dataset: ClassDataset
    compute_weights: TaskFunction | None = None
    fixed_tasks: FixedTaskSet | None = None
    warps_all: bool = False

    def replace_dataset(self, dataset: ClassDataset) -> Self:
        """See `TaskSource`."""
        return dataclasses.replace(self, dataset=dataset)

    def add_view_tasks(self, images: np.ndarray, fraction: float, shape: BatchShape) -> Self:
        """Returns the source with a `fraction` of tasks whose classes are warps of single `images`.

        It is unchanged if there are too few images for a task.
        """
        if len(images) < shape.ways + shape.spare_count:
            return self
        counts = np.full(len(images), shape.items_per_class)
        copies = gather_rows([images], np.repeat(np.arange(len(images)), counts))
        names = [f"unlabelled/{index}" for index in range(len(images))]
        classes = ClassDataset.from_counts(copies, names, counts)
        dataset = join_domains([self.dataset, classes], [1 - fraction, fraction])
        return dataclasses.replace(self, dataset=dataset, warps_all=True)

    def weight_losses(
        self, key: jax.Array, compute_log_ratio: Partial, shape: BatchShape, mesh: Mesh
    ) -> tuple[Self, LossWeightSummary]:
        """See `TaskSource`. Each task's ratio is computed when the task is sampled."""
        compute_log_ratio = replicate(compute_log_ratio, mesh)
        sampler = EpisodeSampler(create_class_table(self.dataset))
        class_indices, log_ratios = _sample_log_ratios(key, sampler, compute_log_ratio, shape, mesh)
        log_mean = logsumexp(log_ratios) - np.log(len(log_ratios))
        weights = np.repeat(np.exp(log_ratios - log_mean), shape.ways)
        counts = np.bincount(np.ravel(class_indices), minlength=len(self.dataset))
        sums = np.bincount(np.ravel(class_indices), weights, minlength=len(self.dataset))
        class_weights = np.where(counts > 0, sums / np.maximum(counts, 1), 1)
        compute_weights = Partial(_compute_loss_weights, compute_log_ratio, log_mean)
        source = dataclasses.replace(self, compute_weights=compute_weights)
        return source, LossWeightSummary(np.asarray(log_ratios), class_weights)

    def sample_task_rows(self, key: jax.Array, count: int, shape: TaskShape) -> np.ndarray:
        """See `TaskSource`."""
        table = create_class_table(self.dataset)
        return sample_task_blocks(key, table, count, shape.ways, shape.items_per_class)

    def create_loader(
        self, key: jax.Array, shape: BatchShape, mesh: Mesh, spare_inputs: np.ndarray | None = None
    ) -> BatchLoader:
        """See `TaskSource`. Resident and streamed inputs give the same batches."""
        if self.warps_all:
            shape = dataclasses.replace(shape, augment_fraction=1.0)
        inputs = self.dataset.inputs
        table = create_class_table(self.dataset)
        sampler = replicate(
            EpisodeSampler(table, self.compute_weights, self.fixed_tasks, spare_inputs), mesh
        )
        resident_inputs = None
        if inputs.nbytes <= get_max_resident_bytes(mesh):
            # Flat rows, because a TPU pads a last axis of 3 channels to 128.
            resident_inputs = replicate(np.asarray(inputs).reshape(len(inputs), -1), mesh)

        def prefetch(steps: np.ndarray) -> Callable[[], Batch]:
            batches = sample_batch_indices(key, steps, sampler, shape, mesh)

            def load_batches() -> Batch:
                if resident_inputs is None:
                    selected = replicate(np.asarray(inputs[np.asarray(batches.inputs)]), mesh)
                else:
                    selected = _gather_inputs(resident_inputs, batches.inputs, inputs.shape[1:])
                spare = sampler.spare_inputs
                prepared = prepare_batch_inputs(key, steps, selected, spare, shape, mesh)
                return batches._replace(inputs=prepared)

            return load_batches

        values_per_step = shape.input_count * math.prod(inputs.shape[1:])
        return BatchLoader(prefetch, get_block_size(values_per_step, mesh))

    def create_evaluator(self, task_rows: np.ndarray, shots: int, mesh: Mesh) -> Evaluator:
        """See `TaskSource`. The score is the accuracy."""

        def compute_accuracies(predictor: Predictor, state: PredictorState) -> np.ndarray:
            inputs = self.dataset.inputs
            logits = compute_task_logits(predictor, state, inputs, task_rows, shots, mesh)
            return find_correct_queries(logits).mean((1, 2), dtype=np.float32)

        return compute_accuracies
