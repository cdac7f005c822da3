"""The pipeline's own settings, grouped by the code that reads them."""

import dataclasses
from typing import Literal

import optax

from iwml_jax.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskSettings(Options):
    """The shape of a task."""

    ways: int = option(5, "Classes in a task.", minimum=2)
    queries: int = option(5, "Queries of each class, except in a shared pool.", minimum=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSettings(Options):
    """How data is read and split."""

    image_size: int = option(
        32, "Image height and width. A pretrained backbone has its own default.", minimum=1
    )
    channels: Literal[1, 3] = option(3, "Read images as greyscale or as RGB.")
    split: Literal["shift", "standard"] = option(
        "shift", "The experiment's shifted split, or the data set's published one."
    )
    unlabelled_classes: int = option(
        40, "Test classes that become unlabelled data in tieredImageNet's shift.", minimum=1
    )
    target_tasks: int = option(30, "Unlabelled tasks that an experiment samples.", minimum=1)
    flat_target: bool = option(False, "Ignore the grouping of the target into tasks.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class InnerLoopSettings(Options):
    """The inner loop of MAML and its variants."""

    inner_steps: int = option(1, "Inner steps.", minimum=1)
    test_inner_steps: int | None = option(
        None, "Inner steps in validation and testing, if different.", minimum=0
    )
    inner_learning_rate: float = option(
        0.1, "Inner step size. Unless an experiment sets it, it is 0.02 × ways.", above=0
    )
    transductive: bool = option(False, "Use the queries' own batch-norm statistics.")


def get_default_inner_learning_rate(ways: int) -> float:
    """Returns a step size proportional to `ways`, as a class has 1 / `ways` of the mean loss."""
    return ways / 50


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Options):
    """The outer optimiser. An optax `optimizer` replaces Adam and its settings."""

    steps: int = option(1500, "Total optimiser steps, including the encoder's.", minimum=1)
    learning_rate: float = option(3e-3, "Adam's peak learning rate.", above=0)
    schedule: Literal["cosine", "constant"] = option(
        "cosine", "Cosine warms up over a tenth of the steps, then decays to zero."
    )
    weight_decay: float = option(0.0, "Decoupled weight decay (AdamW).", minimum=0)
    optimizer: optax.GradientTransformation | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainingSettings(Options):
    """Classification among all source classes, before the episodes."""

    classification_share: float = option(
        0.0, "Fraction of the labelled steps that classifies all classes.", minimum=0, below=1
    )
    classification_size: int | None = option(
        None, "Size of that stage's crops of photos, if less than the images'.", minimum=1
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchSettings(Options):
    """The contents of a training batch."""

    augment: float = option(
        0.5, "Fraction of training images that is randomly warped.", minimum=0, maximum=1
    )
    batching: Literal["shared", "separate"] = option(
        "shared", "Whether a metric learner's tasks share one pool of inputs in each step."
    )
    tasks_per_step: int = option(4, "Separate tasks in a step.", minimum=1)
    micro_batch: int | None = option(
        None, "Separate tasks that a device processes at once, which bounds memory.", minimum=1
    )
    pool_classes: int = option(
        30, "Classes in a pool; at least the ways, and at most the smallest domain.", minimum=2
    )
    pool_ways: int | None = option(
        None, "Classes in each task of a pool, if more than the ways.", minimum=2
    )
    pool_queries: int = option(3, "Queries of each class in a pool.", minimum=1)
    pool_tasks: int = option(32, "Tasks sampled from each pool.", minimum=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValidationSettings(Options):
    """Model selection and early stopping."""

    validation_tasks: int = option(200, "Tasks that select the best model.", minimum=1)
    validate_every: int = option(250, "Steps between validations and checkpoints.", minimum=1)
    patience: int = option(
        10, "Stop after this many validations without improvement; 0 disables it.", minimum=0
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationSettings(Options):
    """Testing. Changing these re-evaluates a finished run without retraining it."""

    test_tasks: int = option(2000, "Tasks that the reported score is measured on.", minimum=2)
    test_queries: int | None = option(
        None, "Queries of each class in test tasks, if different.", minimum=1
    )
    compare: bool = option(
        True, "With a test set, also score a model without the target, and one without training."
    )


SETTING_GROUPS: dict[str, type[Options]] = {
    "task": TaskSettings,
    "data": DataSettings,
    "inner_loop": InnerLoopSettings,
    "optimizer": OptimizerSettings,
    "pretraining": PretrainingSettings,
    "batch": BatchSettings,
    "validation": ValidationSettings,
    "evaluation": EvaluationSettings,
}
