"""`iwml.run` and its relatives: whole runs on a user's data."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import jax

from iwml_jax.datasets.loading import ManifestColumns
from iwml_jax.errors import UserError
from iwml_jax.parallel.hosts import on_first_host
from iwml_jax.parallel.sharding import create_mesh
from iwml_jax.runs.candidates import ProblemCache, list_candidates, validate_run
from iwml_jax.runs.classifier import Classifier
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.diagnosis import diagnose_problem, get_class_weights, list_extreme_classes
from iwml_jax.runs.directory import lock_run_directory, write_outputs
from iwml_jax.runs.execution import Artifacts
from iwml_jax.runs.grid import Grid, create_run_specs, execute_grid, get_sweep_points
from iwml_jax.runs.methods import Method, get_method
from iwml_jax.runs.model_file import MODEL_FILE
from iwml_jax.runs.pipeline import Pipeline, RunEnvironment
from iwml_jax.runs.progress import Callback
from iwml_jax.runs.result import RunResult
from iwml_jax.runs.selection import create_first_pipeline
from iwml_jax.runs.spec import check_seed, create_run_spec
from iwml_jax.runs.user_data import UserData, create_problem_factory
from iwml_jax.storage.records import Record

type OutputDirectory = str | os.PathLike[str] | None

USER_DEFAULTS = {"queries": 3}  # Few queries, so that small classes qualify.
_ACCELERATOR_DEFAULTS = {"image_size": 84, "filters": 64, "steps": 10_000}


def get_default_precision() -> Literal["float32", "bfloat16"]:
    """Returns the default precision of convolutions: bfloat16 on an accelerator."""
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def apply_user_defaults(config: RunConfig | None) -> RunConfig:
    """Applies the defaults for a user's data on this device."""
    if not isinstance(config, RunConfig | None):
        raise UserError(f"`config` must be an iwml.RunConfig, not {config!r}.")
    defaults = {} if jax.default_backend() == "cpu" else _ACCELERATOR_DEFAULTS
    config = config or RunConfig()
    return config.with_defaults(**USER_DEFAULTS, **defaults, precision=get_default_precision())


def create_user_grid(
    data: UserData,
    methods: Sequence[str | Method],
    config: RunConfig | None,
    shots: Sequence[int],
    seeds: Sequence[int],
) -> Grid:
    """Creates the grid of `iwml train`."""
    config = apply_user_defaults(config)
    specs = create_run_specs(methods, config, shots, seeds, create_problem_factory(data, config))
    for spec in specs:
        if spec.weighting and spec.weighting.value.model_count > 1:
            raise UserError(
                f"{spec.method.name} trains a model for each target task. Use it in an experiment."
            )
    artifacts = Artifacts(outcomes=True)
    return Grid(identity={"experiment": "train"}, config=config, specs=specs, artifacts=artifacts)


def publish_model(grid: Grid, directory: Path) -> None:
    """Copies the first run's model to the top of the output directory."""
    content = on_first_host((directory / grid.specs[0].name / MODEL_FILE).read_bytes)()
    write_outputs(directory, {MODEL_FILE: content})


@contextlib.contextmanager
def _lock_optional_directory(path: OutputDirectory) -> Iterator[Path | None]:
    with contextlib.nullcontext() if path is None else lock_run_directory(Path(path)) as directory:
        yield directory


def run_grid(
    source: Any,
    target: Any,
    test: Any = None,
    methods: Sequence[str | Method] = ("iwml",),
    config: RunConfig | None = None,
    shots: Sequence[int] = (1,),
    seeds: Sequence[int] = (0,),
    output_directory: OutputDirectory = None,
    callbacks: Sequence[Callback] = (),
    *,
    sweep: tuple[str, Sequence[Any]] | None = None,
    columns: ManifestColumns | None = None,
) -> list[RunResult]:
    """Calls `run` for each combination. The methods of one seed get the same test tasks.

    Args:
      sweep: a setting and its values. The grid is repeated for each, in the subdirectory
        `SETTING/VALUE` of any output directory.

    The other arguments are those of `run`.

    Returns:
      The results, ordered by swept value, seed, shots and method.
    """
    methods = [methods] if isinstance(methods, str | Method) else methods
    data = UserData(source=source, target=target, test=test, columns=columns or ManifestColumns())
    if sweep is None:
        grid = create_user_grid(data, methods, config, shots, seeds)
        with _lock_optional_directory(output_directory) as directory:
            results = list(execute_grid(grid, directory, callbacks))
            if directory:
                publish_model(grid, directory)
        return results
    setting, values = sweep
    config = apply_user_defaults(config)
    configs = [config.replace(**{setting: value}) for value in values]
    grids = [create_user_grid(data, methods, each, shots, seeds) for each in configs]
    with _lock_optional_directory(output_directory) as directory:
        points = get_sweep_points(setting, list(map(str, values)), config, directory)
        return [
            result
            for grid, point in zip(grids, points, strict=True)
            for result in execute_grid(grid, point.directory, callbacks, point.checkpoint_root)
        ]


def run(
    source: Any,
    target: Any,
    test: Any = None,
    method: str | Method = "iwml",
    config: RunConfig | None = None,
    shots: int = 1,
    seed: int = 0,
    output_directory: OutputDirectory = None,
    callbacks: Sequence[Callback] = (),
    *,
    columns: ManifestColumns | None = None,
) -> RunResult:
    """Trains a few-shot model on `source` for use on data like `target`.

    Args:
      source: labelled data: a path, a pair `(inputs, labels)`, a registered name, a list of those
        with one for each domain, or `RegressionTasks`. With None, a pretrained backbone is used
        without training.
      target: unlabelled data: a path, inputs, or a registered name. Inputs are an array, a list of
        image paths or PIL images, or a dict of arrays.
      test: labelled data from the target, in a form of `source`. It is used only for scoring.
      method: a method's name, or a `Method`.
      config: the settings.
      shots: the number of support items of each class.
      seed: determines the validation split, the model and the test tasks.
      output_directory: where to keep checkpoints and results. The same call resumes there.
      callbacks: functions that receive each `ProgressEvent`.
      columns: the columns to read from CSV manifests, where those are ambiguous.

    Returns:
      The result, with the classifier, weights, diagnosis and history.
    """
    check_seed(seed)
    (result,) = run_grid(
        source,
        target,
        test,
        [method],
        config,
        [shots],
        [seed],
        output_directory,
        callbacks,
        columns=columns,
    )
    return result


def _create_first_pipeline(
    data: UserData, config: RunConfig, shots: int, seed: int, callbacks: Sequence[Callback]
) -> Pipeline:
    """Creates the pipeline that `run` would start with, for the method iwml."""
    config = apply_user_defaults(config)
    config.validate_names()
    spec = create_run_spec(
        get_method("iwml"), config, shots, seed, create_problem_factory(data, config)
    )
    candidates = list_candidates(spec)
    cache = ProblemCache(create_mesh())
    validate_run(spec, candidates[0], cache.load_problem(spec, candidates[0]))
    environment = RunEnvironment(mesh=cache.mesh, callbacks=tuple(callbacks))
    return create_first_pipeline(spec, candidates, cache, environment)


def create_classifier(data: UserData, config: RunConfig) -> Classifier:
    """Creates a classifier from a pretrained backbone and any target, without training."""
    return Classifier(_create_first_pipeline(data, config, 1, 0, ()).untrained_model)


def estimate_class_weights(
    data: UserData, config: RunConfig, shots: int, seed: int, callbacks: Sequence[Callback] = ()
) -> tuple[dict[str, float], Record]:
    """Runs the method iwml until it has its weights.

    Returns:
      The weight of each source class; and the `diagnosis`, `ess` and `ess_over` of a result.
    """
    data = dataclasses.replace(data, requires_validation=False)
    pipeline = _create_first_pipeline(data, config, shots, seed, callbacks)
    weights = get_class_weights(pipeline)
    result = pipeline.weighted_start.weighting
    diagnosis = (diagnose_problem(pipeline) or {}) | list_extreme_classes(weights)
    return weights, {"diagnosis": diagnosis, "ess": result.ess, "ess_over": result.ess_over}
