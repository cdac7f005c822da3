"""Executes one run: selects and trains a model, tests it, and records the result."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from iwml_jax.errors import UserError
from iwml_jax.evaluation.metrics import compute_confidence_interval
from iwml_jax.parallel.hosts import check_hosts_agree, on_first_host
from iwml_jax.runs.candidates import ProblemCache
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.diagnosis import get_class_weights, list_extreme_classes
from iwml_jax.runs.directory import check_run_directory
from iwml_jax.runs.figure_data import create_weight_arrays, measure_adaptation
from iwml_jax.runs.identity import (
    describe_evaluation,
    describe_run,
    describe_settings,
    verify_run_identity,
)
from iwml_jax.runs.learners import get_baseline
from iwml_jax.runs.model_file import MODEL_FILE, decode_model, encode_model, read_model_file
from iwml_jax.runs.pipeline import Pipeline, RunEnvironment
from iwml_jax.runs.problem import create_problem_keys
from iwml_jax.runs.result import (
    TEST_CLASSES,
    VALIDATION_CLASSES,
    RunResult,
    encode_array,
    encode_arrays,
    load_result_fields,
    save_result,
)
from iwml_jax.runs.selection import Selection, select_pipeline
from iwml_jax.runs.spec import RunSpec
from iwml_jax.runs.task_evaluation import TaskPredictions, create_prediction_arrays, predict_tasks
from iwml_jax.runs.trained_model import TrainedModel
from iwml_jax.storage.formats import get_package_versions
from iwml_jax.storage.records import Record
from iwml_jax.training.class_source import ClassTaskSource
from iwml_jax.training.regression_source import RegressionTaskSource
from iwml_jax.training.task_source import TaskSource

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Artifacts:
    """The optional files of a run's directory.

    Attributes:
      model: whether to save `model.npz`.
      figures: whether to save the arrays of the report's figures.
      outcomes: whether to keep the result of every test query, and to include the variance of the
        test items in `ci95`. The papers' intervals are over tasks alone.
    """

    model: bool = True
    figures: bool = True
    outcomes: bool = False


@dataclasses.dataclass(frozen=True)
class _TestResult:
    """The score on each test task, and the predictions if `Artifacts.outcomes` applies."""

    scores: np.ndarray
    predictions: TaskPredictions | None = None


def _get_test_source(pipeline: Pipeline) -> TaskSource | None:
    """Returns the test set, or else the weighted validation classes, or None without a source."""
    if pipeline.problem.test is not None or pipeline.problem.train is None:
        return pipeline.problem.test
    return pipeline.weighted_start.weighting.validation


def _sample_test_rows(pipeline: Pipeline, source: TaskSource, min_count: int = 1) -> np.ndarray:
    """Samples the test tasks, which depend on the data, shots and seed, but not on the method."""
    _, key = create_problem_keys(pipeline.spec.seed)
    shape = pipeline.problem.get_task_shape(pipeline.config, pipeline.spec.shots, is_test=True)
    return source.sample_task_rows(
        key, max(pipeline.config.evaluation.test_tasks, min_count), shape
    )


def _test_models(
    pipeline: Pipeline, models: tuple[TrainedModel, ...], artifacts: Artifacts
) -> _TestResult:
    """Scores each test task. Of several models, each gets one task."""
    source = _get_test_source(pipeline)
    if source is None:
        return _TestResult(np.empty(0, np.float32))
    task_rows = _sample_test_rows(pipeline, source, len(models))
    mesh = pipeline.environment.mesh
    if artifacts.outcomes and isinstance(pipeline.problem.test, ClassTaskSource):
        (model,) = models
        predictions = predict_tasks(model, source.dataset, task_rows, pipeline.spec.shots, mesh)
        return _TestResult(predictions.outcomes.scores, predictions)
    rows_by_model = [task_rows] if len(models) == 1 else task_rows[: len(models), None]
    scores = []
    for model, rows in zip(models, rows_by_model, strict=True):
        evaluate = source.create_evaluator(rows, pipeline.spec.shots, mesh)
        scores.append(evaluate(model.create_predictor(), model.state))
    return _TestResult(np.concatenate(scores))


def _summarize_test(metric: str, test: _TestResult) -> Record:
    scores = test.scores
    if not len(scores):
        return {}
    mean = float(scores.mean(dtype=np.float64))
    summary = {metric: mean, "ci95": compute_confidence_interval(scores), "test_tasks": len(scores)}
    if test.predictions is None:
        return summary
    outcomes = test.predictions.outcomes
    return summary | {"ci95": outcomes.compute_half_width(), "test_items": outcomes.item_count}


def _encode_outcomes(test: _TestResult, filename: str) -> tuple[Record, dict[str, bytes]]:
    """Returns the record value that names the file of any outcomes, and that file."""
    if test.predictions is None:
        return {}, {}
    return {"outcomes": filename}, {filename: encode_arrays(vars(test.predictions.outcomes))}


def _score_references(
    selection: Selection, cache: ProblemCache, environment: RunEnvironment, artifacts: Artifacts
) -> dict[str, _TestResult]:
    """Scores the test tasks without training, and with the selected backbone but no target."""
    pipeline = selection.pipeline
    spec = pipeline.spec
    if not spec.config.evaluation.compare or pipeline.problem.test is None:
        return {}
    first = selection.first
    scores = {"without_training": _test_models(first, (first.untrained_model,), artifacts)}
    uses_target = spec.weighting or pipeline.config.head.value or pipeline.prepared.transform.scaler
    if pipeline.problem.target is not None and uses_target:
        spec = dataclasses.replace(spec, method=dataclasses.replace(spec.method, weighting=None))
        prepared = cache.prepare_problem(spec, pipeline.config, use_target=False)
        child = environment.create_child(
            f"{pipeline.config.backbone.name.split('/')[-1]}-no-target"
        )
        unaided = Pipeline(spec, pipeline.config, prepared, child)
        scores["without_target"] = _test_models(unaided, unaided.outcome.models, artifacts)
    return scores


def _create_record(selection: Selection, test: _TestResult, identity: Record) -> Record:
    pipeline = selection.pipeline
    spec, outcome = pipeline.spec, pipeline.outcome
    config = outcome.models[0].config
    problem = pipeline.problem
    weighting = None if problem.train is None else pipeline.weighted_start.weighting
    components = [config.backbone, *spec.components, config.head]
    return {
        **{key: identity[key] for key in ("method", "shots", "seed", "learner", "weighting")},
        **_summarize_test(problem.metric, test),
        **spec.tags,
        "baseline": get_baseline(spec.learner.name),
        "tested_on": TEST_CLASSES if problem.test else VALIDATION_CLASSES,
        "ess": weighting.ess if weighting else 1.0,
        "ess_over": weighting.ess_over if weighting else "tasks",
        "self_supervised": weighting.self_supervised_fraction if weighting else 0.0,
        "train_seconds": outcome.seconds,
        "ways": problem.get_task_shape(config, spec.shots).ways,
        "transductive": outcome.models[0].create_predictor().learner.spec.is_transductive,
        "steps": outcome.step_count,
        "training_images": outcome.input_count,
        f"validation_{problem.metric}": outcome.validation_score,
        **({"selection": selection.reason} if selection.reason else {}),
        **({"automatic_head": True} if config.head.name != pipeline.config.head.name else {}),
        "settings": describe_settings(config, components),
        "evaluation": describe_evaluation(spec.config),
        "data_fingerprint": identity.get("data_fingerprint"),
        "versions": get_package_versions(),
    }


def _create_figure_data(pipeline: Pipeline, test: _TestResult) -> tuple[Record, dict[str, Any]]:
    """Returns further record values, and the arrays of `exhibit.npz`."""
    source = _get_test_source(pipeline)
    if not isinstance(source, RegressionTaskSource):
        arrays = create_weight_arrays(pipeline)
        if test.predictions is not None:
            arrays |= create_prediction_arrays(test.predictions, pipeline.environment.mesh)
        return {}, arrays
    errors, arrays = measure_adaptation(pipeline, source, _sample_test_rows(pipeline, source))
    return {"mse_by_inner_steps": errors}, arrays


def _get_single_model(models: tuple[TrainedModel, ...]) -> TrainedModel:
    if len(models) > 1:
        raise UserError("This method trains one model for each target task, and keeps none.")
    return models[0]


def _create_stored_model_loader(
    spec: RunSpec, candidates: list[RunConfig], environment: RunEnvironment, artifacts: Artifacts
) -> Callable[[], TrainedModel]:
    """Reads the model file now, because the local copy of a `gs://` directory is temporary."""
    if not artifacts.model or environment.directory is None:
        return _raise_no_model
    description, arrays = on_first_host(read_model_file)(environment.directory / MODEL_FILE)
    backbone = candidates[0].backbone if len(candidates) == 1 else None
    head = spec.config.explicit_settings.get("head")
    return lambda: decode_model(
        description, arrays, backbone=backbone, learner=spec.learner, head=head
    )


def _raise_no_model() -> TrainedModel:
    raise UserError("This run saved no model.")


def execute_run(
    spec: RunSpec,
    candidates: list[RunConfig],
    cache: ProblemCache,
    environment: RunEnvironment,
    artifacts: Artifacts,
    get_diagnosis: Callable[[Pipeline], Record | None],
) -> RunResult:
    """Returns the run's result. A finished run is loaded, and a stopped one resumes.

    Args:
      spec: the run.
      candidates: its validated candidates.
      cache: loads its data.
      environment: where it executes and reports.
      artifacts: the optional files to save, if it has a directory.
      get_diagnosis: returns the diagnosis of a pipeline's data.
    """
    directory = environment.directory
    identity = describe_run(spec, candidates, cache.load_reference_problem(spec, candidates))
    check_hosts_agree(identity | describe_evaluation(spec.config))
    if directory:
        check_run_directory(directory)
        verify_run_identity(directory / "run.json", identity)
        if fields := load_result_fields(
            directory, describe_evaluation(spec.config), artifacts.model
        ):
            load_model = _create_stored_model_loader(spec, candidates, environment, artifacts)
            return RunResult(**fields, load_model=load_model)

    selection = select_pipeline(spec, candidates, cache, environment)
    pipeline = selection.pipeline
    models = pipeline.outcome.models
    test = _test_models(pipeline, models, artifacts)
    weights = get_class_weights(pipeline)
    record = _create_record(selection, test, identity)
    if diagnosis := get_diagnosis(selection.first):
        record["diagnosis"] = diagnosis | list_extreme_classes(weights)
    values, files = _encode_outcomes(test, "outcomes.npz")
    record |= values
    for name, reference in _score_references(selection, cache, environment, artifacts).items():
        suffix = name.replace("_", "-")
        filename = f"scores-{suffix}.npy"
        values, outcome_files = _encode_outcomes(reference, f"outcomes-{suffix}.npz")
        files |= outcome_files | {filename: encode_array(reference.scores)}
        summary = _summarize_test(pipeline.problem.metric, reference) | values
        record.setdefault("references", {})[name] = summary | {"scores": filename}
    if directory and artifacts.figures:
        values, arrays = _create_figure_data(pipeline, test)
        record |= values
        files |= {"exhibit.npz": encode_arrays(arrays)} if arrays else {}
    if directory and artifacts.model:
        metadata = {key: identity[key] for key in ("method", "shots", "seed")}
        files[MODEL_FILE] = encode_model(models[0], metadata | pipeline.problem.identity)
    result = RunResult(
        record=record,
        scores=test.scores,
        history=pipeline.outcome.history,
        weights=weights,
        load_model=lambda: _get_single_model(models),
    )
    if directory:
        save_result(directory, result, files)
    return result
