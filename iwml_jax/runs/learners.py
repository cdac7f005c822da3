"""The learners that a run can use, and their registry."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

from iwml_jax.errors import UserError
from iwml_jax.learners.adaptation import InnerLoop
from iwml_jax.learners.anil import anil
from iwml_jax.learners.atu import atu
from iwml_jax.learners.autoencoder import with_autoencoder
from iwml_jax.learners.base import Learner
from iwml_jax.learners.cnp import cnp
from iwml_jax.learners.initialisation_pool import with_initialisation_pool
from iwml_jax.learners.maml import fomaml, maml
from iwml_jax.learners.meta_sgd import meta_sgd
from iwml_jax.learners.metamix import metamix
from iwml_jax.learners.protonet import protonet
from iwml_jax.learners.uncertainty import with_uncertainty
from iwml_jax.learners.weight_generator import with_weight_generator
from iwml_jax.models.network import Network
from iwml_jax.options import Options, option
from iwml_jax.runs.components import Component, Registry

DEFAULT_LEARNER = "protonet"


@dataclasses.dataclass(frozen=True, kw_only=True)
class LearnerContext:
    """The argument of a learner factory.

    Attributes:
      network: the backbone.
      outputs: the number of classes in a task, or the size of a regression target.
      inner: the inner loop that the settings describe, with the criterion of the problem.
      is_regression: whether the labels are values instead of classes.
      tasks_per_step: the number of separate tasks in a batch.
    """

    network: Network
    outputs: int
    inner: InnerLoop
    is_regression: bool
    tasks_per_step: int


type LearnerFactory = Callable[[LearnerContext], Learner]


def _require_classification(context: LearnerContext, name: str) -> None:
    if context.is_regression:
        raise UserError(f"{name} supports only classification. Try maml or iwml-maml.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ProtoNetFactory(Options):
    scale_logits: bool = option(True, "Divide ProtoNet's logits by √(embedding size).")

    def __call__(self, context: LearnerContext) -> Learner:
        _require_classification(context, "protonet")
        return protonet(context.network, context.outputs, scale_logits=self.scale_logits)


class _AutoencoderFactory(_ProtoNetFactory):
    def __call__(self, context: LearnerContext) -> Learner:
        return with_autoencoder(super().__call__(context), context.network)


def _create_adaptive_factory(
    create: Callable[[Network, int, InnerLoop], Learner],
) -> LearnerFactory:
    return lambda context: create(context.network, context.outputs, context.inner)


def _create_cnp(context: LearnerContext) -> Learner:
    return cnp(
        context.network,
        context.outputs,
        regression=context.is_regression,
        criterion=context.inner.criterion,
    )


def _create_metamix(context: LearnerContext) -> Learner:
    concentration = 0.5 if context.is_regression else 2.0
    return metamix(context.network, context.outputs, context.inner, concentration=concentration)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _AtuFactory(Options):
    atu_filters: int = option(8, "Filters in the first layer of the generator.", minimum=1)
    atu_pretraining_steps: int = option(
        100, "Steps in which the generator learns only the earth mover's distance.", minimum=0
    )
    atu_cosine_gradient: bool = option(False, "Train the generator on the gradient cosine too.")
    atu_adapt: Literal["last-block", "all"] = option(
        "last-block", "The blocks that the inner loop adapts, in addition to the head."
    )
    atu_decoder: Literal["batch-norm", "relu"] = option(
        "batch-norm", "The layer between the convolutions of the generator's decoder."
    )

    def __call__(self, context: LearnerContext) -> Learner:
        _require_classification(context, "atu")
        return atu(
            context.network,
            context.outputs,
            context.inner,
            filters=self.atu_filters,
            pretraining_steps=self.atu_pretraining_steps,
            cosine_gradient=self.atu_cosine_gradient,
            adapt=self.atu_adapt,
            decoder=self.atu_decoder,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PoolFactory(Options):
    initialisations: int = option(10, "Recent parameters in the initialisation pool.", minimum=1)

    def __call__(self, context: LearnerContext) -> Learner:
        learner = maml(context.network, context.outputs, context.inner)
        return with_initialisation_pool(learner, self.initialisations)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _WeightGeneratorFactory(_PoolFactory):
    generator_threshold: float | None = option(
        None, "Support loss above which a task is hard; by default the upper quartile."
    )

    def __call__(self, context: LearnerContext) -> Learner:
        return with_weight_generator(super().__call__(context), self.generator_threshold)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _UncertaintyFactory(_PoolFactory):
    uncertainty: Literal["slot", "optimum"] = option(
        "slot", "Learn one σ for each batch index, or use each task's optimal σ."
    )

    def __call__(self, context: LearnerContext) -> Learner:
        slot_count = context.tasks_per_step if self.uncertainty == "slot" else None
        learner = super().__call__(context)
        return with_uncertainty(learner, slot_count, regression=context.is_regression)


def _check_factory(value: Any) -> LearnerFactory:
    if not callable(value):
        raise UserError(
            f"`learner` must be a function from iwml.LearnerContext to iwml.Learner, not {value!r}."
        )
    return value


LEARNERS = Registry("learner", _check_factory)
_BASELINES: dict[str, str] = {}
_AUTOENCODER: Component[LearnerFactory] = Component("autoencoder", _AutoencoderFactory())


def register_learner(
    name: str, factory: LearnerFactory, *, baseline: str = DEFAULT_LEARNER
) -> None:
    """Adds the method `name`, and `WEIGHTING-name` for each weighting.

    Args:
      name: the name that flags and saved models use.
      factory: maps a `LearnerContext` to a `Learner`. If it is a callable frozen dataclass, its
        fields become settings.
      baseline: the method that tables pair it with.
    """
    LEARNERS.register(name, factory)
    _BASELINES[name] = baseline


def get_baseline(learner_name: str) -> str:
    """Returns the method that tables pair a learner with."""
    return _BASELINES.get(learner_name, DEFAULT_LEARNER)


def resolve_encoder_learner(name: str) -> Component[LearnerFactory]:
    """Resolves `EncoderPlan.learner`: a registered learner, or the encoder-only autoencoder."""
    return _AUTOENCODER if name == _AUTOENCODER.name else LEARNERS.resolve(name)


register_learner("protonet", _ProtoNetFactory())
register_learner("maml", _create_adaptive_factory(maml), baseline="maml")
register_learner("fomaml", _create_adaptive_factory(fomaml), baseline="maml")
register_learner("anil", _create_adaptive_factory(anil), baseline="maml")
register_learner("meta-sgd", _create_adaptive_factory(meta_sgd), baseline="maml")
register_learner("cnp", _create_cnp)
register_learner("metamix", _create_metamix, baseline="maml")
register_learner("atu", _AtuFactory(), baseline="maml")
register_learner("maml-pool", _PoolFactory(), baseline="maml")
register_learner("maml-generator", _WeightGeneratorFactory(), baseline="maml")
register_learner("maml-uncertainty", _UncertaintyFactory(), baseline="maml")
