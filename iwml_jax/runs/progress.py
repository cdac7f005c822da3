"""The event that a run sends to its callbacks."""

import dataclasses
from collections.abc import Callable
from pathlib import Path


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProgressEvent:
    """Sent after each block of training steps, and after each validation.

    Attributes:
      run_name: such as `"iwml-1shot-seed0"`.
      directory: the run's directory, or None if the run is not persisted.
      stage: the name of the training stage, such as `"encoder"`.
      step: the number of steps taken in all stages so far.
      total_steps: the number of steps that the run takes unless it stops early.
      losses: the loss of each step since the previous event; empty after a validation.
      metric: `"accuracy"` or `"mse"`.
      validation_score: the metric on the validation tasks, or None after training steps.
    """

    run_name: str
    directory: Path | None
    stage: str
    step: int
    total_steps: int
    losses: tuple[float, ...]
    metric: str
    validation_score: float | None


type Callback = Callable[[ProgressEvent], None]
