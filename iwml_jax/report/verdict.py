"""States whether the unlabelled target improved the test score."""

import dataclasses
import math
from collections.abc import Sequence

from iwml_jax.report.comparison import Cell, Column
from iwml_jax.report.formats import Table, format_count
from iwml_jax.report.paired import PairedDifference, compute_paired_difference
from iwml_jax.report.records import (
    Metric,
    get_head,
    get_learner,
    get_metric,
    get_row_name,
    is_tested_on_target,
    is_weighted,
)

_DEFAULT_METHOD = "iwml"
_UNDECIDED = "Cannot tell whether the unlabelled target helped"
VERDICT_OPENINGS = {
    "helped": "The unlabelled target helped",
    "hurt": "The unlabelled target hurt",
    "no change": "The unlabelled target neither helped nor hurt",
    "cannot tell": _UNDECIDED,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TargetEffect:
    """The paired difference between a cell that uses the unlabelled target and its control."""

    column_name: str
    cell: Cell
    control: Cell
    difference: PairedDifference

    @property
    def metric(self) -> Metric:
        """The metric of both cells."""
        return get_metric(self.cell.runs[0])

    @property
    def outcome(self) -> str:
        """One of `"helped"`, `"hurt"`, `"no change"` and `"cannot tell"`."""
        if self.difference.is_significant:
            return "helped" if self.metric.sign * self.difference.mean > 0 else "hurt"
        return "no change" if self.difference.half_width == 0 else "cannot tell"

    def format_interval(self) -> str:
        """Formats the bounds of the difference's 95% interval."""
        low = self.difference.mean - self.difference.half_width
        high = self.difference.mean + self.difference.half_width
        return f"{self.metric.format_difference(low)} to {self.metric.format_difference(high)}"

    def format_pairs(self) -> str:
        """Formats the number and the unit of the paired samples."""
        text = f"{format_count(self.difference.pair_count, 'test task')} of one seed"
        if self.difference.seed_count > 1:
            text = format_count(self.difference.seed_count, "seed")
        if self.difference.item_count:
            text = f"{format_count(self.difference.item_count, 'test item')} and {text}"
        return text


def _find_control(cell: Cell, column: Column) -> Cell | None:
    """Returns the `without_target` reference, or else the unweighted learner with the same head."""
    for candidate in column.cells:
        if candidate.reference == "without_target" and candidate.runs is cell.runs:
            return candidate
    run = cell.runs[0]
    if not is_weighted(run):
        return None
    for candidate in column.cells:
        candidate_run = candidate.runs[0]
        is_unweighted_learner = get_row_name(candidate_run) == get_learner(run)
        has_same_head = get_head(candidate_run) == get_head(run)
        if candidate.reference is None and is_unweighted_learner and has_same_head:
            return candidate
    return None


def compute_target_effects(columns: Sequence[Column]) -> list[TargetEffect]:
    """Compares each cell that was tested on the target with its control, where it has one."""
    effects = []
    for column in columns:
        for cell in column.cells:
            if cell.reference or not all(map(is_tested_on_target, cell.runs)):
                continue
            if control := _find_control(cell, column):
                difference = compute_paired_difference(
                    cell.scores, control.scores, cell.outcomes, control.outcomes
                )
                effect = TargetEffect(
                    column_name=column.name, cell=cell, control=control, difference=difference
                )
                effects.append(effect)
    return effects


def _get_priority(effect: TargetEffect) -> tuple[bool, bool]:
    """Returns a sort key that ignores the scores, so that the verdict is not the best of many."""
    return effect.control.reference is None, get_row_name(effect.cell.runs[0]) != _DEFAULT_METHOD


def _format_missing_control(columns: Sequence[Column]) -> str:
    """Formats the reason why no effect can be computed, with its remedy."""
    runs = [run for column in columns for cell in column.cells for run in cell.runs]
    if not all(map(is_tested_on_target, runs)):
        return (
            "no labelled target data was scored, so pass labelled target classes as --test "
            "(test= in Python)"
        )
    if weighted_run := next(filter(is_weighted, runs), None):
        return (
            f"run {get_learner(weighted_run)} with the same seeds and settings as "
            f"{get_row_name(weighted_run)} to compare them"
        )
    return "no run has a counterpart without it, so run a weighted method and its learner"


def format_verdict(columns: Sequence[Column]) -> str:
    """Formats one sentence on whether the unlabelled target helped, with the 95% interval.

    Of several comparisons it reports the first, preferring a `without_target` reference and then
    the default method, and counts the others whose outcome differs.
    """
    effects = compute_target_effects(columns)
    if not effects:
        return f"{_UNDECIDED}: {_format_missing_control(columns)}."
    effect = min(effects, key=_get_priority)
    if not math.isfinite(effect.difference.half_width):
        return (
            f"{_UNDECIDED}: {effect.cell.label} and {effect.control.label} need at least two "
            "paired scores, all finite."
        )
    metric = effect.metric
    sentence = (
        f"{VERDICT_OPENINGS[effect.outcome]}: the {metric.name} of {effect.cell.label} differs "
        f"from that of {effect.control.label} by {metric.format_difference(effect.difference.mean)}"
        f"{metric.difference_unit} ({effect.column_name}; 95% interval "
        f"{effect.format_interval()}, over {effect.format_pairs()})"
    )
    if differing_count := sum(other.outcome != effect.outcome for other in effects):
        sentence += f"; the outcome differs in {differing_count} of the {len(effects)} comparisons"
    return f"{sentence}."


def create_effect_table(columns: Sequence[Column]) -> Table | None:
    """Creates a table of all target effects, or returns None if the verdict covers them all."""
    effects = compute_target_effects(columns)
    if len(effects) < 2:
        return None
    rows = [["method", "against", "tasks", "difference", "95% interval", "over", "outcome"]]
    for effect in effects:
        has_interval = math.isfinite(effect.difference.half_width)
        rows.append(
            [
                effect.cell.label,
                effect.control.label,
                effect.column_name,
                effect.metric.format_difference(effect.difference.mean),
                effect.format_interval() if has_interval else "",
                effect.format_pairs(),
                effect.outcome,
            ]
        )
    caption = (
        f"Paired differences in {effects[0].metric.name} from using the unlabelled target. The "
        "intervals are not adjusted for the number of comparisons."
    )
    return Table(rows=rows, caption=caption)
