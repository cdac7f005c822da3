"""The tables of the cross-domain benchmark."""

from collections.abc import Sequence

import numpy as np

from iwml_jax.report.formats import Rows, format_markdown
from iwml_jax.storage.records import Record

TEST_SHOTS = (1, 5)
_CAPTIONS = {
    "official": "From miniImageNet, on the official lists",
    "disjoint": "From miniImageNet, with unlabelled classes disjoint from the test classes",
    "mixed": "From a source that mixes all image sets, to unseen classes of one",
    "text": "From CLINC150",
}


def _format_cell(records: Sequence[Record]) -> str:
    """Formats accuracy and interval in percent, for each number of shots."""
    return " / ".join(f"{100 * r['accuracy']:.1f} ± {100 * r['ci95']:.1f}" for r in records)


def _format_mean(records: Sequence[Record]) -> str:
    means = [np.mean([r["accuracy"] for r in records if r["shots"] == n]) for n in TEST_SHOTS]
    return " / ".join(f"{100 * mean:.1f}" for mean in means)


def _describe_choice(record: Record) -> str:
    if record["backbone"] == "conv4":
        return "Conv4"
    return "adapter" if record["steps"] else "frozen"


def create_rows(records: Sequence[Record], table: str) -> Rows:
    """Creates a table with a row for each target and a column for each variant.

    The mixed table ends with the mean over the targets that have every variant.
    """
    records = [record for record in records if record["table"] == table]
    targets = list(dict.fromkeys(record["target"] for record in records))
    variants = list(dict.fromkeys(record["variant"] for record in records))
    rows = [["Target", *variants, "default's choice"]]
    complete_records = []
    for target in targets:
        target_records = [record for record in records if record["target"] == target]
        cells = {name: [r for r in target_records if r["variant"] == name] for name in variants}
        choice = _describe_choice(cells["default"][0]) if cells.get("default") else ""
        rows.append([target, *map(_format_cell, cells.values()), choice])
        if all(cells.values()):
            complete_records += target_records
    if table == "mixed" and complete_records:
        means = [_format_mean([r for r in complete_records if r["variant"] == v]) for v in variants]
        rows.append(["Mean of complete rows", *means, ""])
    return rows


def format_tables(records: Sequence[Record]) -> str:
    """Formats every table that has records as Markdown."""
    tables = dict.fromkeys(record["table"] for record in records)
    return "\n".join(
        format_markdown(
            create_rows(records, table), f"{_CAPTIONS[table]}: 5-way accuracy at 1 / 5 shots."
        )
        for table in tables
    )
