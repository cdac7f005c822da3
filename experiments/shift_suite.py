"""Measures what the weights gain under real shifts and a synthetic one."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from iwml_jax.cli.cluster import ClusterFlags
from iwml_jax.cli.experiment import EXPERIMENT_DEFAULTS
from iwml_jax.cli.flags import add_command_flags, create_command
from iwml_jax.cli.process import run_process
from iwml_jax.cli.reporting import display_grid
from iwml_jax.cli.setting_flags import add_setting_flags, create_config
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.datasets import imagenet, omniglot
from iwml_jax.datasets.shift_cases import CASE_WAYS, CASES, Case, build_case
from iwml_jax.datasets.synthetic import measure_estimators
from iwml_jax.errors import UserError
from iwml_jax.options import option
from iwml_jax.report.suite_tables import format_suite_tables
from iwml_jax.runs.api import get_default_precision
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.directory import check_outputs, lock_run_directory, write_outputs
from iwml_jax.runs.execution import Artifacts
from iwml_jax.runs.grid import Grid
from iwml_jax.runs.methods import get_method
from iwml_jax.runs.problem import Problem, ProblemFactory, create_split_problem
from iwml_jax.runs.result import update_results_file
from iwml_jax.runs.spec import RunSpec, check_seed, create_run_spec
from iwml_jax.storage.records import encode_record

_DEFAULTS = EXPERIMENT_DEFAULTS | {"steps": 600, "validate_every": 200}
_SYNTHETIC_CASE = 6
_STRONG_SHIFT_CASES = (1, 2)


@dataclasses.dataclass(frozen=True)
class Variant:
    """A row of the benchmark's table.

    Attributes:
      method: the method's name.
      cases: the cases that it runs on.
      settings: its changes to the settings.
      is_oracle: whether its source is reweighted by the true domain labels.
    """

    method: str
    cases: tuple[int, ...]
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_oracle: bool = False


VARIANTS = {
    "protonet": Variant("protonet", tuple(CASES)),
    # In case 5 the true weights are uniform, as in the row above. In case 7 there are none.
    "oracle": Variant("protonet", (1, 2, 3, 4), is_oracle=True),
    "iwml-paper": Variant("iwml-paper", _STRONG_SHIFT_CASES),
    "iwml": Variant("iwml", tuple(CASES), {"flat_target": True}),
    "maml": Variant("maml", (*_STRONG_SHIFT_CASES, 7)),
    "iwml-maml": Variant("iwml-maml", (*_STRONG_SHIFT_CASES, 7), {"flat_target": True}),
    # Each of the rest changes one part of iwml, in a case where that part has an effect.
    "iwml-kliep": Variant("iwml", (2,), {"estimator": "kliep"}),
    "iwml-kde": Variant("iwml", (2,), {"estimator": "kde"}),
    "iwml-loss": Variant("iwml", (1,), {"spend": "loss"}),
    "iwml-plain-validation": Variant("iwml", (1,), {"weighted_validation": False}),
    "iwml-untempered": Variant("iwml", (3,), {"temper": False}),
    "iwml-source-statistics": Variant("iwml", (7,), {"target_statistics": False}),
    "iwml-no-self-supervision": Variant("iwml", (7,), {"self_supervised": 0.0}),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SuiteFlags(ClusterFlags):
    """The flags of the benchmark that are not settings."""

    data: Path | None = option(None, "The miniImageNet directory.")
    omniglot: Path | None = option(None, "The Omniglot directory. By default it is downloaded.")
    workdir: Path = option(Path("runs", "shift_suite"), "The output directory.")
    methods: tuple[str, ...] = option(tuple(VARIANTS), "The rows of the table.")
    cases: tuple[int, ...] = option(
        (*CASES, _SYNTHETIC_CASE),
        "1 Omniglot among photos, 2 the reverse, 3 animals, 4 the paper's split, 5 no shift, "
        "6 synthetic tasks, which need no data, 7 a target that the source does not cover.",
    )
    shots: int = option(1, "Support images of each class.", minimum=1)
    seeds: tuple[int, ...] = option(
        (0, 1, 2, 3, 4), "Each gives a split and test tasks.", minimum=0
    )
    tuning: bool = option(False, "Test on the classes reserved for tuning. Use other seeds too.")

    def __post_init__(self) -> None:
        super().__post_init__()
        all_choices: dict[str, list[Any]] = {
            "methods": [*VARIANTS],
            "cases": [*CASES, _SYNTHETIC_CASE],
        }
        for name, choices in all_choices.items():
            values = getattr(self, name)
            if not values or not set(values) <= set(choices):
                raise UserError(f"`{name}` takes one or more of {choices}, not {list(values)}.")


@functools.lru_cache(maxsize=1)
def _load_case(flags: SuiteFlags, number: int, preprocessing: Preprocessing, seed: int) -> Case:
    photos = imagenet.load(flags.data, preprocessing)
    characters = omniglot.load(flags.omniglot, preprocessing.image_size)
    return build_case(number, photos, characters, seed, flags.tuning)


def _create_problem_factory(flags: SuiteFlags, number: int, is_oracle: bool) -> ProblemFactory:
    def load_problem(
        config: RunConfig, preprocessing: Preprocessing, shots: int, seed: int
    ) -> Problem:
        case = _load_case(flags, number, preprocessing, seed)
        return create_split_problem(case.oracle if is_oracle else case.split, config, shots, seed)

    return ProblemFactory("image", load_problem)


def _list_runs(flags: SuiteFlags, config: RunConfig) -> Iterator[RunSpec]:
    for seed in flags.seeds:
        check_seed(seed, "seeds")
        for number in sorted(CASES.keys() & set(flags.cases)):
            ways = {"ways": CASE_WAYS[number]} if number in CASE_WAYS else {}
            for name, variant in VARIANTS.items():
                if number in variant.cases and name in flags.methods:
                    factory = _create_problem_factory(flags, number, variant.is_oracle)
                    settings = config.replace(**ways, **variant.settings)
                    method = get_method(variant.method)
                    yield dataclasses.replace(
                        create_run_spec(method, settings, flags.shots, seed, factory),
                        name=f"case{number}-{name}-seed{seed}",
                        tags={"case": number, "variant": name},
                    )


def main(arguments: Sequence[str]) -> None:
    """Runs the benchmark, and prints its tables."""
    parser = argparse.ArgumentParser(
        description=__doc__, usage="%(prog)s [flags]", allow_abbrev=False
    )
    add_command_flags(parser, SuiteFlags)
    defaults = RunConfig().with_defaults(**_DEFAULTS)
    add_setting_flags(
        parser, defaults, [*arguments, "iwml", "conv4"], excluded_settings=["channels"]
    )
    namespace = parser.parse_args(arguments)
    with run_process(parser, namespace):
        flags = create_command(SuiteFlags, namespace)
        config = create_config(namespace).with_defaults(
            **_DEFAULTS, precision=get_default_precision()
        )
        grid = Grid(
            identity={"experiment": "shift_suite", "shots": flags.shots, "tuning": flags.tuning},
            config=config,
            specs=list(_list_runs(flags, config)),
            artifacts=Artifacts(model=False, figures=False),
            has_one_problem=False,
        )
        with lock_run_directory(flags.workdir) as directory:
            check_outputs(directory)
            display_grid(grid, directory, writes_tables=False)
            records = update_results_file(directory)
            synthetic = measure_estimators(flags.tuning) if _SYNTHETIC_CASE in flags.cases else []
            tables = format_suite_tables(records, list(VARIANTS), synthetic)
            files = {"synthetic.json": encode_record({"runs": synthetic})} if synthetic else {}
            write_outputs(directory, files | {"tables.md": tables.encode()})
        print(tables)


if __name__ == "__main__":
    main(sys.argv[1:])
