"""Selects among frozen features, an adapter on them, and a network trained from scratch."""

import dataclasses

import numpy as np

from iwml_jax.data.feature_scaling import normalize_rows
from iwml_jax.errors import UserError
from iwml_jax.models.adapter import is_target_covered
from iwml_jax.runs.backbones import AdapterBackbone, is_finetuned
from iwml_jax.runs.candidates import ProblemCache
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.pipeline import Pipeline, RunEnvironment
from iwml_jax.runs.spec import RunSpec

_SELECTION_TASK_COUNT = 1000
# One shot separates the candidates best, and makes the thresholds independent of `shots`.
_SELECTION_SHOTS = 1
# Few validation classes understate the gain of training, so frozen features must win by this much.
_FROZEN_MARGIN = 0.005
# An adapter gains nothing on frozen features that already reach this validation accuracy.
_SATURATED_ACCURACY = 0.95
# A network is trained from scratch in full only if a short pilot run reaches this fraction of the
# pretrained features' accuracy above chance.
_MIN_PILOT_RATIO = 0.75
_PILOT_STEP_FRACTION = 0.1
_MIN_PILOT_STEPS = 150


@dataclasses.dataclass(frozen=True, kw_only=True)
class Selection:
    """The outcome of the selection.

    Attributes:
      pipeline: the selected pipeline.
      first: the first candidate's pipeline, which gives the diagnosis and the untrained baseline.
      reason: one sentence on the choice, or None if there was one candidate.
    """

    pipeline: Pipeline
    first: Pipeline
    reason: str | None = None


def create_first_pipeline(
    spec: RunSpec, candidates: list[RunConfig], cache: ProblemCache, environment: RunEnvironment
) -> Pipeline:
    """Creates the pipeline that runs first. It is the frozen one, unless `adapter` is "always"."""
    config = candidates[0]
    backbone = config.backbone.value
    has_source = spec.problem_factory.has_source
    if is_finetuned(backbone):
        if not has_source:
            raise UserError("`finetune_blocks` needs a `source`. Pass one, or set it to 0.")
        config = config.replace(finetune_blocks=0, adapter="never")
    if isinstance(backbone, AdapterBackbone):
        environment = environment.create_child("adapter")
        if backbone.adapter == "auto" or not has_source:
            config = config.replace(adapter="never")
    return Pipeline(spec, config, cache.prepare_problem(spec, config), environment)


def _describe_pipeline(pipeline: Pipeline) -> str:
    backbone = pipeline.config.backbone
    if not isinstance(backbone.value, AdapterBackbone):
        return f"{backbone.name} from scratch"
    features = "the given features" if backbone.name == "adapter" else f"frozen {backbone.name}"
    return f"an adapter on {features}" if pipeline.is_trained else features


def _find_validation_obstacle(first: Pipeline) -> str | None:
    """Returns why accuracy on source classes is no evidence about the target, or None if it is."""
    problem = first.problem
    if problem.train is None:
        return "there is no source"
    if problem.target is None:
        return "there is no target"
    dataset = first.weighted_start.weighting.train_sources[0].dataset
    source_features = normalize_rows(np.asarray(dataset.inputs))
    target_features = normalize_rows(problem.target.inputs)

    def check_coverage(class_probabilities: np.ndarray) -> bool:
        probabilities = np.repeat(class_probabilities / dataset.counts, dataset.counts)
        return is_target_covered(source_features, target_features, probabilities)

    if not check_coverage(dataset.probabilities):
        return "no source items are near the target's"
    original = first.prepared.original
    assert original.train is not None
    assert original.validation is not None
    is_validated = np.isin(original.train.dataset.domains, original.validation.dataset.domains)
    if is_validated.all() or check_coverage(dataset.probabilities * is_validated):
        return None
    return "the domains that cover the target are too small for validation classes"


def _score_on_validation(pipeline: Pipeline, first: Pipeline) -> float:
    """Returns the accuracy, with the head, on validation classes sampled by `first`'s weights."""
    source = pipeline.problem.validation
    assert source is not None
    frequencies = first.weighted_start.weighting.validation.dataset.frequencies
    source = source.replace_dataset(dataclasses.replace(source.dataset, frequencies=frequencies))
    shape = pipeline.problem.get_task_shape(pipeline.config, _SELECTION_SHOTS)
    task_rows = source.sample_task_rows(pipeline.keys.validation, _SELECTION_TASK_COUNT, shape)
    evaluate = source.create_evaluator(task_rows, shape.shots, pipeline.environment.mesh)
    trained = pipeline.outcome.models[0]
    return float(evaluate(trained.create_predictor(), trained.state).mean())


def _create_pilot(pipeline: Pipeline) -> Pipeline | None:
    """Returns `pipeline` with fewer steps, or None if that would save less than half of them."""
    steps = pipeline.config.optimizer.steps
    pilot_steps = max(round(_PILOT_STEP_FRACTION * steps), _MIN_PILOT_STEPS)
    if 2 * pilot_steps > steps:
        return None
    config = pipeline.config.replace(steps=pilot_steps)
    environment = pipeline.environment.create_child("pilot")
    return Pipeline(pipeline.spec, config, pipeline.prepared, environment)


def _select_by_validation(
    first: Pipeline, adapted: Pipeline | None, scratch: Pipeline | None
) -> Selection:
    """Trains the candidates that can beat `first`, and selects the most accurate."""
    scores = {first: _score_on_validation(first, first)}
    if adapted is not None and scores[first] < _SATURATED_ACCURACY:
        scores[adapted] = _score_on_validation(adapted, first)
    pilot_descriptions = []
    if scratch is not None and (pilot := _create_pilot(scratch)):
        pilot_score = _score_on_validation(pilot, first)
        chance = 1 / first.config.task.ways
        if pilot_score - chance < _MIN_PILOT_RATIO * (max(scores.values()) - chance):
            scratch = None
            steps = pilot.config.optimizer.steps
            pilot_descriptions = [f"{_describe_pipeline(pilot)} {pilot_score:.1%} at step {steps}"]
    if scratch is not None:
        scores[scratch] = _score_on_validation(scratch, first)

    best = max(scores, key=lambda each: scores[each] + _FROZEN_MARGIN * each.is_trained)
    descriptions = [f"{_describe_pipeline(each)} {score:.1%}" for each, score in scores.items()]
    comparison = ", ".join([*descriptions, *pilot_descriptions])
    reason = f"Chose {_describe_pipeline(best)} by 1-shot validation accuracy: {comparison}."
    return Selection(pipeline=best, first=first, reason=reason)


def select_pipeline(
    spec: RunSpec, candidates: list[RunConfig], cache: ProblemCache, environment: RunEnvironment
) -> Selection:
    """Selects a pipeline by importance-weighted validation, if the source is near the target.

    Otherwise, accuracy on source classes says nothing about the target, and the frozen features
    are used. Fine-tuning is never a default, so a run that asks for it makes no selection.
    """

    def create_pipeline(config: RunConfig) -> Pipeline:
        return Pipeline(spec, config, cache.prepare_problem(spec, config), environment)

    first = create_first_pipeline(spec, candidates, cache, environment)
    backbone = candidates[0].backbone.value
    if is_finetuned(backbone):
        return Selection(pipeline=create_pipeline(candidates[0]), first=first)
    has_optional_adapter = isinstance(backbone, AdapterBackbone) and backbone.adapter == "auto"
    if not has_optional_adapter and len(candidates) == 1:
        return Selection(pipeline=first, first=first)
    if obstacle := _find_validation_obstacle(first):
        reason = f"Chose {_describe_pipeline(first)}: {obstacle}."
        return Selection(pipeline=first, first=first, reason=reason)

    adapted = None
    if has_optional_adapter:
        adapted = Pipeline(spec, candidates[0], first.prepared, first.environment)
    scratch = create_pipeline(candidates[1]) if len(candidates) > 1 else None
    return _select_by_validation(first, adapted, scratch)
