"""Runs one optimisation stage: steps, validation, early stopping and checkpoints.

The loop knows nothing of tasks. A batch is any pytree that the stage's step accepts.
"""

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from iwml_jax.errors import UserError
from iwml_jax.learners.base import Model
from iwml_jax.parallel.interrupts import defer_interrupts, get_stop_request
from iwml_jax.parallel.sharding import FULL_OPTIMIZATION, is_cpu_mesh, replicate
from iwml_jax.storage.formats import StoredLoopState, StoredModel, StoredTrainState
from iwml_jax.training import checkpoints
from iwml_jax.training.state import StepInfo, TrainState

type StepFunction = Callable[[TrainState, Any], tuple[TrainState, StepInfo]]
# Called with the step number, the losses since the last call, and any validation score.
type ProgressHandler = Callable[[int, np.ndarray, float | None], None]

# A block of steps amortises the call overhead, and is bounded for memory and progress reports.
_MAX_BLOCK_SIZE = 25
_MAX_BLOCK_VALUES_CPU = 2**23
_MAX_BLOCK_VALUES_ACCELERATOR = 2**28


class BatchLoader(NamedTuple):
    """Loads the batches of several steps at a time. A batch depends only on its step number.

    Attributes:
      prefetch: takes `block_size` step numbers and starts the device's part of the loading. It
        returns a function that does the host's part and returns the stacked batches.
      block_size: the number of steps in one compiled call.
    """

    prefetch: Callable[[np.ndarray], Callable[[], Any]]
    block_size: int


def get_block_size(values_per_step: int, mesh: Mesh) -> int:
    """Returns the `block_size` for batches of this many input values."""
    max_values = _MAX_BLOCK_VALUES_CPU if is_cpu_mesh(mesh) else _MAX_BLOCK_VALUES_ACCELERATOR
    return min(max(max_values // values_per_step, 1), _MAX_BLOCK_SIZE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage:
    """A sequence of optimisation steps.

    Attributes:
      step_fn: the pure function `(state, batch) -> (state, info)`.
      create_loader: called only if steps remain.
      step_count: the value of `state.step` at which the stage ends.
      validate: scores a model, where higher is better. Without it, the latest model is the best.
      validate_every: the number of steps between validations and checkpoints.
      patience: the number of validations without improvement that ends the stage; 0 disables it.
    """

    step_fn: StepFunction
    create_loader: Callable[[], BatchLoader]
    step_count: int
    validate: Callable[[Model], float] | None = None
    validate_every: int = 250
    patience: int = 0


class LoopState(NamedTuple):
    """The state of a stage, which a checkpoint holds.

    Attributes:
      state: the current training state.
      best_model: the latest model with the best validation score.
      best_score: that score.
      best_step: that model's step.
      stale_count: the number of validations since the score last improved.
      seconds: the elapsed time.
      history: `[step_count, 2]`, the loss and validation score of each step, or NaN.
    """

    state: TrainState
    best_model: Model
    best_score: float
    best_step: int
    stale_count: int
    seconds: float
    history: np.ndarray


def _convert_to_stored(loop: LoopState) -> StoredLoopState:
    state = loop.state
    return StoredLoopState(
        state=StoredTrainState(StoredModel(*state.model), state.optimizer, state.step),
        best=StoredModel(*loop.best_model),
        best_score=loop.best_score,
        best_step=loop.best_step,
        stale=loop.stale_count,
        seconds=loop.seconds,
        history=loop.history,
    )


def _convert_from_stored(stored: StoredLoopState, mesh: Mesh) -> LoopState:
    state = TrainState(Model(*stored.state.model), stored.state.optimizer, stored.state.step)
    return LoopState(
        state=replicate(state, mesh),
        best_model=replicate(Model(*stored.best), mesh),
        best_score=float(stored.best_score),
        best_step=int(stored.best_step),
        stale_count=int(stored.stale),
        seconds=float(stored.seconds),
        history=np.array(stored.history),
    )


# Several steps run in one call because, on a CPU, mapping a call's buffers costs as much as a step.
@functools.partial(jax.jit, static_argnums=0, compiler_options=FULL_OPTIMIZATION)
def run_steps(
    step_fn: StepFunction, state: TrainState, batches: Any, step_count: int
) -> tuple[TrainState, jax.Array]:
    """Takes a step on each of the first `step_count` stacked batches.

    Returns:
      The new state, and one loss for each batch. Losses after the first `step_count` are zero.
    """

    def run_step(index: int, carry: tuple[TrainState, jax.Array]) -> tuple[TrainState, jax.Array]:
        state, losses = carry
        state, info = step_fn(state, jax.tree.map(lambda leaf: leaf[index], batches))
        return state, losses.at[index].set(info.loss)

    block_size = len(jax.tree.leaves(batches)[0])
    return jax.lax.fori_loop(0, step_count, run_step, (state, jnp.zeros(block_size)))


def _create_divergence_error(subject: str, step: int) -> UserError:
    return UserError(
        f"The {subject} was not finite at step {step}. Lower `learning_rate` or "
        "`inner_learning_rate`."
    )


def _train_until(
    stage: Stage,
    loader: BatchLoader,
    state: TrainState,
    last_step: int,
    on_progress: ProgressHandler,
) -> tuple[TrainState, np.ndarray]:
    """Trains until `last_step` or a stop request, and returns the state and each step's loss."""

    def prefetch_block(start: int) -> Callable[[], Any]:
        return loader.prefetch(np.arange(start, start + loader.block_size, dtype=np.int32))

    first_step = int(state.step)
    loss_blocks = []
    batches = prefetch_block(first_step)()
    for start in range(first_step, last_step, loader.block_size):
        end = min(start + loader.block_size, last_step)
        load_next_block = prefetch_block(end) if end < last_step else None
        state, padded_losses = run_steps(stage.step_fn, state, batches, end - start)
        if load_next_block:
            batches = load_next_block()  # This overlaps with the steps on the device.
        losses = np.asarray(padded_losses)[: end - start]
        if not np.isfinite(losses).all():
            raise _create_divergence_error("loss", start + int(np.isfinite(losses).argmin()) + 1)
        loss_blocks.append(losses)
        on_progress(end, losses, None)
        if get_stop_request():
            break
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.device_get(state.model))):
        raise _create_divergence_error("model", int(state.step))
    return state, np.concatenate(loss_blocks)


def _validate_model(stage: Stage, loop: LoopState, on_progress: ProgressHandler) -> LoopState:
    step = int(loop.state.step)
    if stage.validate is None:
        return loop._replace(best_model=loop.state.model, best_step=step)
    score = stage.validate(loop.state.model)
    loop.history[step - 1, 1] = score
    on_progress(step, np.empty(0), score)
    loop = loop._replace(stale_count=0 if score > loop.best_score else loop.stale_count + 1)
    if score >= loop.best_score:
        loop = loop._replace(best_model=loop.state.model, best_score=score, best_step=step)
    return loop


def restore_loop_state(
    state: TrainState, step_count: int, mesh: Mesh, checkpoint_directory: Path | None
) -> LoopState:
    """Returns the latest checkpoint of a stage of `step_count` steps, or its start at `state`."""
    history = np.full((step_count, 2), np.nan, np.float32)
    loop = LoopState(state, state.model, -np.inf, 0, 0, 0.0, history)
    if checkpoint_directory is None:
        return loop
    stored = checkpoints.restore_checkpoint(checkpoint_directory, _convert_to_stored(loop))
    return _convert_from_stored(stored, mesh) if stored else loop


def run_stage(
    stage: Stage,
    state: TrainState,
    mesh: Mesh,
    checkpoint_directory: Path | None = None,
    on_progress: ProgressHandler = lambda *_: None,
) -> LoopState:
    """Trains until `stage.step_count`, or until the validation score stops improving.

    Args:
      stage: the stage to run.
      state: the initial state, unless `checkpoint_directory` holds a checkpoint.
      mesh: the devices.
      checkpoint_directory: where to save checkpoints and resume from, or None.
      on_progress: called after each block of steps and after each validation.
    """
    loop = restore_loop_state(state, stage.step_count, mesh, checkpoint_directory)
    start_time = time.perf_counter() - loop.seconds
    step = int(loop.state.step)
    loader = None
    while step < stage.step_count and not 0 < stage.patience <= loop.stale_count:
        loader = loader or stage.create_loader()
        next_multiple = (step // stage.validate_every + 1) * stage.validate_every
        validation_step = min(next_multiple, stage.step_count)
        with defer_interrupts():
            state, losses = _train_until(stage, loader, loop.state, validation_step, on_progress)
            loop.history[step : step + len(losses), 0] = losses
            step += len(losses)
            loop = loop._replace(state=state)
            if step == validation_step:
                loop = _validate_model(stage, loop, on_progress)
            loop = loop._replace(seconds=time.perf_counter() - start_time)
            if checkpoint_directory:
                checkpoints.save_checkpoint(checkpoint_directory, step, _convert_to_stored(loop))
        if reason := get_stop_request():
            raise reason
    return loop
