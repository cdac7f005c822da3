"""Groups runs into columns whose rows share their seeds and their test tasks."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from iwml_jax.evaluation.intervals import TaskOutcomes
from iwml_jax.report.formats import format_count
from iwml_jax.report.paired import (
    Outcomes,
    Scores,
    average_item_variance,
    compute_paired_difference,
    get_samples,
)
from iwml_jax.report.records import (
    REFERENCE_LABELS,
    Result,
    format_head_suffix,
    format_query_suffix,
    get_metric,
    get_query_count,
    get_row_name,
    get_run_directory,
    is_tested_on_target,
)
from iwml_jax.storage.npz import load_arrays

type RunsByLabel = dict[str, dict[int, Result]]  # row label -> seed -> record


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cell:
    """The scores of one row in one column.

    Attributes:
      label: the row label.
      runs: the record of each matched seed.
      scores: the test scores of each matched seed.
      outcomes: the result of every test query of each matched seed, if the runs stored them.
      reference: the key in the records' `references` that `scores` come from, or None for the
        runs' own scores.
    """

    label: str
    runs: tuple[Result, ...]
    scores: Scores
    outcomes: Outcomes
    reference: str | None = None

    @property
    def mean(self) -> float:
        """The mean score."""
        return float(get_samples(self.scores).mean())

    @property
    def standard_error(self) -> float:
        """The standard error of `mean`, over seeds or else test tasks, and over any test items."""
        samples = get_samples(self.scores)
        if len(samples) < 2 or not np.isfinite(samples).all():
            return np.nan
        item_variance = average_item_variance(self.outcomes.values())
        return float(np.sqrt(samples.var(ddof=1) / len(samples) + item_variance))

    @property
    def train_seconds(self) -> float | None:
        """The mean training time, or None for a reference, whose time is not recorded."""
        if self.reference:
            return None
        return float(np.mean([run["train_seconds"] for run in self.runs]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Column:
    """Cells that can be compared pairwise.

    Attributes:
      name: such as `"1-shot"`.
      seeds: the seeds that every cell has.
      cells: each method's cell, followed by the cells of its references.
      unmatched_run_count: the number of runs omitted because another method lacks their seed.
    """

    name: str
    seeds: tuple[int, ...]
    cells: tuple[Cell, ...]
    unmatched_run_count: int

    @property
    def heading(self) -> str:
        """The name and the number of seeds."""
        return f"{self.name} ({format_count(len(self.seeds), 'seed')})"


def group_runs(results: Sequence[Result]) -> dict[str, RunsByLabel]:
    """Groups records by column name, row label and seed.

    Runs share a column only if they agree in shots, test queries, benchmark `case` and sweep
    `column`. Columns are sorted by shots, and rows keep the order of `results`.
    """
    peers_by_suffix: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        case_suffix = f", case {result['case']}" if "case" in result else ""
        peers_by_suffix[case_suffix + result.get("column", "")].append(result)

    columns: dict[tuple[int, int, int, str], RunsByLabel] = defaultdict(dict)
    for suffix_index, (suffix, peers) in enumerate(peers_by_suffix.items()):
        for result in peers:
            name = f"{result['shots']}-shot{suffix}{format_query_suffix(result, peers)}"
            label = get_row_name(result) + format_head_suffix(result, peers)
            if result.get("transductive"):
                label += " (transductive)"
            sort_key = (result["shots"], suffix_index, get_query_count(result) or 0, name)
            columns[sort_key].setdefault(label, {})[result["seed"]] = result
    return {name: runs for (*_, name), runs in sorted(columns.items())}


def _load_outcomes(runs: tuple[Result, ...], directory: Path, reference: str | None) -> Outcomes:
    """Loads the outcomes of the runs, or of one of their references."""
    outcomes = {}
    for run in runs:
        record = run["references"][reference] if reference else run
        if file_name := record.get("outcomes"):
            arrays = load_arrays(get_run_directory(run, directory) / file_name)
            outcomes[run["seed"]] = TaskOutcomes(**arrays)
    return outcomes


def _load_cells(label: str, runs: tuple[Result, ...], directory: Path) -> list[Cell]:
    """Loads a method's cell, and a cell for each reference that all of its `runs` have."""
    scores = {run["seed"]: np.load(directory / run["scores"]) for run in runs}
    outcomes = _load_outcomes(runs, directory, None)
    cells = [Cell(label=label, runs=runs, scores=scores, outcomes=outcomes)]
    for reference, suffix in REFERENCE_LABELS.items():
        if not all(reference in run.get("references", {}) for run in runs):
            continue
        scores = {}
        for run in runs:
            file_name = run["references"][reference]["scores"]
            scores[run["seed"]] = np.load(get_run_directory(run, directory) / file_name)
        cells.append(
            Cell(
                label=f"{label} {suffix}",
                runs=runs,
                scores=scores,
                outcomes=_load_outcomes(runs, directory, reference),
                reference=reference,
            )
        )
    return cells


def _find_matched_seeds(runs: RunsByLabel) -> tuple[int, ...]:
    """Returns the seeds that every row has, in ascending order."""
    return tuple(sorted(set.intersection(*(set(by_seed) for by_seed in runs.values()))))


def _split_by_seeds(name: str, runs: RunsByLabel) -> dict[str, RunsByLabel]:
    """Splits a column whose rows have no seed in common into one column per set of seeds."""
    if _find_matched_seeds(runs):
        return {name: runs}
    columns: dict[str, RunsByLabel] = defaultdict(dict)
    for label, by_seed in runs.items():
        noun = "seed" if len(by_seed) == 1 else "seeds"
        columns[f"{name}, {noun} {' '.join(map(str, sorted(by_seed)))}"][label] = by_seed
    return columns


def _load_column(name: str, runs: RunsByLabel, directory: Path) -> Column:
    """Loads the scores of the seeds that every row has."""
    seeds = _find_matched_seeds(runs)
    cells = []
    for label, by_seed in runs.items():
        cells += _load_cells(label, tuple(by_seed[seed] for seed in seeds), directory)
    unmatched_run_count = sum(len(by_seed) - len(seeds) for by_seed in runs.values())
    return Column(
        name=name, seeds=seeds, cells=tuple(cells), unmatched_run_count=unmatched_run_count
    )


def load_columns(results: Sequence[Result], directory: Path) -> list[Column]:
    """Loads the test scores of `results` from the output directory, on matched seeds only."""
    return [
        _load_column(name, runs, directory)
        for group in group_runs(results).items()
        for name, runs in _split_by_seeds(*group).items()
    ]


def find_best_labels(column: Column) -> set[str]:
    """Returns the labels of the best cell and of those not significantly different from it.

    The set is empty if the runs were not tested on the target, as each then has its own tasks.
    """
    cells = [cell for cell in column.cells if np.isfinite(cell.mean)]
    if not cells or not all(is_tested_on_target(run) for cell in cells for run in cell.runs):
        return set()
    sign = get_metric(cells[0].runs[0]).sign
    best = max(cells, key=lambda cell: sign * cell.mean)
    return {
        cell.label
        for cell in cells
        if not compute_paired_difference(
            cell.scores, best.scores, cell.outcomes, best.outcomes
        ).is_significant
    }
