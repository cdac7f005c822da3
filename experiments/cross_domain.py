"""Measures the defaults of `iwml train` on real shifts, against a baseline and ablations."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from iwml_jax.cli.cluster import ClusterFlags
from iwml_jax.cli.flags import add_command_flags, create_command
from iwml_jax.cli.process import run_process
from iwml_jax.cli.setting_flags import add_setting_flags, create_config
from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.errors import UserError
from iwml_jax.evaluation.metrics import compute_confidence_interval
from iwml_jax.models.network import function_network
from iwml_jax.options import option
from iwml_jax.parallel.compiler import release_compiled_code
from iwml_jax.parallel.hosts import on_first_host
from iwml_jax.parallel.sharding import create_mesh
from iwml_jax.report.terminal import show_progress
from iwml_jax.runs.api import apply_user_defaults
from iwml_jax.runs.backbones import AUTO, DEFAULT_PRETRAINED
from iwml_jax.runs.candidates import ProblemCache, list_candidates, validate_run
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.directory import check_outputs, lock_run_directory, write_outputs
from iwml_jax.runs.identity import verify_run_identity
from iwml_jax.runs.methods import Method
from iwml_jax.runs.pipeline import Pipeline, RunEnvironment
from iwml_jax.runs.problem import Problem, ProblemFactory, create_problem_keys
from iwml_jax.runs.selection import select_pipeline
from iwml_jax.runs.spec import create_run_spec
from iwml_jax.runs.user_data import UserData, create_problem_factory
from iwml_jax.storage.records import Record, encode_record, read_record, write_record
from iwml_jax.weighting.base import EncoderPlan, Weighting, WeightingInputs, WeightingResult

from .cross_domain_cases import CASES, Case
from .cross_domain_tables import TEST_SHOTS, format_tables

_IDENTITY_NETWORK = function_network(lambda *_: {}, lambda _, features: features)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variant:
    """A change to the defaults.

    Attributes:
      tables: the tables that have it.
      settings: its changes to the settings.
      weighting: a weighting's name, "oracle" for the true domain labels, or None.
      uses_source: whether it receives the source.
      uses_target: whether it receives the unlabelled target.
    """

    tables: tuple[str, ...]
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    weighting: str | None = "iwml"
    uses_source: bool = True
    uses_target: bool = True


_ALL_TABLES = ("official", "disjoint", "mixed", "text")
_HEAD_TABLES = ("official", "disjoint", "text")
_ADAPTER = {"adapter": "always"}
VARIANTS = {
    "baseline": Variant(
        tables=_ALL_TABLES, settings={"head": "centroid"}, uses_source=False, uses_target=False
    ),
    "ridge": Variant(tables=_HEAD_TABLES, settings={"head": "ridge"}, uses_source=False),
    "whitening": Variant(tables=_HEAD_TABLES, settings={"head_graph": False}, uses_source=False),
    "frozen": Variant(tables=("mixed", "text"), uses_source=False),
    "unweighted": Variant(tables=("mixed", "text"), settings=_ADAPTER, weighting=None),
    "weighted": Variant(tables=("mixed", "text"), settings=_ADAPTER),
    "oracle": Variant(tables=("mixed",), settings=_ADAPTER, weighting="oracle"),
    "default": Variant(tables=_ALL_TABLES),
    "finetuned": Variant(tables=("official",), settings={"finetune_blocks": 2}),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OracleWeighting(Weighting):
    """Gives weight 1 to the source classes of the data set `set_name`, and 0 to the others."""

    set_name: str

    @property
    def encoder_plan(self) -> EncoderPlan:
        return EncoderPlan(step_fraction=0)

    def estimate(self, inputs: WeightingInputs) -> WeightingResult:
        names = [*inputs.train.dataset.names, *inputs.validation.dataset.names]
        # With several sources, a class name is "source[INDEX]/SET/CLASS".
        return inputs.reweight_classes([f"/{self.set_name}/" in name for name in names])


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchmarkFlags(ClusterFlags):
    """The flags of the benchmark that are not settings."""

    data: Path = option(dataclasses.MISSING, "The data directory. See docs/cross-domain.md.")
    workdir: Path = option(
        Path("runs", "cross_domain"), "The output directory. The same command resumes there."
    )
    cases: tuple[str, ...] = option(tuple(CASES), "The cases to run, each TABLE-TARGET.")
    variants: tuple[str, ...] = option(
        tuple(name for name in VARIANTS if name != "finetuned"),
        "The variants to run. There is also finetuned, which takes minutes for each case.",
    )
    seed: int = option(0, "Determines the validation classes, the training and the test tasks.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, choices in {"cases": [*CASES], "variants": [*VARIANTS]}.items():
            values = getattr(self, name)
            if not values or not set(values) <= set(choices):
                raise UserError(f"`{name}` takes one or more of {choices}, not {list(values)}.")


def _convert_to_pair(classes: ClassDataset, set_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns `(inputs, labels)`, with labels of the form SET/CLASS."""
    labels = [f"{set_name}/{name}" for name in classes.names]
    return np.asarray(classes.inputs), np.repeat(labels, classes.counts)


@functools.cache
def _create_factory(root: Path, case: Case, uses_source: bool, uses_target: bool) -> ProblemFactory:
    """Creates the factory that `iwml.run` would, for arrays at each backbone's resolution."""

    def create_problem(
        config: RunConfig, preprocessing: Preprocessing, shots: int, seed: int
    ) -> Problem:
        data = case.load_data(root, preprocessing)
        sources = [_convert_to_pair(classes, name) for name, classes in data.sources.items()]
        user_data = UserData(
            source=sources if uses_source else None,
            target=np.asarray(data.unlabelled.inputs) if uses_target else None,
            test=_convert_to_pair(data.test, case.target_name),
        )
        factory = create_problem_factory(user_data, config)
        return factory.create_problem(config, preprocessing, shots, seed)

    return ProblemFactory(case.input_kind, create_problem, has_source=uses_source)


def _create_method(case: Case, name: str, config: RunConfig) -> Method:
    variant = VARIANTS[name]
    settings = {**variant.settings, "test_queries": case.test_queries}
    if case.input_kind == "features":
        # The default backbone scales feature columns, which the baseline must not.
        settings["backbone"] = _IDENTITY_NETWORK if name == "baseline" else AUTO
    elif name != "default" and config.selects_backbone:
        settings["backbone"] = DEFAULT_PRETRAINED
    if variant.weighting == "oracle":
        oracle = _OracleWeighting(set_name=case.target_name)
        return Method(name, weighting=oracle, settings=settings)
    return Method(name, weighting=variant.weighting, settings=settings)


def _score_pipeline(pipeline: Pipeline, shots: int) -> Record:
    """Scores the model on test tasks that are the same for every variant."""
    test = pipeline.problem.test
    assert test is not None
    _, key = create_problem_keys(pipeline.spec.seed)
    shape = pipeline.problem.get_task_shape(pipeline.config, shots, is_test=True)
    task_rows = test.sample_task_rows(key, pipeline.config.evaluation.test_tasks, shape)
    (model,) = pipeline.outcome.models
    evaluate = test.create_evaluator(task_rows, shots, pipeline.environment.mesh)
    scores = evaluate(model.create_predictor(), model.state)
    return {
        "shots": shots,
        "accuracy": float(scores.mean(dtype=np.float64)),
        "ci95": compute_confidence_interval(scores),
        "test_tasks": len(scores),
    }


def measure_variant(
    flags: BenchmarkFlags, config: RunConfig, case: Case, name: str, cache: ProblemCache
) -> list[Record]:
    """Trains one variant with one shot, and returns its record for each of `TEST_SHOTS`.

    The oracle has no records if the source lacks the target's data set.
    """
    variant = VARIANTS[name]
    factory = _create_factory(flags.data, case, variant.uses_source, variant.uses_target)
    spec = create_run_spec(_create_method(case, name, config), config, 1, flags.seed, factory)
    spec.config.validate_names(spec.components)
    candidates = list_candidates(spec)
    problem = cache.load_problem(spec, candidates[0])
    validate_run(spec, candidates[0], problem)
    source_names = problem.identity["train_class_names"]
    if name == "oracle" and not any(f"/{case.target_name}/" in each for each in source_names):
        return []
    with show_progress() as progress:
        environment = RunEnvironment(mesh=cache.mesh, callbacks=(progress,))
        selection = select_pipeline(spec, candidates, cache, environment)
        pipeline = selection.pipeline
        step_count = pipeline.outcome.step_count
    description = {
        "table": case.table,
        "target": case.target_name,
        "variant": name,
        "seed": flags.seed,
        "backbone": pipeline.config.backbone.name,
        "steps": step_count,
        "selection": selection.reason,
        "data_fingerprint": problem.identity["data_fingerprint"],
    }
    return [description | _score_pipeline(pipeline, shots) for shots in TEST_SHOTS]


@on_first_host
def _collect_records(directory: Path) -> list[Record]:
    paths = [directory / case / name / "result.json" for case in CASES for name in VARIANTS]
    return [record for path in paths if path.exists() for record in read_record(path)["runs"]]


def _run_case(flags: BenchmarkFlags, config: RunConfig, case: Case, directory: Path) -> None:
    """Measures the variants of `case` that `directory` has no result of."""
    cache = ProblemCache(create_mesh())
    for name in flags.variants:
        path = directory / case.name / name / "result.json"
        if case.table not in VARIANTS[name].tables or on_first_host(path.exists)():
            continue
        release_compiled_code()
        records = measure_variant(flags, config, case, name, cache)
        on_first_host(write_record)(path, {"runs": records})
        if records:
            accuracies = " / ".join(f"{record['accuracy']:.1%}" for record in records)
            reason = records[0]["selection"] if name == "default" else None
            print(f"{case.name}, {name}: {accuracies}. {reason or ''}".strip(), flush=True)


def main(arguments: Sequence[str]) -> None:
    """Runs the benchmark, and prints its tables."""
    parser = argparse.ArgumentParser(
        description=__doc__, usage="%(prog)s --data DIR [flags]", allow_abbrev=False
    )
    add_command_flags(parser, BenchmarkFlags)
    words = [*arguments, "iwml", DEFAULT_PRETRAINED]
    add_setting_flags(
        parser, RunConfig(), words, excluded_settings=["ways", "test_queries", "compare"]
    )
    namespace = parser.parse_args(arguments)
    with run_process(parser, namespace):
        flags = create_command(BenchmarkFlags, namespace)
        config = apply_user_defaults(create_config(namespace))
        identity = {"experiment": "cross_domain", "seed": flags.seed, "config": repr(config)}
        with lock_run_directory(flags.workdir) as directory:
            check_outputs(directory)
            verify_run_identity(directory / "settings.json", identity)
            for name in flags.cases:
                _run_case(flags, config, CASES[name], directory)
            records = _collect_records(directory)
            tables = format_tables(records)
            files = {"results.json": encode_record({"runs": records}), "tables.md": tables.encode()}
            write_outputs(directory, files)
        print(tables)


if __name__ == "__main__":
    main(sys.argv[1:])
