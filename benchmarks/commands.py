"""The times that users wait for on miniImageNet, apart from the training step."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np

from benchmarks.flags import BenchmarkFlags
from benchmarks.runs import run_on_split
from benchmarks.timing import Row, measure_medians, measure_seconds
from iwml_jax.datasets import imagenet
from iwml_jax.parallel.sharding import create_mesh
from iwml_jax.runs.config import RunConfig
from iwml_jax.training.class_source import ClassTaskSource
from iwml_jax.training.task_source import TaskShape


def _run_experiment(data: Path, *flags: str) -> float:
    """Runs the experiment, and returns the seconds from its launch to its first checkpoint."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "experiments.mini_imagenet", "--scale", "quick", *flags]
        command += ["--data", str(data), "--workdir", directory]
        start_time = time.time()
        subprocess.run(command, check=True, capture_output=True)
        checkpoints = Path(directory).rglob("_CHECKPOINT_METADATA")
        return min(path.stat().st_mtime for path in checkpoints) - start_time


def _measure_test_tasks(data: Path) -> Row:
    split = imagenet.create_published_split(imagenet.load(data, 32))
    trained = run_on_split(split, "protonet", RunConfig(backbone="conv4", steps=1)).load_model()
    predictor = trained.create_predictor()
    source = ClassTaskSource(split.test)
    mesh = create_mesh()

    def score_tasks() -> object:
        task_rows = source.sample_task_rows(jax.random.key(0), 10_000, TaskShape(5, 1, 15))
        return source.create_evaluator(task_rows, 1, mesh)(predictor, trained.state)

    def embed_images() -> object:
        rows = np.arange(len(split.test.inputs))
        return predictor.encode_items(trained.state, split.test.inputs, rows, mesh)

    times = measure_medians({"score": score_tasks, "embed": embed_images})
    reference = "embedding the test images once"
    return Row("10,000 ProtoNet test tasks", times["score"], times["embed"], reference)


def measure_rows(flags: BenchmarkFlags) -> Iterator[Row]:
    """A short run first fills the caches of images and compiled code."""
    if flags.data is None:
        print("Skipping the part commands, which needs --data.", file=sys.stderr)
        return
    yield _measure_test_tasks(flags.data)
    _run_experiment(flags.data, "--methods", "iwml", "protonet", "--steps", "40")
    start_seconds = _run_experiment(flags.data, "--methods", "iwml", "--steps", "2")
    yield Row("Second start, to the first step saved", start_seconds, 10, "the goal")
    weighted_seconds, unweighted_seconds = (
        measure_seconds(partial(_run_experiment, flags.data, "--methods", method))
        for method in ("iwml", "protonet")
    )
    yield Row("`iwml`, whole quick run", weighted_seconds, unweighted_seconds, "`protonet`")
