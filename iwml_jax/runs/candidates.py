"""The backbones that a run considers, and the data that each one receives."""

import dataclasses
import logging

import numpy as np
from jax.sharding import Mesh

from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.data.unlabelled import UnlabelledSet
from iwml_jax.errors import UserError
from iwml_jax.models.pretrained.checkpoint import WeightsUnavailableError
from iwml_jax.runs.backbones import DEFAULT_PRETRAINED, convert_to_backbone
from iwml_jax.runs.compilation import build_learner
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.features import PreparedProblem, prepare_problem
from iwml_jax.runs.learners import DEFAULT_LEARNER
from iwml_jax.runs.problem import Problem, check_class_counts
from iwml_jax.runs.spec import RunSpec

logger = logging.getLogger(__name__)

# Setting one of these asks for a network trained from scratch.
SCRATCH_SETTINGS = ("filters", "widths", "global_pooling", "classification_size")
_MIN_PRETRAINED_IMAGE_SIZE = 64


def configure_backbone(config: RunConfig, backbone: str | None = None) -> RunConfig:
    """Returns `config` with this backbone, or with its own, and with the backbone's defaults."""
    config = config if backbone is None else config.replace(backbone=backbone)
    return config.with_defaults(**convert_to_backbone(config.backbone.value).get_default_settings())


def _allows_frozen_features(spec: RunSpec) -> bool:
    """Whether neither the method nor a setting implies a network trained from scratch."""
    settings = spec.config.explicit_settings
    has_separate_encoder = spec.weighting and spec.weighting.value.encoder_plan.learner
    return (
        spec.learner.name == DEFAULT_LEARNER
        and not has_separate_encoder
        and not any(name in settings for name in SCRATCH_SETTINGS)
        and settings.get("image_size", _MIN_PRETRAINED_IMAGE_SIZE) >= _MIN_PRETRAINED_IMAGE_SIZE
    )


def list_candidates(spec: RunSpec) -> list[RunConfig]:
    """Returns a configuration for each backbone that the run considers.

    There are two only for `backbone="auto"` on images: the pretrained model, then Conv4.
    """
    config = spec.config
    if not config.selects_backbone:
        return [configure_backbone(config)]
    input_kind = spec.problem_factory.input_kind
    scratch = configure_backbone(config, "conv4" if input_kind == "image" else "mlp")
    frozen_name = {"image": DEFAULT_PRETRAINED, "features": "adapter"}.get(input_kind)
    if config.explicit_settings.get("finetune_blocks"):
        return [configure_backbone(config, DEFAULT_PRETRAINED)]
    if frozen_name and not spec.problem_factory.has_source:
        return [configure_backbone(config, frozen_name)]
    if not frozen_name or not _allows_frozen_features(spec):
        return [scratch]
    try:
        frozen = configure_backbone(config, frozen_name)
    except WeightsUnavailableError as error:
        logger.warning(f"Training conv4 from scratch, which is usually less accurate. {error}")
        return [scratch]
    return [frozen, scratch] if input_kind == "image" else [frozen]


class ProblemCache:
    """Loads and prepares each problem once, for the runs that share it."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._problems: dict[object, Problem] = {}

    def _load(self, spec: RunSpec, preprocessing: Preprocessing) -> Problem:
        config = spec.config
        data_settings = (config.task, config.data, config.batch, config.evaluation)
        key = (spec.problem_factory, data_settings, preprocessing, spec.shots, spec.seed)
        if key not in self._problems:
            create_problem = spec.problem_factory.create_problem
            problem = create_problem(config, preprocessing, spec.shots, spec.seed)
            if config.data.flat_target and problem.target is not None:
                problem = dataclasses.replace(problem, target=UnlabelledSet(problem.target.inputs))
            self._problems[key] = problem
        return self._problems[key]

    def load_problem(self, spec: RunSpec, candidate: RunConfig) -> Problem:
        """Returns the run's problem at the resolution of a candidate's backbone."""
        image_size, channels = candidate.data.image_size, candidate.data.channels
        preprocessing = Preprocessing(image_size, channels)
        if spec.problem_factory.input_kind == "image":
            backbone = convert_to_backbone(candidate.backbone.value)
            preprocessing = backbone.get_preprocessing(image_size, channels)
        return self._load(spec, preprocessing)

    def load_reference_problem(self, spec: RunSpec, candidates: list[RunConfig]) -> Problem:
        """Returns the problem that identifies the run's data, whichever backbone it selects."""
        return self.load_problem(spec, candidates[-1])

    def prepare_problem(
        self, spec: RunSpec, candidate: RunConfig, use_target: bool = True
    ) -> PreparedProblem:
        """Returns the run's problem as a candidate's network inputs, with or without the target.

        Without it, the problem is the control of a comparison, and needs a test set. Features are
        then scaled on the test inputs, because `iwml predict` would scale them on its support. A
        control with unscaled features would overstate the target's effect.
        """
        problem = self.load_problem(spec, candidate)
        if not use_target:
            assert problem.test is not None
            test_inputs = np.asarray(problem.test.dataset.inputs)
            problem = dataclasses.replace(problem, target=UnlabelledSet(test_inputs))
        min_items = spec.shots + max(candidate.task.queries, candidate.batch.pool_queries)
        backbone = convert_to_backbone(candidate.backbone.value)
        prepared = prepare_problem(problem, backbone, min_items, self.mesh)
        if use_target:
            return prepared
        return dataclasses.replace(
            prepared,
            problem=dataclasses.replace(prepared.problem, target=None),
            original=dataclasses.replace(prepared.original, target=None),
        )


def _validate_pretraining(candidate: RunConfig, problem: Problem) -> None:
    if candidate.pretraining.classification_share and problem.is_regression:
        raise UserError("Regression has no classes, so `classification_share` must be 0.")
    if (size := candidate.pretraining.classification_size) is None:
        return
    min_size = convert_to_backbone(candidate.backbone.value).min_image_size
    if min_size is None:
        raise UserError("`classification_size` needs the `backbone` conv4 or resnet12.")
    if not min_size <= size <= candidate.data.image_size:
        raise UserError(
            f"`classification_size` must be from {min_size} to the `image_size`, "
            f"{candidate.data.image_size}, not {size}."
        )


def validate_run(spec: RunSpec, candidate: RunConfig, problem: Problem) -> None:
    """Raises `UserError` unless the run is possible with this candidate."""
    backbone = convert_to_backbone(candidate.backbone.value)
    backbone.validate(problem.input_spec.kind, candidate.data.image_size)
    learner = build_learner(candidate.configure(spec.learner).value, candidate, problem.input_spec)
    _validate_pretraining(candidate, problem)
    if problem.test is not None:
        shape = problem.get_task_shape(candidate, spec.shots, is_test=True)
        setting = "test_queries" if candidate.evaluation.test_queries else "queries"
        check_class_counts("test", problem.test.dataset, shape, setting)
    if problem.train is None or problem.validation is None:
        if not backbone.is_pretrained or learner.embed is None:
            raise UserError(
                f"{spec.method.name} with the backbone {candidate.backbone.name} needs a `source`."
            )
        return

    shape = problem.get_task_shape(candidate, spec.shots)
    if len(problem.validation.dataset):
        check_class_counts("validation", problem.validation.dataset, shape, "queries")
    spare_classes = 0 if learner.spec.spare_from_target else learner.spec.spare_count
    shape = dataclasses.replace(shape, ways=shape.ways + spare_classes)
    check_class_counts("training", problem.train.dataset, shape, "queries")
    if learner.embed and candidate.batch.batching == "shared" and not problem.is_regression:
        shape = dataclasses.replace(shape, queries=candidate.batch.pool_queries)
        check_class_counts("training", problem.train.dataset, shape, "pool_queries")
    if spec.weighting is None:
        return
    if problem.target is None:
        raise UserError(
            f"{spec.method.name} needs a `target`. Pass one, or use {spec.learner.name}."
        )
    weighting = candidate.configure(spec.weighting).value
    if weighting.encoder_plan.step_fraction and candidate.optimizer.steps < 2:
        raise UserError(f"{spec.method.name} needs `steps` of 2 or more, for its encoder.")
    weighting.validate(problem.train, problem.target)
