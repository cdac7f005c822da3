"""The command line of an experiment: its flags at two scales, and any sweep over a setting."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax

from iwml_jax.cli.cluster import ClusterFlags
from iwml_jax.cli.flags import add_command_flags, create_command, format_flag
from iwml_jax.cli.process import run_process
from iwml_jax.cli.reporting import run_and_report, write_tables
from iwml_jax.cli.setting_flags import add_setting_flags, create_config
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.data.splits import Split
from iwml_jax.errors import UserError
from iwml_jax.options import option
from iwml_jax.parallel.hosts import on_first_host
from iwml_jax.runs.api import get_default_precision
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.directory import check_outputs, lock_run_directory
from iwml_jax.runs.execution import Artifacts
from iwml_jax.runs.grid import Grid, create_run_specs, get_sweep_points
from iwml_jax.runs.inputs import InputKind
from iwml_jax.runs.methods import describe_method_names
from iwml_jax.runs.problem import Problem, ProblemFactory, create_split_problem
from iwml_jax.storage.gcs import format_path

type Scale = Literal["quick", "paper"]

# The experiments reproduce papers, so they train from scratch, and name their baselines as methods.
EXPERIMENT_DEFAULTS = {"backbone": "conv4", "compare": False}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExperimentFlags(ClusterFlags):
    """The flags of an experiment that are not settings."""

    data: Path | None = option(None, "The data set's directory, or tfds:NAME.")
    workdir: Path = option(None, "The output directory. The same command resumes there.")
    scale: Literal["quick", "paper"] | None = option(
        None, "Defaults for minutes on a CPU, or the paper's. By default, paper on an accelerator."
    )
    methods: tuple[str, ...] = option((), f"Any of {describe_method_names()}")
    shots: tuple[int, ...] = option((), "Support items of each class; one run for each value.")
    seeds: tuple[int, ...] = option((0,), "One run for each. The seed determines the split too.")
    sweep: tuple[str, ...] = option((), "A setting and its values, such as: steps 500 2000.")
    split_files: Path | None = option(
        None, "A directory of train.csv, val.csv and test.csv that select a subset of ImageNet."
    )
    download: bool = option(
        False, "Download the ImageNet subset, which is for non-commercial research only, to --data."
    )


type SplitLoader = Callable[[ExperimentFlags, RunConfig, Preprocessing, int], Split]
type ProblemLoader = Callable[[ExperimentFlags, RunConfig, Preprocessing, int, int], Problem]


def create_split_loader(
    load_split: SplitLoader, *, uses_full_target: bool = False
) -> ProblemLoader:
    """Adapts a function of `(flags, config, preprocessing, seed)` that returns a `Split`.

    `uses_full_target` is passed to `create_split_problem`.
    """
    # The runs of one seed are consecutive, and share their split whatever their shots.
    latest_split: dict[object, Split] = {}

    def load_problem(
        flags: ExperimentFlags,
        config: RunConfig,
        preprocessing: Preprocessing,
        shots: int,
        seed: int,
    ) -> Problem:
        key = (flags, config.task, config.data, preprocessing, seed)
        if key not in latest_split:
            latest_split.clear()
            latest_split[key] = load_split(flags, config, preprocessing, seed)
        return create_split_problem(
            latest_split[key], config, shots, seed, uses_full_target=uses_full_target
        )

    return load_problem


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    """A data set and its defaults.

    Attributes:
      name: identifies the experiment in its output directory.
      description: the text of `--help`.
      load_problem: maps `(flags, config, preprocessing, shots, seed)` to the problem.
      quick: the settings whose defaults differ at `--scale quick`.
      paper: those that differ at `--scale paper`.
      methods: the default methods.
      shots: the default numbers of shots.
      input_kind: the kind of the inputs.
    """

    name: str
    description: str
    load_problem: ProblemLoader
    quick: Mapping[str, Any]
    paper: Mapping[str, Any]
    methods: tuple[str, ...] = ("protonet", "iwml-paper", "iwml")
    shots: tuple[int, ...] = (1,)
    input_kind: InputKind = "image"

    def get_flag_defaults(self) -> dict[str, Any]:
        """Returns the defaults of `ExperimentFlags` that depend on the experiment."""
        return {"workdir": Path("runs", self.name), "methods": self.methods, "shots": self.shots}

    def apply_defaults(self, config: RunConfig, scale: Scale) -> RunConfig:
        """Returns `config` with the defaults of a scale."""
        defaults = self.quick if scale == "quick" else self.paper
        return config.with_defaults(**EXPERIMENT_DEFAULTS | dict(defaults))


def create_parser(experiment: Experiment, arguments: Sequence[str]) -> argparse.ArgumentParser:
    """Creates the parser. Its help shows the defaults of the scale that `arguments` name."""
    parser = argparse.ArgumentParser(
        description=experiment.description, usage="%(prog)s [flags]", allow_abbrev=False
    )
    add_command_flags(parser, ExperimentFlags, experiment.get_flag_defaults())
    is_paper = bool({"paper", "--scale=paper"} & set(arguments))
    defaults = experiment.apply_defaults(RunConfig(), "paper" if is_paper else "quick")
    methods = () if "--methods" in arguments else experiment.methods
    words = [*arguments, *methods, defaults.backbone.name]
    add_setting_flags(parser, defaults, words, excluded_settings=["channels"])
    return parser


def create_grid(
    experiment: Experiment, namespace: argparse.Namespace
) -> tuple[ExperimentFlags, Grid]:
    """Returns the parsed flags, with the scale resolved for this device, and their grid."""
    flags = create_command(ExperimentFlags, namespace, **experiment.get_flag_defaults())
    scale = flags.scale or ("quick" if jax.default_backend() == "cpu" else "paper")
    flags = dataclasses.replace(flags, scale=scale)
    config = experiment.apply_defaults(create_config(namespace), scale)
    config = config.with_defaults(precision=get_default_precision())
    factory = ProblemFactory(
        experiment.input_kind, functools.partial(experiment.load_problem, flags)
    )
    return flags, Grid(
        identity={"experiment": experiment.name},
        config=config,
        specs=create_run_specs(flags.methods, config, flags.shots, flags.seeds, factory),
        artifacts=Artifacts(model=False),
    )


def _run_sweep(
    experiment: Experiment, arguments: Sequence[str], sweep: Sequence[str], directory: Path
) -> str:
    """Runs a grid for each value, writes one table of them all, and returns its relative path."""
    parser = create_parser(experiment, arguments)
    name, *values = sweep
    flag = format_flag(name)
    action = parser._option_string_actions.get(flag)
    if not values or action is None or action.nargs == 0 or not action.dest.startswith("setting:"):
        raise UserError("`sweep` takes a setting and its values, such as: tasks-per-step 2 4.")
    grids = [create_grid(experiment, parser.parse_args([*arguments, flag, v]))[1] for v in values]
    points = get_sweep_points(name.replace("-", "_"), values, grids[0].config, directory)
    name = flag.removeprefix("--")
    check_outputs(directory / name)
    records = []
    for value, grid, point in zip(values, grids, points, strict=True):
        print(f"With {flag} {value}:", flush=True)
        assert point.directory is not None
        records += [
            record | {"column": f", {name} {value}", "scores": f"{value}/{record['scores']}"}
            for record in run_and_report(grid, point.directory, point.checkpoint_root)
        ]
    write_tables(records, directory / name)
    print(on_first_host((directory / name / "table.md").read_text)("utf-8"))
    return f"{name}/table.md"


def main(experiment: Experiment, arguments: Sequence[str] | None = None) -> None:
    """Runs the experiment with `arguments`, by default those of the process."""
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = create_parser(experiment, arguments)
    namespace = parser.parse_args(arguments)
    with run_process(parser, namespace):
        flags, grid = create_grid(experiment, namespace)
        devices = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
        hosts = f" of {jax.process_count()} hosts" if jax.process_count() > 1 else ""
        print(f"{experiment.name} at {flags.scale} scale, on {devices}{hosts}.", flush=True)
        with lock_run_directory(flags.workdir) as directory:
            if flags.sweep:
                outputs = [_run_sweep(experiment, arguments, flags.sweep, directory)]
            else:
                run_and_report(grid, directory)
                outputs = ["report.html", "results.json"]
        print(f"See {' and '.join(format_path(flags.workdir / name) for name in outputs)}.")
