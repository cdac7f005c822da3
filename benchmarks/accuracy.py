"""Time to a fixed 1-shot test accuracy on a standard split, including compilation.

Each implementation trains from scratch with a step count that doubles until it passes the
threshold. The time is interpolated between its last two runs.
"""

import functools
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional

from benchmarks import peer
from benchmarks.flags import BenchmarkFlags
from benchmarks.runs import run_on_split
from benchmarks.timing import Row
from iwml_jax.data.splits import Split
from iwml_jax.datasets import imagenet, omniglot
from iwml_jax.parallel.compiler import lower_cpu_optimization
from iwml_jax.parallel.sharding import create_mesh
from iwml_jax.runs.config import RunConfig
from iwml_jax.training.class_source import ClassTaskSource
from iwml_jax.training.task_source import TaskShape

type Attempt = Callable[[int], tuple[float, float]]  # a step count to seconds and accuracy

_QUERIES = 5
_TIMEOUT_SECONDS = 1800


def _train_with_jax(
    split: Split, config: RunConfig, test_rows: np.ndarray, step_count: int
) -> tuple[float, float]:
    jax.clear_caches()
    result = run_on_split(
        split, "protonet", config.replace(steps=step_count, validate_every=step_count)
    )
    trained = result.load_model()
    evaluate = ClassTaskSource(split.test).create_evaluator(test_rows, 1, create_mesh())
    accuracy = evaluate(trained.create_predictor(), trained.state).mean()
    return result.record["train_seconds"], float(accuracy)


def _convert_images(images: np.ndarray) -> torch.Tensor:
    return torch.tensor(images, device=peer.DEVICE).permute(0, 3, 1, 2) / 255  # channels last


def _compute_logits(features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the query logits and labels of `[tasks, ways, items, d]` features."""
    task_count, ways, item_count, width = features.shape
    logits = peer.compute_protonet_logits(features[:, :, 0], features[:, :, 1:].flatten(1, 2), ways)
    labels = (
        torch.arange(ways, device=peer.DEVICE).repeat_interleave(item_count - 1).repeat(task_count)
    )
    return logits.flatten(0, 1) / math.sqrt(width), labels


def _train_with_pytorch(
    split: Split, config: RunConfig, test_rows: np.ndarray, step_count: int
) -> tuple[float, float]:
    start_time = time.perf_counter()
    rng = np.random.default_rng(0)
    source = split.train
    starts = source.starts
    ways = config.task.ways
    learning_rate = config.optimizer.learning_rate
    torch.manual_seed(0)
    model = peer.create_conv4(
        source.inputs.shape[-1], config.backbone.options["filters"], track_statistics=True
    )
    model.to(peer.DEVICE, memory_format=torch.channels_last)
    adam = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(adam, learning_rate, step_count, pct_start=0.1)
    batch = config.batch
    is_shared = batch.batching == "shared"
    class_count = batch.pool_classes if is_shared else ways
    item_count = 1 + (batch.pool_queries if is_shared else _QUERIES)
    for _ in range(step_count):
        adam.zero_grad()
        classes = rng.choice(len(source), class_count, replace=False)
        rows = [starts[c] + rng.choice(source.counts[c], item_count, False) for c in classes]
        features = model(_convert_images(source.inputs[np.ravel(rows)]))
        tasks = features.view(1, class_count, item_count, -1)
        if is_shared:
            task_classes = torch.rand(batch.pool_tasks, class_count).argsort(1)[:, :ways, None]
            task_items = torch.rand(batch.pool_tasks, ways, item_count).argsort(2)
            tasks = tasks[0, task_classes, task_items]
        functional.cross_entropy(*_compute_logits(tasks)).backward()
        adam.step()
        scheduler.step()
    seconds = time.perf_counter() - start_time
    with torch.no_grad():
        batches = _convert_images(split.test.inputs[:]).split(256)
        features = torch.cat([model.eval()(batch) for batch in batches])
        logits, labels = _compute_logits(features[torch.tensor(test_rows).long()])
    return seconds, (logits.argmax(1) == labels).float().mean().item()


def _measure_time_to_accuracy(
    threshold: float, attempt: Attempt, step_count: int, timeout: float
) -> tuple[float, bool]:
    """Returns the time, and whether `threshold` was reached before a run exceeded `timeout`."""
    times, accuracies = [0.0], [0.0]
    while accuracies[-1] < threshold and times[-1] < timeout:
        seconds, accuracy = attempt(step_count)
        print(f"  {accuracy:.1%} in {seconds:.1f} s", file=sys.stderr, flush=True)
        times.append(seconds)
        accuracies.append(accuracy)
        step_count *= 2
    log_seconds = np.interp(threshold, accuracies[1:][-2:], np.log(times[1:][-2:]))
    return math.exp(log_seconds), accuracies[-1] >= threshold


def _compare_training(name: str, split: Split, config: RunConfig, threshold: float) -> Row:
    ways = config.task.ways
    test_source = ClassTaskSource(split.test)
    test_rows = test_source.sample_task_rows(jax.random.key(0), 1000, TaskShape(ways, 1, _QUERIES))
    workload = f"{name} to {threshold:.0%}"

    def measure(
        train: Callable, step_count: int, timeout: float, **settings: Any
    ) -> tuple[float, bool]:
        attempt = functools.partial(train, split, config.replace(**settings), test_rows)
        return _measure_time_to_accuracy(threshold, attempt, step_count, timeout)

    seconds, is_reached = measure(_train_with_jax, 200, _TIMEOUT_SECONDS)
    if not is_reached:
        raise AssertionError(f"iwml_jax did not train {workload}.")
    best_seconds, best_form = 3 * seconds, "threshold not reached"
    for batching, rate in (("shared", 3e-3), ("separate", 3e-3), ("separate", 1e-2)):
        step_count = 100 if batching == "shared" else 2000 // ways
        peer_seconds, is_reached = measure(
            _train_with_pytorch, step_count, best_seconds, batching=batching, learning_rate=rate
        )
        if is_reached and peer_seconds < best_seconds:
            form = "shared pool" if batching == "shared" else "one task a step"
            best_seconds, best_form = peer_seconds, f"{form}, rate {rate}"
    return Row(workload, seconds, best_seconds, f"PyTorch ({best_form})")


def measure_rows(flags: BenchmarkFlags) -> Iterator[Row]:
    """Neither implementation augments, which lowers accuracy in runs this short."""
    lower_cpu_optimization()
    jax.config.update("jax_enable_compilation_cache", False)
    config = RunConfig(backbone="conv4", augment=0.0, validation_tasks=2, compare=False)
    if not (flags.omniglot or flags.data):
        print("Skipping the part accuracy, which needs --data or --omniglot.", file=sys.stderr)
    if flags.omniglot:
        split = omniglot.create_published_split(omniglot.load(flags.omniglot, 28))
        omniglot_config = config.replace(ways=20, pool_classes=40, pool_queries=2)
        yield _compare_training("Omniglot 20-way", split, omniglot_config, 0.85)
        if flags.high_accuracy:
            wide_config = omniglot_config.replace(filters=64, pool_classes=60)
            yield _compare_training("Omniglot 20-way", split, wide_config, 0.95)
    if flags.data:
        split = imagenet.create_published_split(imagenet.load(flags.data, 32))
        for threshold in (0.35, 0.4) if flags.high_accuracy else (0.35,):
            yield _compare_training("miniImageNet 5-way at 32×32", split, config, threshold)
