"""Plans the stages that train a run's backbone between the weights and the episodes."""

import dataclasses
import math

import numpy as np

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.image_content import are_drawings, find_mirrorable_classes
from iwml_jax.data.views import DrawingViews, PhotoViews, Views
from iwml_jax.learners.base import Learner
from iwml_jax.learners.pretraining import (
    create_classification_objective,
    create_contrastive_objective,
)
from iwml_jax.models.network import Network
from iwml_jax.runs.backbones import convert_to_backbone
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.features import PreparedProblem
from iwml_jax.training.pretraining_batches import (
    ClassificationSampler,
    PairSampler,
    PretrainingBatches,
)
from iwml_jax.weighting.base import WeightingResult

_CONTENT_SAMPLE_SIZE = 256
_GREYSCALE_PROBABILITY = 0.1
_PATCH_SIDE = 0.5  # as a fraction of the image's side
# Both objectives tolerate a higher learning rate than episodes do. A backbone that may be
# pretrained keeps the run's own rate.
_SCRATCH_RATE_FACTOR = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainingStage:
    """One stage, which has its own optimiser state and schedule.

    Attributes:
      name: its name in progress events, and that of its checkpoint directory.
      objective: its loss. Only the parameters under `"backbone"` outlast the stage.
      batches: its batches.
      config: the run's settings, with the stage's `steps` and `learning_rate`.
    """

    name: str
    objective: Learner
    batches: PretrainingBatches
    config: RunConfig


def _select_classification_views(config: RunConfig, classes: ClassDataset) -> Views:
    rng = np.random.default_rng(0)
    labels = rng.choice(len(classes), _CONTENT_SAMPLE_SIZE, p=classes.probabilities)
    if are_drawings(classes.inputs[classes.starts[labels]]):
        return DrawingViews()
    height, width, _ = classes.inputs.shape[1:]
    size = config.pretraining.classification_size
    return PhotoViews(size=(size, size) if size else (height, width))


def select_contrastive_views(config: RunConfig, images: np.ndarray) -> Views:
    """Selects rotated patches at the photos' own resolution if the backbone takes them.

    An enlarged crop is blurred, so a network that learns from crops misses the fine texture.
    """
    if are_drawings(images):
        return DrawingViews()
    height, width, _ = images.shape[1:]
    min_size = convert_to_backbone(config.backbone.value).min_image_size
    if min_size is None or min(height, width) <= min_size:
        return PhotoViews(size=(height, width), greyscale_probability=_GREYSCALE_PROBABILITY)
    size = max(math.ceil(_PATCH_SIDE * height), min_size)
    return PhotoViews(
        size=(size, size),
        side_range=(size / height, size / height),
        greyscale_probability=_GREYSCALE_PROBABILITY,
        rotates=True,
    )


def _create_classification_batches(
    config: RunConfig, prepared: PreparedProblem, weighting: WeightingResult, input_count: int
) -> PretrainingBatches:
    assert prepared.problem.train is not None
    classes = prepared.problem.train.dataset
    if weighting.class_weights is not None:
        classes = classes.reweight(weighting.class_weights)
    views = None
    can_mirror = np.zeros(len(classes), bool)
    if prepared.has_images:
        views = _select_classification_views(config, classes)
        can_mirror = find_mirrorable_classes(classes)
    sampler = ClassificationSampler(classes, can_mirror)
    return PretrainingBatches(sampler=sampler, views=views, max_input_count=input_count)


def plan_pretraining(
    config: RunConfig,
    prepared: PreparedProblem,
    network: Network,
    weighting: WeightingResult,
    *,
    contrastive_fraction: float,
    step_count: int,
    input_count: int,
) -> list[PretrainingStage]:
    """Returns the stages in order: whole classification, then self-supervision on the target.

    Self-supervision takes its fraction of the steps, and classification its share of the rest.

    Args:
      config: the settings.
      prepared: the data.
      network: the backbone.
      weighting: gives the class weights.
      contrastive_fraction: the fraction of the steps for self-supervision.
      step_count: the steps for these stages and the episodes. At least one is left for episodes.
      input_count: the number of inputs in a batch of episodes.
    """
    contrastive_steps = min(round(contrastive_fraction * step_count), step_count - 1)
    labelled_steps = step_count - contrastive_steps
    classification_steps = int(config.pretraining.classification_share * labelled_steps)
    if not convert_to_backbone(config.backbone.value).is_pretrained:
        config = config.replace(learning_rate=_SCRATCH_RATE_FACTOR * config.optimizer.learning_rate)
    problem = prepared.problem
    stages = []
    if classification_steps > 0:
        assert problem.train is not None
        stage = PretrainingStage(
            name="classification",
            objective=create_classification_objective(network, len(problem.train.dataset)),
            batches=_create_classification_batches(config, prepared, weighting, input_count),
            config=config.replace(steps=classification_steps),
        )
        stages.append(stage)
    if contrastive_steps > 0:
        assert problem.target is not None
        images = problem.target.inputs
        views = select_contrastive_views(config, images)
        stage = PretrainingStage(
            name="self-supervision",
            objective=create_contrastive_objective(network),
            batches=PretrainingBatches(
                sampler=PairSampler(images), views=views, max_input_count=input_count
            ),
            config=config.replace(steps=contrastive_steps),
        )
        stages.append(stage)
    return stages
