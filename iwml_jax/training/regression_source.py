"""Regression tasks that are sampled from a finite set."""

import dataclasses
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.sharding import Mesh
from jax.tree_util import Partial

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.regression import RegressionTasks
from iwml_jax.data.task import Task
from iwml_jax.evaluation.metrics import compute_task_errors, predict_task_values
from iwml_jax.evaluation.predictor import Predictor, PredictorState
from iwml_jax.parallel.sharding import replicate
from iwml_jax.training.episode_batches import BatchShape, map_tasks
from iwml_jax.training.loop import BatchLoader
from iwml_jax.training.state import Batch, separate_tasks
from iwml_jax.training.task_source import Evaluator, LossWeightSummary, TaskShape

_MAX_BLOCK_SIZE = 250
_MAX_BLOCK_VALUES = 2**23


class _DeviceTasks(NamedTuple):
    inputs: jax.Array  # [tasks × points, ...]
    values: jax.Array  # [tasks × points, outputs]
    cumulative_probabilities: jax.Array  # [tasks]
    loss_weights: jax.Array  # [tasks]


def _gather_tasks[Array: (np.ndarray, jax.Array)](
    inputs: Array, values: Array, rows: Array, shots: int
) -> Task:
    """Returns the stacked tasks whose support is the first `shots` of `[tasks, items]` rows."""
    support_rows = rows[:, :shots]
    query_rows = rows[:, shots:]
    return Task(inputs[support_rows], values[support_rows], inputs[query_rows], values[query_rows])


@partial(jax.jit, static_argnames="shape")
def _sample_batches(
    key: jax.Array, steps: jax.Array, source: _DeviceTasks, shape: BatchShape
) -> Batch:
    point_count = len(source.inputs) // len(source.loss_weights)
    cumulative = source.cumulative_probabilities

    def sample_batch(step: jax.Array) -> Batch:
        sampling_key, loss_key = jax.random.split(jax.random.fold_in(key, step))
        task_draws, offset_draws = jax.random.uniform(sampling_key, (2, shape.task_count))
        task_indices = jnp.searchsorted(cumulative, task_draws * cumulative[-1])
        # The points are stored in random order, so a random cyclic window is a random subset.
        offsets = (offset_draws * point_count).astype(int)
        points = (offsets[:, None] + jnp.arange(shape.items_per_class)) % point_count
        rows = task_indices[:, None] * point_count + points
        tasks = _gather_tasks(source.inputs, source.values, rows, shape.shots)
        tasks = tasks._replace(key=jax.random.split(loss_key, shape.task_count))
        return separate_tasks(tasks, source.loss_weights[task_indices])

    return jax.vmap(sample_batch)(steps)


@dataclasses.dataclass(frozen=True)
class RegressionTaskSource:
    """A `TaskSource` in which each class of `dataset` is one regression task.

    Attributes:
      dataset: the inputs, with the same number of points in each task, in random order.
      values: `[rows, outputs]`, the regression target of each row of `dataset.inputs`.
      loss_weights: `[tasks]`, the weight of each task's loss.
    """

    dataset: ClassDataset
    values: np.ndarray
    loss_weights: np.ndarray

    @classmethod
    def from_tasks(cls, tasks: RegressionTasks, task_ids: np.ndarray | None = None) -> Self:
        """Creates a source of equally likely tasks, which are named by `task_ids` or by index."""
        task_count, point_count, *input_shape = tasks.inputs.shape
        names = [f"task {i}" for i in (range(task_count) if task_ids is None else task_ids)]
        inputs = tasks.inputs.reshape(-1, *input_shape)
        dataset = ClassDataset.from_counts(inputs, names, np.full(task_count, point_count))
        return cls(dataset, tasks.values.reshape(len(inputs), -1), np.ones(task_count, np.float32))

    def replace_dataset(self, dataset: ClassDataset) -> Self:
        """See `TaskSource`."""
        return dataclasses.replace(self, dataset=dataset)

    def weight_losses(
        self, key: jax.Array, compute_log_ratio: Partial, shape: BatchShape, mesh: Mesh
    ) -> tuple[Self, LossWeightSummary]:
        """See `TaskSource`. The ratios of all tasks are computed once."""
        rows = self.dataset.starts[:, None] + np.arange(shape.items_per_class)
        arguments = replicate((compute_log_ratio, rows), mesh)
        log_ratios = np.asarray(jax.jit(map_tasks, static_argnums=2)(*arguments, mesh))
        weights = len(log_ratios) * scipy.special.softmax(log_ratios)
        source = dataclasses.replace(self, loss_weights=weights)
        return source, LossWeightSummary(log_ratios, weights)

    def sample_task_rows(self, key: jax.Array, count: int, shape: TaskShape) -> np.ndarray:
        """See `TaskSource`. Equally likely tasks are each used at most once."""
        task_indices = np.arange(min(count, len(self.dataset)))
        is_weighted = bool(np.ptp(self.dataset.frequencies))
        if is_weighted or count < len(self.dataset):
            rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
            task_indices = rng.choice(
                len(self.dataset), count, replace=is_weighted, p=self.dataset.probabilities
            )
        return self.dataset.starts[task_indices, None, None] + np.arange(shape.items_per_class)

    def gather_tasks(self, task_rows: np.ndarray, shots: int) -> Task:
        """Returns the stacked tasks for the output of `sample_task_rows`."""
        return _gather_tasks(np.asarray(self.dataset.inputs), self.values, task_rows[:, 0], shots)

    def create_loader(
        self, key: jax.Array, shape: BatchShape, mesh: Mesh, spare_inputs: np.ndarray | None = None
    ) -> BatchLoader:
        """See `TaskSource`. Regression tasks have no spare items."""
        inputs = np.asarray(self.dataset.inputs)
        cumulative = np.cumsum(self.dataset.probabilities).astype(np.float32)
        tasks = _DeviceTasks(*replicate((inputs, self.values, cumulative, self.loss_weights), mesh))
        values_per_step = shape.input_count * inputs[0].size
        block_size = min(max(_MAX_BLOCK_VALUES // values_per_step, 1), _MAX_BLOCK_SIZE)
        return BatchLoader(
            lambda steps: partial(_sample_batches, key, steps, tasks, shape), block_size
        )

    def create_evaluator(self, task_rows: np.ndarray, shots: int, mesh: Mesh) -> Evaluator:
        """See `TaskSource`. The score is the mean squared error."""
        tasks = self.gather_tasks(task_rows, shots)

        def compute_errors(predictor: Predictor, state: PredictorState) -> np.ndarray:
            predictions = predict_task_values(predictor.learner, state.model, tasks)
            return compute_task_errors(predictions, tasks)

        return compute_errors
