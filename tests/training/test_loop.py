"""The loop and its checkpoints, on a stage that has no tasks."""

import os
import resource
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from iwml_jax.errors import UserError
from iwml_jax.learners.base import Model
from iwml_jax.parallel import compiler
from iwml_jax.parallel.interrupts import SignalInterrupt, handle_signals
from iwml_jax.parallel.sharding import create_mesh
from iwml_jax.training.loop import BatchLoader, Stage, run_stage
from iwml_jax.training.state import StepInfo, TrainState
from tests.support.processes import list_checkpoint_steps

PARAMS = np.random.default_rng(0).random(4096, np.float32)


def add_batch(state, batch):
    """Adds the batch, a scalar, to the parameters. It is also the loss."""
    model = state.model._replace(params=state.model.params + batch)
    return state._replace(model=model, step=state.step + 1), StepInfo(batch)


def run(directory=None, on_progress=lambda *_: None, params=PARAMS, nan_step=None, **options):
    def prefetch(steps):
        return lambda: np.where(steps == nan_step, np.nan, steps).astype(np.float32)

    options = {"step_count": 30, "validate_every": 10} | options
    stage = Stage(step_fn=add_batch, create_loader=lambda: BatchLoader(prefetch, 4), **options)
    state = TrainState(Model(jnp.asarray(params), {}), (), jnp.int32(0))
    return run_stage(stage, state, create_mesh(), directory, on_progress)


def assert_complete(loop):
    np.testing.assert_array_equal(loop.history[:, 0], np.arange(30))
    np.testing.assert_allclose(loop.best_model.params, PARAMS + sum(range(30)), atol=1e-3)


@pytest.mark.parametrize(
    ("scores", "last_step", "best_step"),
    [([0.3, 0.6, 0.5, 0.4, 0.9], 20, 10), ([0.3, 1.0, 1.0, 1.0, 1.0], 20, 20)],
)
def test_only_an_improvement_resets_early_stopping(scores, last_step, best_step):
    remaining_scores = iter(scores)
    loop = run(validate=lambda model: next(remaining_scores), validate_every=5, patience=2)
    assert (loop.state.step, loop.best_step) == (last_step, best_step)
    np.testing.assert_allclose(loop.best_model.params, PARAMS + sum(range(best_step)), atol=1e-3)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_the_current_step(tmp_path, signal_number):
    with handle_signals(), pytest.raises(SignalInterrupt, match=str(int(signal_number))):
        run(tmp_path, lambda step, *_: step == 14 and signal.raise_signal(signal_number))
    assert list_checkpoint_steps(tmp_path) == [10, 14]
    assert_complete(run(tmp_path))


@pytest.mark.parametrize("corruption", ["truncated", "missing", "flipped"])
def test_corrupt_checkpoint_falls_back_to_the_previous_one(tmp_path, caplog, corruption):
    run(tmp_path)
    files = [path for path in (tmp_path / "30").rglob("*") if path.is_file()]
    largest = max(files, key=lambda path: path.stat().st_size)
    content = np.fromfile(largest, np.uint8)
    content[::1001] ^= 1
    largest.unlink()
    if corruption != "missing":
        content[: None if corruption == "flipped" else 100].tofile(largest)
    assert_complete(run(tmp_path))
    assert "30 is corrupt. Resuming from step 20." in caplog.text


def test_other_restore_failures_keep_the_checkpoints(tmp_path, monkeypatch):
    def deny_access(path):
        raise PermissionError(f"Permission denied: {path}")

    run(tmp_path)
    with pytest.raises(UserError, match=r"different model .* \(4096,\), and this run has \(3,\)"):
        run(tmp_path, params=PARAMS[:3])
    monkeypatch.setattr(Path, "read_bytes", deny_access)
    with pytest.raises(PermissionError):
        run(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["20", "30"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_full_disk_keeps_the_previous_checkpoint(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(step, *_):
        if step == 20:
            resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))

    try:
        with pytest.raises(UserError, match=r"disk full\? The same command resumes from step 10"):
            run(tmp_path, limit_file_size)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["10"]
    assert_complete(run(tmp_path))


def test_divergence_overwrites_no_checkpoint(tmp_path):
    with pytest.raises(UserError, match="loss was not finite at step 23"):
        run(tmp_path, nan_step=22)
    assert list_checkpoint_steps(tmp_path) == [10, 20]


@pytest.mark.parametrize(("map_count", "expected_traces"), [(100, 1), (60_000, 2)])
def test_compiled_code_is_released_near_the_memory_map_limit(
    monkeypatch, map_count, expected_traces
):
    traces = []
    function = jax.jit(lambda x: traces.append(1) or x)
    monkeypatch.setattr(compiler, "count_memory_maps", lambda: map_count)
    monkeypatch.setattr(jax, "clear_caches", function.clear_cache)  # Other tests keep their code.
    function(1.0)
    compiler.release_compiled_code()
    function(1.0)
    assert len(traces) == expected_traces
