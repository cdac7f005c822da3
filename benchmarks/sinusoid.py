"""Sinusoid MAML for 70,000 steps. PyTorch's time is extrapolated from a sample of its steps."""

import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

from benchmarks import peer
from benchmarks.flags import BenchmarkFlags
from benchmarks.timing import Row, measure_medians
from experiments.sinusoid import EXPERIMENT
from iwml_jax.cli.experiment import create_grid, create_parser
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.grid import execute_grid

_SAMPLE_STEP_COUNT = 200
_ARGUMENTS = ["--scale", "paper", "--methods", "maml", "--test-tasks", "100"]


def _create_peer_steps(config: RunConfig, is_compiled: bool) -> Callable[[], object]:
    layers = [nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1)]
    model = nn.Sequential(*layers)
    task_count = config.batch.tasks_per_step
    step_size = config.inner_loop.inner_learning_rate
    compute_losses = torch.vmap(
        peer.create_func_maml_loss(model, 1, step_size, nn.functional.mse_loss)
    )

    def compute_loss() -> torch.Tensor:
        x = 10 * torch.rand(task_count, 20, 1) - 5
        amplitude, phase = torch.rand(2, task_count, 1, 1)
        y = (0.1 + 4.9 * amplitude) * torch.sin(x - math.pi * phase)
        return compute_losses(x[:, :10], y[:, :10], x[:, 10:], y[:, 10:]).mean()

    step = peer.create_step(
        model, torch.compile(compute_loss) if is_compiled else compute_loss, [()]
    )
    return lambda: [step() for _ in range(_SAMPLE_STEP_COUNT)]


def measure_rows(flags: BenchmarkFlags) -> Iterator[Row]:
    """Our time includes compilation, validation and checkpoints; PyTorch's has none of them."""
    _, grid = create_grid(EXPERIMENT, create_parser(EXPERIMENT, []).parse_args(_ARGUMENTS))
    with tempfile.TemporaryDirectory() as directory:
        (result,) = execute_grid(grid, Path(directory))
    times = measure_medians(
        {
            "vmap": _create_peer_steps(grid.config, is_compiled=False),
            "vmap, compiled": _create_peer_steps(grid.config, is_compiled=True),
        }
    )
    fastest = min(times, key=times.__getitem__)
    peer_seconds = times[fastest] * grid.config.optimizer.steps / _SAMPLE_STEP_COUNT
    seconds = result.record["train_seconds"]
    yield Row("Sinusoid MAML, 70,000 steps", seconds, peer_seconds, f"PyTorch ({fastest})")
