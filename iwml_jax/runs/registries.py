"""The registries of weightings, heads and data sets, and all registries together."""

from collections.abc import Callable
from typing import Any

from iwml_jax.datasets.loading import DataSource
from iwml_jax.errors import UserError
from iwml_jax.heads.adapted import AdaptedHead
from iwml_jax.heads.base import Head
from iwml_jax.heads.linear import CentroidHead, RidgeHead
from iwml_jax.runs.backbones import BACKBONES
from iwml_jax.runs.components import Component, Registry
from iwml_jax.runs.learners import LEARNERS
from iwml_jax.weighting.base import Weighting
from iwml_jax.weighting.class_ratio import ClassRatioWeighting
from iwml_jax.weighting.paper import (
    AutoencoderWeighting,
    MeanDistanceWeighting,
    PaperWeighting,
    RawInputWeighting,
)
from iwml_jax.weighting.simplex import SimplexWeighting

LEARNER_HEAD = "learner"  # The learner's own `predict`.
_HEAD_METHODS = ("prepare", "transform", "fit", "predict")


def _check_weighting(value: Any) -> Weighting:
    if not isinstance(value, Weighting):
        raise UserError(f"`weighting` must be a name or an iwml.Weighting instance, not {value!r}.")
    return value


def _check_head(value: Any) -> Head | None:
    if value is not None and not all(hasattr(value, name) for name in _HEAD_METHODS):
        raise UserError(f"`head` must be a name or have the methods {', '.join(_HEAD_METHODS)}.")
    return value


WEIGHTINGS = Registry("weighting", _check_weighting)
HEADS = Registry("head", _check_head)
DATASETS: Registry[Callable[[], DataSource]] = Registry("dataset")


def register_weighting(name: str, weighting: Weighting) -> None:
    """Adds the method `name`, which trains a ProtoNet, and `name-LEARNER` for other learners."""
    WEIGHTINGS.register(name, weighting)


def register_head(name: str, head: Head) -> None:
    """Makes a head available as the setting `head=name`."""
    HEADS.register(name, head)


def register_dataset(name: str, load: Callable[[], DataSource]) -> None:
    """Makes `name` valid as a source, target or test set.

    Args:
      name: the name to pass instead of a path.
      load: returns a path, inputs, or `(inputs, labels)`. If it is a callable frozen dataclass,
        its fields become settings.
    """
    DATASETS.register(name, load)


def list_registered_components() -> list[tuple[str, Component[Any]]]:
    """Returns the kind and the component of every registry entry."""
    registries: list[Registry[Any]] = [BACKBONES, LEARNERS, WEIGHTINGS, HEADS, DATASETS]
    return [(registry.kind, component) for registry in registries for component in registry]


register_weighting("iwml", ClassRatioWeighting())
register_weighting("iwml-paper", PaperWeighting())
register_weighting("wml", SimplexWeighting())
register_weighting("iwml-no-mmd", MeanDistanceWeighting())
register_weighting("iwml-no-deep-kernel", RawInputWeighting())
register_weighting("iwml-autoencoder", AutoencoderWeighting())

HEADS.register(LEARNER_HEAD, None)
register_head("centroid", CentroidHead())
register_head("ridge", RidgeHead())
register_head("adapted", AdaptedHead())
