"""`iwml train` and `iwml weights`."""

import dataclasses
import sys
from dataclasses import MISSING
from pathlib import Path
from typing import ClassVar

from iwml_jax.cli.cluster import ClusterFlags
from iwml_jax.cli.columns import ColumnFlags
from iwml_jax.cli.reporting import run_and_report
from iwml_jax.errors import UserError
from iwml_jax.options import option
from iwml_jax.report.formats import write_csv
from iwml_jax.report.terminal import format_diagnosis, show_progress
from iwml_jax.runs.api import create_user_grid, estimate_class_weights, publish_model
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.directory import lock_run_directory
from iwml_jax.runs.model_file import MODEL_FILE
from iwml_jax.runs.spec import check_seed
from iwml_jax.runs.user_data import UserData
from iwml_jax.storage.gcs import format_path


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DataFlags(ColumnFlags):
    common_settings: ClassVar[tuple[str, ...]] = ("backbone", "ways", "image_size", "steps")

    source: tuple[Path, ...] = option(
        (), "Labelled classes: directories, archives, .csv or .npz files. Each is a domain."
    )
    target: Path = option(MISSING, "Unlabelled data from the setting where the model will be used.")
    shots: int = option(1, "Support items of each class.", minimum=1)
    seed: int = option(0, "The same seed gives the same result.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightsCommand(_DataFlags):
    """Diagnoses the shift, and prints each source class's weight as CSV.

    Example: iwml weights --source photos drawings --target unlabelled > weights.csv
    """

    def run(self, config: RunConfig) -> None:
        if not self.source:
            raise UserError("`source` needs at least one value.")
        data = UserData(source=list(self.source), target=self.target, columns=self.columns)
        with show_progress() as progress:
            weights, record = estimate_class_weights(
                data, config, self.shots, self.seed, [progress]
            )
        print(format_diagnosis("Diagnosis", record), file=sys.stderr)
        rows = [(name, float(f"{weight:.4g}")) for name, weight in weights.items()]
        write_csv(sys.stdout, [("class", "weight"), *sorted(rows, key=lambda row: -row[1])])


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainCommand(ClusterFlags, _DataFlags):
    """Trains a few-shot classifier for the target, and writes model.npz and report.html.

    Example: iwml train --source photos drawings --target unlabelled --workdir out
    """

    workdir: Path = option(MISSING, "The output directory. The same command resumes there.")
    test: Path | None = option(None, "Labelled classes of the target, used only for scoring.")
    methods: tuple[str, ...] = option(("iwml",), "Methods to compare. The first gives model.npz.")
    seeds: tuple[int, ...] = option((), "Several seeds, instead of --seed, for a comparison.")

    def run(self, config: RunConfig) -> None:
        check_seed(self.seed)
        data = UserData(
            source=list(self.source), target=self.target, test=self.test, columns=self.columns
        )
        grid = create_user_grid(data, self.methods, config, [self.shots], self.seeds or [self.seed])
        with lock_run_directory(self.workdir) as directory:
            records = run_and_report(grid, directory)
            publish_model(grid, directory)
        report = f" See {format_path(self.workdir / 'report.html')}." if records else ""
        print(f"The model is {format_path(self.workdir / MODEL_FILE)}.{report}")
