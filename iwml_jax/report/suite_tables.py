"""Tables of paired differences over seeds, for the shift benchmark and the documentation."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from iwml_jax.datasets.shift_cases import CASES
from iwml_jax.report.formats import Rows, format_markdown
from iwml_jax.report.paired import Scores, compute_paired_difference, get_samples
from iwml_jax.report.records import (
    Metric,
    Result,
    format_head_suffix,
    format_query_suffix,
    get_baseline,
    get_metric,
    get_query_count,
    get_row_name,
)

_PAIRED_CAPTION = (
    "Accuracy in %, averaged over the number of seeds in the last column. In brackets, the paired "
    "difference from the baseline (protonet or maml) on those seeds, ± its 95% interval over seeds."
)


def _get_column(run: Result, setting: str | None) -> tuple[float, str]:
    """Returns the sort key and the heading of the run's column."""
    if setting:
        value = run["settings"][setting]
        return value, f"{value:g}"
    if "case" in run:
        return run["case"], f"{run['case']}. {CASES[run['case']]}"
    if "target" in run:
        return 0, run["target"]
    return run["shots"], f"{run['shots']}-shot"


def _format_cell(scores: Scores, baseline_scores: Scores, metric: Metric) -> tuple[str, int]:
    """Formats the mean and its difference from the baseline, and counts the seeds used."""
    matched_scores = {seed: scores[seed] for seed in scores if seed in baseline_scores}
    if scores is baseline_scores or not matched_scores:
        return metric.format_value(get_samples(scores).mean()), len(scores)
    difference = compute_paired_difference(matched_scores, baseline_scores)
    difference_text = metric.format_difference(difference.mean)
    if np.isfinite(difference.half_width):
        difference_text += f" ± {metric.format_value(difference.half_width)}"
    mean_text = metric.format_value(get_samples(matched_scores).mean())
    return f"{mean_text} ({difference_text})", len(matched_scores)


def create_paired_rows(
    runs: Sequence[Result], names: Sequence[str], setting: str | None = None
) -> Rows:
    """Creates rows of means over seeds, each with its paired difference from its baseline.

    Args:
      runs: the records. Their score files are not read.
      names: the variants or methods to show, in order. Those without a run are omitted.
      setting: a numeric setting whose values are the columns. Otherwise they are cases, targets or
        shots.

    Returns:
      The rows. The last column is the number of seeds, given per cell where a row's cells differ.
      A cell omits any seed that its baseline lacks.
    """
    metric = get_metric(runs[0])
    runs_by_column: dict[tuple[float, str], list[Result]] = defaultdict(list)
    for run in runs:
        runs_by_column[_get_column(run, setting)].append(run)

    scores: dict[tuple[str, str], dict[int, np.ndarray]] = defaultdict(dict)
    labels: dict[str, dict[str, str]] = defaultdict(dict)  # name -> row label -> baseline label
    for (_, heading), peers in sorted(runs_by_column.items()):
        for run in sorted(peers, key=lambda run: get_query_count(run) or 0):
            head_suffix = format_head_suffix(run, runs)
            label = get_row_name(run) + head_suffix
            labels[get_row_name(run)][label] = get_baseline(run) + head_suffix
            column = heading + format_query_suffix(run, peers)
            scores[label, column][run["seed"]] = np.array([run[metric.key]])

    columns = list(dict.fromkeys(column for _, column in scores))
    corner = f"--{setting.replace('_', '-')}" if setting else ""
    rows = [[corner, *columns, "seeds"]]
    for name in names:
        for label, baseline in labels[name].items():
            texts = dict.fromkeys(columns, "")
            seed_counts = []
            for column in columns:
                if cell_scores := scores.get((label, column)):
                    baseline_scores = scores.get((baseline, column), {})
                    texts[column], seed_count = _format_cell(cell_scores, baseline_scores, metric)
                    seed_counts.append(str(seed_count))
            seed_text = seed_counts[0] if len(set(seed_counts)) == 1 else " / ".join(seed_counts)
            rows.append([label, *texts.values(), seed_text])
    return rows


def create_synthetic_rows(results: Sequence[Result]) -> Rows:
    """Creates a row for each shift and estimator of the synthetic case."""
    rows = [
        [
            f"{result['shift']:g}",
            result["weights"],
            "" if result["bias_removed"] is None else f"{result['bias_removed']:.0%}",
            f"{result['ess']:.2f} ({result['lowest_ess']:.2f})",
            f"{result['rejections']} of {result['tests']}" if "tests" in result else "",
        ]
        for result in results
    ]
    return [["shift", "weights", "bias removed", "ESS, mean (lowest)", "shift test fires"], *rows]


def format_suite_tables(
    runs: Sequence[Result], variants: Sequence[str], synthetic: Sequence[Result]
) -> str:
    """Formats the Markdown tables of the image cases and the synthetic case, omitting any empty."""
    parts = []
    if runs:
        parts.append(format_markdown(create_paired_rows(runs, variants), _PAIRED_CAPTION))
    if synthetic:
        parts += ["6\\. Synthetic tasks\n", format_markdown(create_synthetic_rows(synthetic))]
    return "\n".join(parts)
