"""The one grid runner: executes runs in order, in one output directory or in memory."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from iwml_jax.errors import UserError
from iwml_jax.parallel.compiler import release_compiled_code
from iwml_jax.parallel.hosts import on_first_host
from iwml_jax.parallel.sharding import create_mesh
from iwml_jax.runs.candidates import ProblemCache, list_candidates, validate_run
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.diagnosis import diagnose_problem
from iwml_jax.runs.directory import check_outputs
from iwml_jax.runs.execution import Artifacts, execute_run
from iwml_jax.runs.identity import (
    describe_training_settings,
    list_evaluation_settings,
    verify_run_identity,
)
from iwml_jax.runs.methods import Method, get_method
from iwml_jax.runs.pipeline import Pipeline, RunEnvironment
from iwml_jax.runs.problem import ProblemFactory
from iwml_jax.runs.progress import Callback
from iwml_jax.runs.registries import list_registered_components
from iwml_jax.runs.result import RunResult, collect_records, update_results_file
from iwml_jax.runs.spec import RunSpec, check_seed, create_run_spec
from iwml_jax.storage.formats import FORMAT_1_IMPLIED_SETTINGS
from iwml_jax.storage.records import Record, read_record
from iwml_jax.weighting.paper import SeparateEncoderWeighting

logger = logging.getLogger(__name__)

_SETTINGS_FILE = "settings.json"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grid:
    """Runs that share an output directory.

    Attributes:
      identity: JSON values of `settings.json`, apart from the settings.
      config: the settings, without those of any one method.
      specs: the runs, in order. Consecutive runs with one seed and problem share their data.
      artifacts: the optional files of each run.
      has_one_problem: whether all runs of a seed have the same data. They then share a split file,
        and any separate encoders.
    """

    identity: Record
    config: RunConfig
    specs: Sequence[RunSpec]
    artifacts: Artifacts = dataclasses.field(default_factory=Artifacts)
    has_one_problem: bool = True


def create_run_specs(
    methods: Sequence[str | Method],
    config: RunConfig,
    shots: Sequence[int],
    seeds: Sequence[int],
    problem_factory: ProblemFactory,
) -> list[RunSpec]:
    """Returns a run for each distinct combination of seed, shots and method."""
    for name, values in {"methods": methods, "shots": shots, "seeds": seeds}.items():
        if not len(values):
            raise UserError(f"`{name}` needs at least one value.")
    for seed in seeds:
        check_seed(seed, "seeds")
    methods_by_name: dict[str, Method] = {}
    for method in map(get_method, methods):
        if methods_by_name.setdefault(method.name, method) != method:
            raise UserError(f"`methods` has two different methods called {method.name!r}.")
    grid = itertools.product(dict.fromkeys(seeds), dict.fromkeys(shots), methods_by_name.values())
    return [
        create_run_spec(method, config, shot_count, seed, problem_factory)
        for seed, shot_count, method in grid
    ]


@on_first_host
def _load_format_1_defaults(directory: Path) -> Record:
    """Returns the defaults that continue a directory of format 1, whose defaults differed."""
    path = directory / _SETTINGS_FILE
    if not path.exists() or (stored := read_record(path))["format"] > 1:
        return {}
    return FORMAT_1_IMPLIED_SETTINGS | {
        "backbone": stored.get("backbone", "conv4"),
        "inner_learning_rate": stored.get("inner_learning_rate", 0.1),
        "self_supervised": stored.get("self_supervised", 0.5),
    }


class _DiagnosisCache:
    """Diagnoses each data set once, and reuses the diagnosis of a stored run on the same data."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._diagnoses: dict[tuple[object, ...], Record | None] = {
            (record["data_fingerprint"], record["shots"], record["seed"]): record["diagnosis"]
            for record in records
            if record.get("diagnosis")
        }

    def bind(self, spec: RunSpec, fingerprint: str | None) -> Callable[[Pipeline], Record | None]:
        key = (fingerprint, spec.shots, spec.seed)

        def get_diagnosis(pipeline: Pipeline) -> Record | None:
            if key not in self._diagnoses:
                self._diagnoses[key] = diagnose_problem(pipeline)
            return self._diagnoses[key]

        return get_diagnosis


def _shares_encoder(spec: RunSpec) -> bool:
    weighting = spec.weighting
    is_separate = weighting is not None and isinstance(weighting.value, SeparateEncoderWeighting)
    return is_separate and isinstance(spec.method.weighting, str) and not spec.method.settings


def execute_grid(
    grid: Grid,
    directory: Path | None,
    callbacks: Sequence[Callback] = (),
    checkpoint_root: Path | None = None,
) -> Iterator[RunResult]:
    """Executes the unfinished runs, and yields the result of every run in order.

    Args:
      grid: the runs.
      directory: a locked local output directory, or None to write nothing.
      callbacks: receive progress events.
      checkpoint_root: the output directory of a grid with the same training, whose checkpoints
        this one uses. The default is `directory`.
    """
    defaults = _load_format_1_defaults(directory) if directory else {}
    specs = [dataclasses.replace(s, config=s.config.with_defaults(**defaults)) for s in grid.specs]
    method_components = [component for spec in specs for component in spec.components]
    for spec in specs:
        spec.config.validate_names(method_components)
    if directory:
        check_outputs(directory)
    checkpoint_root = checkpoint_root or directory
    diagnoses = _DiagnosisCache(collect_records(directory) if directory else [])
    mesh = create_mesh()
    for (seed, _), group in itertools.groupby(specs, lambda s: (s.seed, s.problem_factory)):
        cache = ProblemCache(mesh)
        runs = [(spec, list_candidates(spec)) for spec in group]
        for spec, candidates in runs:
            for candidate in candidates:
                validate_run(spec, candidate, cache.load_problem(spec, candidate))
        problem = cache.load_reference_problem(*runs[0])
        logger.info(f"Seed {seed}. {problem.summary}")
        if directory:
            components = [component for _, component in list_registered_components()]
            settings = describe_training_settings(grid.config.with_defaults(**defaults), components)
            verify_run_identity(directory / _SETTINGS_FILE, grid.identity | settings)
        if directory and grid.has_one_problem:
            verify_run_identity(directory / f"split-seed{seed}.json", problem.identity)
        for spec, candidates in runs:
            release_compiled_code()
            shares_encoder = checkpoint_root and grid.has_one_problem and _shares_encoder(spec)
            environment = RunEnvironment(
                mesh=mesh,
                directory=directory and directory / spec.name,
                checkpoint_directory=checkpoint_root and checkpoint_root / spec.name,
                encoder_directory=checkpoint_root / "encoders"
                if checkpoint_root and shares_encoder
                else None,
                callbacks=tuple(callbacks),
            )
            get_diagnosis = diagnoses.bind(spec, problem.identity.get("data_fingerprint"))
            result = execute_run(
                spec, candidates, cache, environment, grid.artifacts, get_diagnosis
            )
            if directory:
                update_results_file(directory)
            yield result


@dataclasses.dataclass(frozen=True)
class SweepPoint:
    """The directories of one value of a swept setting. See `execute_grid`."""

    directory: Path | None
    checkpoint_root: Path | None


def get_sweep_points(
    setting: str, labels: Sequence[str], config: RunConfig, directory: Path | None
) -> list[SweepPoint]:
    """Returns `directory/SETTING/LABEL` for each value. An evaluation setting trains only once."""
    if directory is None:
        return [SweepPoint(None, None) for _ in labels]
    paths = [directory / setting.replace("_", "-") / label for label in labels]
    is_shared = setting in list_evaluation_settings(config)
    return [SweepPoint(path, paths[0] if is_shared else path) for path in paths]
