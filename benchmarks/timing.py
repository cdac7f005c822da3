"""Times contenders in turn, so that a machine's drift affects all of them equally."""

import dataclasses
import statistics
import time
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Row:
    """One comparison.

    Attributes:
      workload: what was timed.
      seconds: the time of iwml_jax.
      reference_seconds: the time of the reference.
      reference: what the reference is.
    """

    workload: str
    seconds: float
    reference_seconds: float
    reference: str

    def format_cells(self) -> list[str]:
        """Formats the table row. A ratio above one means that iwml_jax is faster."""
        times = [
            f"{t:.3g}" if t < 100 else f"{t:,.0f}" for t in (self.seconds, self.reference_seconds)
        ]
        ratio = self.reference_seconds / self.seconds
        return [self.workload, *times, self.reference, f"{ratio:.2f}×"]


def measure_seconds(function: Callable[[], object]) -> float:
    """Times one call. The function must wait for its own results."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_medians(
    contenders: dict[str, Callable[[], object]], round_count: int = 5
) -> dict[str, float]:
    """Returns each contender's median time, after one warm-up round."""
    _, *rounds = (
        {name: measure_seconds(function) for name, function in contenders.items()}
        for _ in range(round_count + 1)
    )
    return {name: statistics.median(times[name] for times in rounds) for name in contenders}
