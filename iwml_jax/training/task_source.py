"""The interface through which the pipeline samples classification and regression tasks."""

import dataclasses
from collections.abc import Callable
from typing import Protocol, Self

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.evaluation.predictor import Predictor, PredictorState
from iwml_jax.training.episode_batches import BatchShape
from iwml_jax.training.loop import BatchLoader

# Returns a model's score on each of a fixed set of tasks.
type Evaluator = Callable[[Predictor, PredictorState], np.ndarray]


@dataclasses.dataclass(frozen=True)
class TaskShape:
    """The numbers of classes, and of support and query items a class. In regression, ways is 1."""

    ways: int
    shots: int
    queries: int

    @property
    def items_per_class(self) -> int:
        """The number of support and query items of one class."""
        return self.shots + self.queries


@dataclasses.dataclass(frozen=True)
class LossWeightSummary:
    """Statistics of the loss weights of training tasks.

    Attributes:
      log_weights: `[tasks]`, the unnormalised log weights of a sample of tasks.
      class_weights: `[classes]`, the mean normalised weight of the tasks that contain each class.
    """

    log_weights: np.ndarray
    class_weights: np.ndarray


class TaskSource(Protocol):
    """A distribution over tasks."""

    @property
    def dataset(self) -> ClassDataset:
        """The inputs, grouped by the units that have weights: classes, or regression tasks."""

    def replace_dataset(self, dataset: ClassDataset) -> Self:
        """Returns the source over `dataset`, such as a reweighted copy of its own."""

    def weight_losses(
        self, key: jax.Array, compute_log_ratio: Partial, shape: BatchShape, mesh: Mesh
    ) -> tuple[Self, LossWeightSummary]:
        """Returns the source with each task's loss weighted by a ratio, scaled to mean one.

        Args:
          key: for the sample of tasks that estimates the mean.
          compute_log_ratio: maps `[tasks, n]` rows of `dataset.inputs` to `[tasks]` log ratios.
          shape: the shape of a training batch.
          mesh: the devices.
        """

    def sample_task_rows(self, key: jax.Array, count: int, shape: TaskShape) -> np.ndarray:
        """Samples tasks as `[tasks, ways, items]` rows of `dataset.inputs`; at most `count`."""

    def create_loader(
        self, key: jax.Array, shape: BatchShape, mesh: Mesh, spare_inputs: np.ndarray | None = None
    ) -> BatchLoader:
        """Creates the loader of training batches, with spare items from any `spare_inputs`."""

    def create_evaluator(self, task_rows: np.ndarray, shots: int, mesh: Mesh) -> Evaluator:
        """Creates the function that scores a model on the tasks from `sample_task_rows`."""
