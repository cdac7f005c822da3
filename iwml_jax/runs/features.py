"""Converts a problem's inputs to network inputs, once, before any training."""

import dataclasses
import logging

import numpy as np
from jax.sharding import Mesh

from iwml_jax.data.feature_scaling import fit_feature_scaler, sample_rows
from iwml_jax.data.unlabelled import UnlabelledSet
from iwml_jax.ops.lazy_arrays import gather_rows
from iwml_jax.runs.backbones import AdapterBackbone, Backbone, PretrainedBackbone, is_finetuned
from iwml_jax.runs.inputs import FeatureTransform, fit_pretrained_transform
from iwml_jax.runs.problem import Problem
from iwml_jax.training.task_source import TaskSource

logger = logging.getLogger(__name__)

_MAX_TARGET_IMAGES = 16384


def _limit_class_size(source: TaskSource | None, max_items: int) -> TaskSource | None:
    if source is None or not len(source.dataset):
        return source
    dataset = source.dataset
    rows, mask = dataset.get_strided_rows(max_items)
    inputs = gather_rows([dataset.inputs], rows[mask])
    return source.replace_dataset(dataclasses.replace(dataset, inputs=inputs, counts=mask.sum(1)))


def _limit_images(problem: Problem, max_source_images: int, min_items: int) -> Problem:
    """Subsamples the source and the target, whose pretrained features are costly."""
    class_count = sum(len(part.dataset) for part in (problem.train, problem.validation) if part)
    max_items = max(min_items, max_source_images // max(class_count, 1))
    target = problem.target
    if target is not None and len(target.inputs) > _MAX_TARGET_IMAGES:
        logger.info(f"Using {_MAX_TARGET_IMAGES:,} random images of the target.")
        target = UnlabelledSet(sample_rows(target.inputs, _MAX_TARGET_IMAGES))
    return dataclasses.replace(
        problem,
        train=_limit_class_size(problem.train, max_items),
        validation=_limit_class_size(problem.validation, max_items),
        target=target,
    )


def _merge_training_domains(problem: Problem) -> Problem:
    """Lets a training task mix domains. Otherwise the smallest domain would limit its ways."""
    if problem.train is None:
        return problem
    dataset = problem.train.dataset
    dataset = dataclasses.replace(dataset, domains=np.zeros_like(dataset.domains))
    return dataclasses.replace(problem, train=problem.train.replace_dataset(dataset))


def _fit_transform(problem: Problem, backbone: Backbone, mesh: Mesh) -> FeatureTransform:
    target_inputs = None if problem.target is None else problem.target.inputs
    if isinstance(backbone, PretrainedBackbone):
        return fit_pretrained_transform(backbone.load_model(), target_inputs, mesh)
    if extractor := backbone.load_extractor():
        return fit_pretrained_transform(extractor, target_inputs, mesh)
    if problem.input_spec.kind != "features" or not backbone.scales_features:
        return FeatureTransform()
    if target_inputs is None:
        labelled = problem.train or problem.test
        assert labelled is not None
        target_inputs = np.asarray(labelled.dataset.inputs)
    return FeatureTransform(scaler=fit_feature_scaler(target_inputs))


def transform_source(
    source: TaskSource | None, transform: FeatureTransform, mesh: Mesh
) -> TaskSource | None:
    """Returns `source` with `transform` applied to its inputs."""
    if source is None or not len(source.dataset):
        return source
    dataset = source.dataset
    inputs = transform.apply(dataset.inputs, mesh)
    return source.replace_dataset(dataclasses.replace(dataset, inputs=inputs))


@dataclasses.dataclass(frozen=True)
class PreparedProblem:
    """A problem whose sources and target hold network inputs.

    Attributes:
      problem: the converted problem. Its `input_spec` still describes the original inputs.
      original: the same rows, in their own domains, before the conversion.
      transform: the conversion. It reads the test inputs only if there is no other data to
        take the scales of feature columns from.
      initial_transform: in fine-tuning, the function that the network computes at step 0, up to
        a constant factor; otherwise None. Its features are cached.
    """

    problem: Problem
    original: Problem
    transform: FeatureTransform
    initial_transform: FeatureTransform | None = None

    @property
    def has_images(self) -> bool:
        """Whether the network's inputs are images."""
        return self.problem.input_spec.kind == "image" and self.transform.extractor is None

    @property
    def example_inputs(self) -> np.ndarray:
        """Two network inputs, for their shape and dtype."""
        problem = self.problem
        source = problem.train or problem.test
        if source is not None:
            return source.dataset.inputs[:2]
        assert problem.target is not None
        return problem.target.inputs[:2]


def prepare_problem(
    problem: Problem, backbone: Backbone, min_items: int, mesh: Mesh
) -> PreparedProblem:
    """Applies the backbone's frozen extractor and feature scaling, if it has them.

    Args:
      problem: the problem, with its inputs as they were loaded.
      backbone: the backbone.
      min_items: the number of items that each source class must keep.
      mesh: the devices.
    """
    if isinstance(backbone, PretrainedBackbone):
        problem = _limit_images(problem, backbone.max_source_images, min_items)
    original = problem
    if isinstance(backbone, AdapterBackbone):
        problem = _merge_training_domains(problem)
    transform = _fit_transform(problem, backbone, mesh)
    if is_finetuned(backbone):
        return PreparedProblem(problem, original, FeatureTransform(), initial_transform=transform)
    if transform.extractor is None and transform.scaler is None:
        return PreparedProblem(problem, original, transform)
    target = problem.target
    if target is not None:
        target = target._replace(inputs=np.asarray(transform.apply(target.inputs, mesh)))
    converted = dataclasses.replace(
        problem,
        train=transform_source(problem.train, transform, mesh),
        validation=transform_source(problem.validation, transform, mesh),
        target=target,
        test=transform_source(problem.test, transform, mesh),
    )
    return PreparedProblem(converted, original, transform)
