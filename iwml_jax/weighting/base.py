"""The interface of a weighting, its inputs and its result."""

import abc
import dataclasses

import jax
import numpy as np
import scipy
from jax.sharding import Mesh
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from iwml_jax.data.unlabelled import UnlabelledSet
from iwml_jax.errors import UserError
from iwml_jax.importance.tasks import TaskSet
from iwml_jax.options import Options
from iwml_jax.training.episode_batches import BatchShape
from iwml_jax.training.task_source import TaskShape, TaskSource
from iwml_jax.weighting.encoder import Encoder


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightingResult:
    """The weighted sources that training and validation sample from.

    Attributes:
      train_sources: one source for each model to train; usually one.
      validation: the source of validation tasks.
      class_weights: the weight of each training class, for reports.
      validation_weights: the weight of each validation class, if they have weights.
      ess: the effective sample size (Σw)² / (n Σw²).
      ess_over: what w ranges over, `"tasks"` or `"classes"`.
      self_supervised_fraction: the fraction of the remaining steps that trains on target images.
      use_target_statistics: whether the final model takes batch-norm statistics from the target.
    """

    train_sources: tuple[TaskSource, ...]
    validation: TaskSource
    class_weights: np.ndarray | None = None
    validation_weights: np.ndarray | None = None
    ess: float = 1.0
    ess_over: str = "tasks"
    self_supervised_fraction: float = 0.0
    use_target_statistics: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightingInputs:
    """The data that weights are estimated from. In regression, read "task" for "class".

    Attributes:
      key: a PRNG key.
      encoder: maps inputs to features.
      train: the unweighted source of training tasks.
      validation: the unweighted source of validation tasks.
      target: the unlabelled target inputs.
      has_images: whether the inputs are images, which can be augmented.
      task_shape: the shape of a separate task.
      batch_shape: the shape of a training batch.
      mesh: the devices.
    """

    key: jax.Array
    encoder: Encoder
    train: TaskSource
    validation: TaskSource
    target: UnlabelledSet
    has_images: bool
    task_shape: TaskShape
    batch_shape: BatchShape
    mesh: Mesh

    def embed_classes(self) -> TaskSet:
        """Embeds a sample of each training class, then of each validation class.

        Returns:
          `features` of shape `[classes, items, d]`, and a `mask` that is false for padding.
        """
        return self.encoder.embed_classes(self.train.dataset, self.validation.dataset)

    def embed_target(self) -> np.ndarray:
        """Returns the `[m, d]` features of the unlabelled target inputs."""
        return self.encoder.embed_rows(self.target.inputs)

    def reweight_classes(self, weights: ArrayLike) -> WeightingResult:
        """Samples classes in proportion to `weights`, given in the order of `embed_classes`."""
        train, validation = self.train.dataset, self.validation.dataset
        weights = np.asarray(weights, np.float64)
        expected_shape = (len(train) + len(validation),)
        if weights.shape != expected_shape:
            raise UserError(f"`weights` must have shape {expected_shape}, not {weights.shape}.")
        if not (np.isfinite(weights) & (weights >= 0)).all() or not weights[: len(train)].any():
            raise UserError("`weights` must be finite and non-negative, with a positive sum.")
        weights = weights / (train.probabilities @ weights[: len(train)])
        train_weights, validation_weights = np.split(weights, [len(train)])
        if validation_weights.any():
            validation = validation.reweight(validation_weights)
        return WeightingResult(
            train_sources=(self.train.replace_dataset(train.reweight(train_weights)),),
            validation=self.validation.replace_dataset(validation),
            class_weights=train_weights,
            validation_weights=validation_weights,
            ess=min(float(1 / (train.probabilities @ train_weights**2)), 1.0),
            ess_over="classes",
        )

    def reweight_losses(self, compute_log_ratio: Partial) -> WeightingResult:
        """Multiplies each task's loss by a ratio, scaled to mean one (the paper's Z).

        Args:
          compute_log_ratio: a `jax.tree_util.Partial` that maps `[tasks, n]` rows of
            `train.dataset.inputs` to `[tasks]` log ratios.
        """
        key = jax.random.fold_in(self.key, 1)
        train, summary = self.train.weight_losses(
            key, compute_log_ratio, self.batch_shape, self.mesh
        )
        probabilities = scipy.special.softmax(summary.log_weights)
        return WeightingResult(
            train_sources=(train,),
            validation=self.validation,
            class_weights=summary.class_weights,
            ess=float(1 / np.square(probabilities).sum() / len(probabilities)),
        )


@dataclasses.dataclass(frozen=True)
class EncoderPlan:
    """How the encoder is trained before the weights are estimated.

    Attributes:
      step_fraction: the fraction of the run's steps that trains it.
      learner: the learner of a separate encoder, after which the method's learner starts afresh.
        With None, the method's learner trains it without weights, and continues afterwards.
    """

    step_fraction: float = 0.05
    learner: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weighting(Options, abc.ABC):
    """Base class of weightings. A subclass is a frozen dataclass whose fields are its options."""

    @property
    def encoder_plan(self) -> EncoderPlan:
        """How to train the encoder."""
        return EncoderPlan()

    @property
    def model_count(self) -> int:
        """The number of `train_sources` that `estimate` returns."""
        return 1

    def validate(self, train: TaskSource, target: UnlabelledSet) -> None:
        """Raises `UserError`, before any training, if the weighting cannot use this data."""

    @abc.abstractmethod
    def estimate(self, inputs: WeightingInputs) -> WeightingResult:
        """Estimates the weights, usually as `inputs.reweight_classes(weights)`."""
