"""Displays a grid as it runs, and writes its report."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from iwml_jax.errors import UserError
from iwml_jax.parallel.hosts import on_first_host
from iwml_jax.report.tables import render_tables
from iwml_jax.report.tensorboard import write_scalars
from iwml_jax.report.terminal import format_diagnosis, format_results, show_progress
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.directory import lock_run_directory, write_outputs
from iwml_jax.runs.grid import Grid, execute_grid
from iwml_jax.runs.result import collect_records, update_results_file
from iwml_jax.storage.gcs import format_path, is_gcs_path
from iwml_jax.storage.records import Record


@on_first_host
def _render_report(records: list[Record], directory: Path) -> Mapping[str, bytes]:
    from iwml_jax.report.page import render_report  # Importing matplotlib is slow.

    return render_report(records, directory)


def write_tables(records: list[Record], directory: Path) -> None:
    """Writes the comparison tables of these records."""
    write_outputs(directory, on_first_host(render_tables)(records, directory))


def _collect_ordered_records(grid: Grid, directory: Path) -> list[Record]:
    """Returns the directory's records, with the grid's methods first and in its order."""
    names = dict.fromkeys(spec.method.name for spec in grid.specs)
    ranks = {name: rank for rank, name in enumerate(names)}
    return sorted(collect_records(directory), key=lambda r: ranks.get(r["method"], len(ranks)))


def display_grid(
    grid: Grid, directory: Path, checkpoint_root: Path | None = None, writes_tables: bool = True
) -> None:
    """Executes a grid with progress bars and TensorBoard scalars, and prints each diagnosis."""
    with show_progress() as progress, write_scalars() as scalars:
        results = execute_grid(grid, directory, [progress, scalars], checkpoint_root)
        for spec, result in zip(grid.specs, results, strict=True):
            print(format_diagnosis(spec.name, result.record), flush=True)
            if writes_tables and (records := _collect_ordered_records(grid, directory)):
                write_tables(records, directory)


def run_and_report(
    grid: Grid, directory: Path, checkpoint_root: Path | None = None
) -> list[Record]:
    """Executes a grid, prints its results, writes the report, and returns all stored records."""
    display_grid(grid, directory, checkpoint_root)
    records = _collect_ordered_records(grid, directory)
    names = {spec.name for spec in grid.specs}
    if requested := [record for record in records if Path(record["scores"]).parent.name in names]:
        print(on_first_host(format_results)(requested, directory))
        write_outputs(directory, _render_report(records, directory))
    return records


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportCommand:
    """Writes report.html and the tables again, from the runs in a directory.

    Example: iwml report out
    """

    common_settings: ClassVar[tuple[str, ...]] = ()

    workdir: Path = dataclasses.field(
        metadata={"help": "The --workdir of iwml train or of an experiment.", "is_positional": True}
    )

    def run(self, _: RunConfig) -> None:
        if not (is_gcs_path(self.workdir) or self.workdir.is_dir()):
            raise UserError(f"{self.workdir} is not a directory.")
        with lock_run_directory(self.workdir) as directory:
            if not collect_records(directory):
                raise UserError(f"{format_path(self.workdir)} contains no finished run.")
            write_outputs(directory, _render_report(update_results_file(directory), directory))
        print(format_path(self.workdir / "report.html"))
