"""The IWML paper's miniImageNet workloads on an accelerator. Without data, pixels are random."""

import dataclasses
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.first_layers import compare_first_layers
from benchmarks.flags import BenchmarkFlags
from benchmarks.jax_step import StepShape
from benchmarks.runs import run_on_split
from benchmarks.timing import Row
from experiments.mini_imagenet import EXPERIMENT
from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.splits import Split
from iwml_jax.datasets import imagenet
from iwml_jax.datasets.paper_shift import create_paper_split
from iwml_jax.runs.api import get_default_precision
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.learners import LEARNERS
from iwml_jax.runs.registries import WEIGHTINGS

_PAPER_CONFIG = EXPERIMENT.apply_defaults(RunConfig(), "paper")
_GOAL_SECONDS = 120
CHECK_CONFIG = RunConfig(
    backbone="conv4",
    image_size=16,
    filters=8,
    steps=4,
    test_tasks=20,
    validation_tasks=20,
    compare=False,
).with_defaults(atu_pretraining_steps=2, wml_candidates=50)


def create_random_split(image_size: int, images_per_class: int) -> Split:
    """Creates 100 classes of random pixels, split in the proportions of the paper's split."""
    shape = (100 * images_per_class, image_size, image_size, 3)
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    classes = ClassDataset.from_counts(pixels, list(map(str, range(100))), [images_per_class] * 100)
    return Split(*map(classes.select, np.split(np.arange(100), [45, 64, 82])))


def _load_split(data: Path | None) -> Split:
    image_size = _PAPER_CONFIG.data.image_size
    if data is None:
        return create_random_split(image_size, images_per_class=600)
    classes = imagenet.load(data, image_size)
    split, _ = create_paper_split(classes, 0, _PAPER_CONFIG.task.ways, min_cluster_size=15)
    return split


def measure_paper_run(split: Split, config: RunConfig) -> Row:
    """Times the training of `iwml-paper`, including compilation, validation and the weights."""
    config = config.replace(precision=get_default_precision(), patience=0)
    record = run_on_split(split, "iwml-paper", config).record
    print(f"Accuracy: {record['accuracy']:.1%}", file=sys.stderr)
    workload = f"`iwml-paper` at paper scale, {record['training_images']:,} images"
    return Row(workload, record["train_seconds"], _GOAL_SECONDS, "the goal")


def create_step_shape(config: RunConfig) -> StepShape:
    """Returns the ProtoNet step that `config` describes."""
    size = config.data.image_size
    return StepShape(
        name=f"{size}×{size} {config.task.ways}-way",
        image_size=size,
        channels=3,
        ways=config.task.ways,
        queries=config.task.queries,
        task_count=config.batch.tasks_per_step,
        filters=config.backbone.options["filters"],
        uses_bfloat16=get_default_precision() == "bfloat16",
    )


def check_methods(methods: Iterable[str], config: RunConfig) -> None:
    """Takes a few steps of each method. A run raises an error if its loss is not finite."""
    split = create_random_split(config.data.image_size, images_per_class=20)
    for method in methods:
        run_on_split(split, method, config.replace(precision=get_default_precision()))
        print(f"{method} trains.", file=sys.stderr, flush=True)


def measure_rows(flags: BenchmarkFlags) -> Iterator[Row]:
    """Times the paper's whole run and its steps, and then checks every method."""
    from benchmarks import steps  # It imports PyTorch, which the tests do not have.

    yield measure_paper_run(_load_split(flags.data), _PAPER_CONFIG)
    shape = create_step_shape(_PAPER_CONFIG)
    for inner_steps in (0, 1):
        yield steps.compare_step(dataclasses.replace(shape, inner_steps=inner_steps))
    yield from compare_first_layers(shape)
    check_methods([*LEARNERS.names, *WEIGHTINGS.names], CHECK_CONFIG)
