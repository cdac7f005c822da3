"""Tables of results: methods against shots as in the IWML paper, and one row per run."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from iwml_jax.report.comparison import Column, find_best_labels, group_runs, load_columns
from iwml_jax.report.formats import (
    Bold,
    Rows,
    Table,
    escape_markdown,
    format_count,
    format_latex,
    format_markdown,
    write_csv,
)
from iwml_jax.report.records import (
    REFERENCE_LABELS,
    Result,
    get_metric,
    get_row_name,
    is_tested_on_target,
)
from iwml_jax.report.verdict import format_verdict
from iwml_jax.storage.formats import TABLE_COLUMNS

_SOURCE_TASKS_NOTE = (
    "The tasks come from held-out source classes, drawn by each run's weights, so they neither "
    "measure the target nor compare methods."
)


def _pivot_cells(texts: Mapping[tuple[str, str], str]) -> Rows:
    """Arranges `{(row label, column heading): text}` as rows, in order of first appearance."""
    labels = dict.fromkeys(label for label, _ in texts)
    headings = dict.fromkeys(heading for _, heading in texts)
    rows = [[label, *(texts.get((label, heading), "") for heading in headings)] for label in labels]
    return [["method", *headings], *rows]


def _format_task_counts(runs: Sequence[Result]) -> str:
    """Formats the largest number of test tasks, and the methods that have fewer."""
    max_count = max(run["test_tasks"] for run in runs)
    exceptions = {
        f"{get_row_name(run)}: {run['test_tasks']:,}"
        for run in runs
        if run["test_tasks"] < max_count
    }
    text = format_count(max_count, "test task")
    return f"{text} ({', '.join(sorted(exceptions))})" if exceptions else text


def _format_sample_unit(columns: Sequence[Column]) -> str:
    """Formats what the standard errors of `columns` are computed over."""
    single_seed_runs = [
        cell.runs[0] for column in columns if len(column.seeds) == 1 for cell in column.cells
    ]
    if not single_seed_runs:
        return "seeds"
    task_counts = _format_task_counts(single_seed_runs)
    if all(len(column.seeds) == 1 for column in columns):
        return task_counts
    return f"seeds or, in a column with one seed, over {task_counts}"


def _format_item_suffix(runs: Sequence[Result]) -> str:
    """Formats the number of test items, if the uncertainties of `runs` include their variance."""
    item_count = max(run.get("test_items", 0) for run in runs)
    return f", and over {format_count(item_count, 'test item')}" if item_count else ""


def _format_ways_note(runs: Sequence[Result]) -> str:
    """Formats a sentence on the number of classes in a task, if the runs have one such number."""
    ways, *other_ways = {run.get("ways", 1) for run in runs}
    return f" Each task has {ways} classes." if ways > 1 and not other_ways else ""


def _format_seed_note(columns: Sequence[Column]) -> str:
    """Formats the rule that selects a column's seeds, and the number of runs that it omits."""
    note = "The rows of a column share the same seeds"
    if count := sum(column.unmatched_run_count for column in columns):
        note += f", which omits {format_count(count, 'run')} with a seed that another row lacks"
    return f"{note}."


def create_comparison_table(columns: Sequence[Column], emphasis: str = "Bold") -> Table:
    """Creates the table of mean ± standard error, with the best cells of each column `Bold`.

    Args:
      columns: the result of `load_columns`.
      emphasis: the caption's name for how a `Bold` cell is displayed.
    """
    runs = [run for column in columns for cell in column.cells for run in cell.runs]
    metric = get_metric(runs[0])
    texts = {}
    for column in columns:
        best_labels = find_best_labels(column)
        for cell in column.cells:
            text = metric.format_estimate(cell.mean, cell.standard_error)
            texts[cell.label, column.heading] = Bold(text) if cell.label in best_labels else text
    sample_unit = _format_sample_unit(columns) + _format_item_suffix(runs)
    sentences = [
        f"{metric.heading.capitalize()}: mean ± standard error over {sample_unit}."
        + _format_ways_note(runs),
        _format_seed_note(columns),
    ]
    if all(map(is_tested_on_target, runs)):
        sentences.append(
            f"{emphasis} marks the best of a column, and any that a paired t-test at 5% does not "
            "separate from it."
        )
    else:
        sentences.append(_SOURCE_TASKS_NOTE)
    return Table(rows=_pivot_cells(texts), caption=" ".join(sentences))


def create_time_table(columns: Sequence[Column]) -> Table:
    """Creates the table of mean training times."""
    texts = {
        (cell.label, column.heading): f"{cell.train_seconds:.0f} s"
        for column in columns
        for cell in column.cells
        if cell.train_seconds is not None
    }
    caption = f"Mean training time of a run. {_format_seed_note(columns)}"
    return Table(rows=_pivot_cells(texts), caption=caption)


def _create_run_rows(label: str, column_name: str, run: Result) -> Rows:
    """Creates the row of a run, and one for each of its references."""
    metric = get_metric(run)
    seed = str(run["seed"])
    score = metric.format_estimate(run[metric.key], run["ci95"])
    ess = "" if run.get("ess") is None else f"{run['ess']:.2f}"
    rows = [[label, column_name, seed, score, ess, f"{run['train_seconds']:.0f}"]]
    for key, suffix in REFERENCE_LABELS.items():
        if reference := run.get("references", {}).get(key):
            score = metric.format_estimate(reference[metric.key], reference["ci95"])
            rows.append([f"{label} {suffix}", column_name, seed, score, "", ""])
    return rows


def create_run_table(results: Sequence[Result]) -> Table:
    """Creates a table with a row per run and reference: mean ± 95% interval over test tasks."""
    rows: list[Sequence[str]] = [
        ["method", "tasks", "seed", get_metric(results[0]).heading, "ESS", "training, s"]
    ]
    for column_name, runs in group_runs(results).items():
        for label, by_seed in runs.items():
            for seed in sorted(by_seed):
                rows += _create_run_rows(label, column_name, by_seed[seed])
    caption = (
        f"± is the 95% interval over {_format_task_counts(results)} of one seed"
        f"{_format_item_suffix(results)}. ESS is the effective sample size of the weights, as a "
        f"fraction.{_format_ways_note(results)}"
    )
    if not all(map(is_tested_on_target, results)):
        caption += f" {_SOURCE_TASKS_NOTE}"
    return Table(rows=rows, caption=caption)


def _format_csv(columns: Sequence[Column]) -> str:
    """Formats `table.csv`, which has a row per cell and unscaled values."""
    rows: list[Sequence[object]] = [TABLE_COLUMNS]
    for column in columns:
        best_labels = find_best_labels(column)
        for cell in column.cells:
            values = {
                "method": cell.label,
                "column": column.name,
                "mean": cell.mean,
                "standard_error": cell.standard_error,
                "best": cell.label in best_labels,
                "seeds": len(column.seeds),
                "train_seconds": cell.train_seconds,
            }
            rows.append([values[key] for key in TABLE_COLUMNS])
    buffer = io.StringIO()
    write_csv(buffer, rows)
    return buffer.getvalue()


def render_tables(results: Sequence[Result], directory: Path) -> dict[str, bytes]:
    """Renders the comparison and the training times. It writes no file.

    Args:
      results: at least one record. Rows appear in this order.
      directory: the output directory, which the records' `scores` paths are relative to.

    Returns:
      The contents of `table.md`, `table.tex`, `table.csv`, `times.md` and `times.tex`, by name.
    """
    columns = load_columns(results, directory)
    comparison = create_comparison_table(columns)
    times = create_time_table(columns)
    verdict = escape_markdown(format_verdict(columns))
    texts = {
        "table.md": f"{format_markdown(comparison.rows, comparison.caption)}\n{verdict}\n",
        "table.tex": format_latex(comparison.rows, comparison.caption),
        "table.csv": _format_csv(columns),
        "times.md": format_markdown(times.rows, times.caption),
        "times.tex": format_latex(times.rows, times.caption),
    }
    return {name: text.encode() for name, text in texts.items()}
