"""Accessors for `result.json` records, including those of format 1."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from iwml_jax.runs.registries import LEARNER_HEAD
from iwml_jax.storage.formats import FORMAT_1_IMPLIED_SETTINGS

# A `result.json` record, plus `scores`: the path of `scores.npy` relative to the output directory.
type Result = dict[str, Any]

# The row label suffix of each key of a record's `references`.
REFERENCE_LABELS = {"without_target": "without the target", "without_training": "without training"}

# Format 1 records only the method's name, which is one of a closed set.
_FORMAT_1_WEIGHTED_PROTONETS = (
    "iwml",
    "iwml-paper",
    "wml",
    "iwml-no-mmd",
    "iwml-no-deep-kernel",
    "iwml-autoencoder",
)
_FORMAT_1_MAML_LEARNERS = (
    "maml",
    "fomaml",
    "anil",
    "meta-sgd",
    "metamix",
    "atu",
    "maml-pool",
    "maml-generator",
    "maml-uncertainty",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Metric:
    """The name and display format of a test score.

    Attributes:
      key: the score's key in a record.
      name: its name in prose.
      heading: its column heading, with the unit.
      difference_unit: the suffix of a difference between two scores.
      scale: the factor from stored to displayed values.
      digits: the number of decimal places displayed.
      sign: 1 if higher is better, else -1.
    """

    key: str
    name: str
    heading: str
    difference_unit: str
    scale: float
    digits: int
    sign: int

    def format_value(self, value: float) -> str:
        """Formats a stored value in display units."""
        return f"{self.scale * value:.{self.digits}f}"

    def format_difference(self, difference: float) -> str:
        """Formats a difference in display units, with its sign."""
        return f"{self.scale * difference:+.{self.digits}f}"

    def format_estimate(self, value: float, uncertainty: float) -> str:
        """Formats `value ± uncertainty` in display units."""
        return f"{self.format_value(value)} ± {self.format_value(uncertainty)}"


METRICS = {
    "accuracy": Metric(
        key="accuracy",
        name="accuracy",
        heading="accuracy, %",
        difference_unit=" points",
        scale=100,
        digits=1,
        sign=1,
    ),
    "mse": Metric(
        key="mse",
        name="mean squared error",
        heading="mean squared error",
        difference_unit="",
        scale=1,
        digits=3,
        sign=-1,
    ),
}


def get_metric(result: Result) -> Metric:
    """Returns the metric that the run was scored with."""
    return METRICS["mse" if "mse" in result else "accuracy"]


def get_row_name(result: Result) -> str:
    """Returns the benchmark variant's name if there is one, else the method's."""
    return result.get("variant") or result["method"]


def get_run_directory(result: Result, directory: Path) -> Path:
    """Returns the run's subdirectory of the output directory `directory`."""
    return directory / PurePosixPath(result["scores"]).parent


def get_head(result: Result) -> str:
    """Returns the head that the run was configured with. One that it selects is its method's."""
    if result.get("automatic_head"):
        return LEARNER_HEAD
    return (FORMAT_1_IMPLIED_SETTINGS | result.get("settings", {}))["head"]


def get_query_count(result: Result) -> int | None:
    """Returns the number of queries per class in a test task."""
    settings = result.get("settings", {})
    return settings.get("test_queries") or settings.get("queries")


def is_tested_on_target(result: Result) -> bool:
    """Returns whether the test tasks come from the target's test classes."""
    return result.get("tested_on", "test classes") == "test classes"


def get_learner(result: Result) -> str:
    """Returns the name of the run's learner, which also names its unweighted method."""
    if "learner" in result:
        return result["learner"]
    if result["method"] in _FORMAT_1_WEIGHTED_PROTONETS:
        return "protonet"
    return result["method"].removeprefix("iwml-").removeprefix("paper-")


def is_weighted(result: Result) -> bool:
    """Returns whether the run's method weights the source by the unlabelled target."""
    if "weighting" in result:
        return result["weighting"] is not None
    return get_learner(result) != result["method"]


def get_baseline(result: Result) -> str:
    """Returns the name of the method that the run is paired with in tables of differences."""
    if "baseline" in result:
        return result["baseline"]
    return "maml" if get_learner(result) in _FORMAT_1_MAML_LEARNERS else "protonet"


def format_query_suffix(result: Result, peers: Sequence[Result]) -> str:
    """Returns a column name suffix with the query count, or `""` if all `peers` share it."""
    if len({get_query_count(peer) for peer in peers}) == 1:
        return ""
    return f", test-queries {get_query_count(result)}"


def format_head_suffix(result: Result, peers: Sequence[Result]) -> str:
    """Returns a row label suffix with the head's name, or `""` if all `peers` share the head."""
    head = get_head(result)
    if all(get_head(peer) == head for peer in peers):
        return ""
    return f" ({head} head)"
