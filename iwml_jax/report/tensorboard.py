"""Writes TensorBoard scalars during training."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from iwml_jax.runs.progress import Callback, ProgressEvent

_MAX_POINT_COUNT = 1000  # per scalar and run
_FLUSH_INTERVAL_SECONDS = 5


class _ScalarWriter:
    """Writes one run's scalars, at most one point of each per window of steps."""

    def __init__(self, directory: Path, event: ProgressEvent) -> None:
        from tensorboardX import SummaryWriter  # slow to import

        self.directory = directory
        self._window_size = max(1, math.ceil(event.total_steps / _MAX_POINT_COUNT))
        self._losses: list[float] = []
        self._last_loss_step = 0
        self._last_validation_window = -1
        self._writer = SummaryWriter(
            str(directory / "tensorboard"),
            # After a resume, TensorBoard discards the points written since the checkpoint.
            purge_step=event.step - len(event.losses) + 1,
            flush_secs=_FLUSH_INTERVAL_SECONDS,
            # The default name has a resolution of one second, and an existing file is truncated.
            filename_suffix=f".{time.time_ns()}",
        )

    def _flush_losses(self) -> None:
        if self._losses:
            mean_loss = sum(self._losses) / len(self._losses)
            self._writer.add_scalar("loss", mean_loss, self._last_loss_step)
            self._losses.clear()

    def write(self, event: ProgressEvent) -> None:
        """Writes the mean loss of each completed window, and a window's first validation score."""
        first_step = event.step - len(event.losses) + 1
        for step, loss in enumerate(event.losses, first_step):
            self._losses.append(loss)
            self._last_loss_step = step
            if step % self._window_size == 0:
                self._flush_losses()
        window = math.ceil(event.step / self._window_size)
        if event.validation_score is not None and window != self._last_validation_window:
            self._writer.add_scalar("validation", event.validation_score, event.step)
            self._last_validation_window = window

    def close(self) -> None:
        """Writes the last, incomplete window and closes the event file."""
        self._flush_losses()
        self._writer.close()


@contextlib.contextmanager
def write_scalars() -> Iterator[Callback]:
    """Yields a callback that writes `loss` and `validation` to `event.directory / "tensorboard"`.

    Only the first host writes, and events without a directory are ignored.
    """
    writer: _ScalarWriter | None = None

    def on_progress(event: ProgressEvent) -> None:
        nonlocal writer
        has_scalars = len(event.losses) > 0 or event.validation_score is not None
        if event.directory is None or not has_scalars or jax.process_index() > 0:
            return
        if writer is None or writer.directory != event.directory:
            stack.close()
            writer = stack.enter_context(contextlib.closing(_ScalarWriter(event.directory, event)))
        writer.write(event)

    with contextlib.ExitStack() as stack:
        yield on_progress
