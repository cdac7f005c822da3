"""Generates each table of the documentation from the JSON file that its marker names."""

import json
import re
from pathlib import Path

from experiments import cross_domain_tables
from experiments.shift_suite import VARIANTS
from iwml_jax.report.formats import Rows, format_markdown
from iwml_jax.report.records import Result, get_head, get_metric, get_row_name
from iwml_jax.report.suite_tables import create_paired_rows, create_synthetic_rows
from iwml_jax.runs.registries import LEARNER_HEAD

RESULTS_DIRECTORY = Path(__file__).parent
_PAGE_NAMES = ("results.md", "weights.md", "cross-domain.md")
PAGES = [RESULTS_DIRECTORY.parent / "docs" / name for name in _PAGE_NAMES]
_TABLE_PATTERN = re.compile(r"(?P<marker><!-- results/(?P<name>.+)\.json -->\n)(?:\|.*\n)*")

# The variants of a method are in the order of their records.
_METHOD_ORDER = (
    "protonet",
    "iwml",
    "iwml-paper",
    "maml",
    "iwml-maml",
    "iwml-paper-maml",
    "metamix",
    "atu",
    "maml-pool",
    "maml-generator",
    "maml-uncertainty",
    "wml",
    "iwml-no-mmd",
    "iwml-no-deep-kernel",
    "iwml-autoencoder",
)

# From the IWML paper's Tables 1, 2, 5 and 6.
_PUBLISHED_SCORES = {
    "mini_imagenet": {
        "protonet": "31.0 / 34.1 / 36.5",
        "iwml-paper": "34.4 / 38.0 / 43.6",
        "maml": "30.4",
        "metamix": "29.8",
        "atu": "28.8",
        "wml": "31.7",
        "iwml-no-mmd": "32.5",
        "iwml-no-deep-kernel": "32.9",
        "iwml-autoencoder": "35.6",
    },
    "omniglot": {
        "protonet": "68.9 / 83.7 / 87.4",
        "iwml-paper": "92.9 / 96.4 / 97.1",
        "maml": "72.1",
        "metamix": "71.6",
        "atu": "72.7",
        "wml": "69.3",
    },
    # From the uncertainty paper, and for sinusoids from Finn et al.
    "uncertainty": {"maml": "48.7", "maml-generator": "52.9", "maml-uncertainty": "54.0"},
    "sinusoid": {"maml": "0.67"},
}


def _describe_training(run: Result) -> str:
    has_classification = run["settings"].get("classification_share")
    stages = "classification, then episodes" if has_classification else "episodes"
    head = get_head(run)
    return stages if head == LEARNER_HEAD else f"{stages}; {head} head"


def _create_standard_split_rows(runs: list[Result]) -> Rows:
    """Creates a row for each run on a standard split, with its training budget."""
    rows = (
        [
            f"{run['ways']}-way, {run['settings']['image_size']} pixels",
            str(run["settings"]["filters"]),
            _describe_training(run),
            f"{run['steps']:,}",
            f"{run['training_images']:,}",
            get_metric(run).format_estimate(run["accuracy"], run["ci95"]),
        ]
        for run in runs
    )
    return [["Tasks", "Filters", "Training", "Steps", "Training images", "1-shot accuracy"], *rows]


def _drop_constant_seed_column(rows: Rows) -> Rows:
    """Drops the last column if all cells have one number of seeds, which the page's text states."""
    seed_texts = {row[-1] for row in rows[1:]}
    is_constant = len(seed_texts) == 1 and seed_texts.pop().isdigit()
    return [row[:-1] for row in rows] if is_constant else rows


def _create_rows(name: str) -> Rows:
    """Creates the rows of the table for `results/{name}.json`."""
    runs = json.loads((RESULTS_DIRECTORY / f"{name}.json").read_bytes())["runs"]
    if name == "synthetic":
        return create_synthetic_rows(runs)
    if name.startswith("cross_domain_"):
        return cross_domain_tables.create_rows(runs, name.removeprefix("cross_domain_"))
    if name.endswith("_standard"):
        return _create_standard_split_rows(runs)
    if name == "shift_suite":
        row_names = list(VARIANTS)
    else:
        ordered_runs = sorted(runs, key=lambda run: _METHOD_ORDER.index(run["method"]))
        row_names = list(dict.fromkeys(map(get_row_name, ordered_runs)))
    setting = name.removeprefix("sweep_") if name.startswith("sweep_") else None
    headings, *rows = _drop_constant_seed_column(create_paired_rows(runs, row_names, setting))
    if published := _PUBLISHED_SCORES.get(name):
        headings = [*headings, "published"]
        rows = [[*row, published.get(row[0].split()[0], "")] for row in rows]
    return [headings, *rows]


def update_tables(text: str) -> str:
    """Returns `text` with a regenerated table under each `<!-- results/NAME.json -->` marker."""
    return _TABLE_PATTERN.sub(
        lambda match: match["marker"] + format_markdown(_create_rows(match["name"])), text
    )
