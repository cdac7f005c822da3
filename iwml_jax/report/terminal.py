"""Terminal output: the progress bar, the diagnosis and the table of results."""

import collections
import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

from iwml_jax.report.comparison import load_columns
from iwml_jax.report.diagnosis import format_diagnosis_lines
from iwml_jax.report.formats import format_text
from iwml_jax.report.records import METRICS, Result
from iwml_jax.report.tables import create_comparison_table, create_run_table
from iwml_jax.report.verdict import create_effect_table, format_verdict
from iwml_jax.runs.progress import Callback, ProgressEvent

_LOSS_WINDOW = 50  # the number of steps that the displayed loss is averaged over
_LOG_INTERVAL_SECONDS = 30.0  # between progress lines when stderr is not a terminal


def format_diagnosis(name: str, result: Result) -> str:
    """Formats the record's diagnosis, indented under the heading `name`."""
    return "\n  ".join([name, *format_diagnosis_lines(result)])


def format_results(results: Sequence[Result], directory: Path) -> str:
    """Formats the table of results with its caption, and ends with the verdict.

    With one seed the table has a row per run. With several it is the comparison of `table.md`.

    Args:
      results: at least one record. Rows appear in this order.
      directory: the output directory, which the records' `scores` paths are relative to.
    """
    columns = load_columns(results, directory)
    if len({result["seed"] for result in results}) == 1:
        tables = [create_run_table(results)]
    else:
        tables = [create_comparison_table(columns, emphasis="An asterisk")]
    if effect_table := create_effect_table(columns):
        tables.append(effect_table)
    texts = [format_text(table.rows, table.caption) for table in tables]
    return "\n".join([*texts, format_verdict(columns)])


class _RunDisplay:
    """The progress of one run: a bar on a terminal, and periodic lines on any other stream."""

    def __init__(self, event: ProgressEvent) -> None:
        self.run_name = event.run_name
        self._losses: collections.deque[float] = collections.deque(maxlen=_LOSS_WINDOW)
        self._stage = event.stage
        self._validation_text = ""
        self._pending_line = ""
        self._last_log_time = time.monotonic()
        console = Console(stderr=True)
        self._is_interactive = console.is_interactive
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.fields[scores]}", markup=False),
            console=console,
            refresh_per_second=2,
            # rich redirects stdout to `console`, which would take text away from a pipe or file.
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._progress.add_task(
            event.run_name, total=event.total_steps, completed=event.step, scores=""
        )
        if self._is_interactive:
            self._progress.start()

    def _update_scores(self, event: ProgressEvent) -> str:
        """Records the event's scores, and formats the latest loss and validation score."""
        if event.stage != self._stage:  # each stage has its own objective
            self._stage = event.stage
            self._losses.clear()
        self._losses.extend(event.losses)
        if event.validation_score is not None:
            score = METRICS[event.metric].format_value(event.validation_score)
            self._validation_text = f"validation {score}{'%' if event.metric == 'accuracy' else ''}"
        loss_text = f"loss {sum(self._losses) / len(self._losses):.3f}" if self._losses else ""
        return ", ".join(filter(None, [loss_text, self._validation_text]))

    def _flush_line(self) -> None:
        if self._pending_line:
            print(self._pending_line, file=sys.stderr, flush=True)
        self._pending_line = ""
        self._last_log_time = time.monotonic()

    def update(self, event: ProgressEvent) -> None:
        """Displays the event's step and scores."""
        scores = self._update_scores(event)
        if self._is_interactive:
            self._progress.update(
                self._task, completed=event.step, total=event.total_steps, scores=scores
            )
            return
        step_text = f"{event.run_name}: step {event.step:,} of {event.total_steps:,}"
        self._pending_line = ", ".join(filter(None, [step_text, scores]))
        if time.monotonic() - self._last_log_time >= _LOG_INTERVAL_SECONDS:
            self._flush_line()

    def close(self) -> None:
        """Leaves the final state on stderr."""
        if self._is_interactive:
            self._progress.stop()
        self._flush_line()


@contextlib.contextmanager
def show_progress() -> Iterator[Callback]:
    """Yields a callback that shows each run's step, loss and validation score on stderr.

    Only the first host prints, and a run that sends no event prints nothing.
    """
    display: _RunDisplay | None = None

    def on_progress(event: ProgressEvent) -> None:
        nonlocal display
        if jax.process_index() > 0:
            return
        if display is None or display.run_name != event.run_name:
            stack.close()
            display = stack.enter_context(contextlib.closing(_RunDisplay(event)))
        display.update(event)

    with contextlib.ExitStack() as stack:
        yield on_progress
