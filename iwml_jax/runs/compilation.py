"""Builds learners and training steps, cached on only what shapes them.

Nothing here depends on the data, the weights, the step count or the evaluation settings, so the
runs of a grid share their compiled code.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from iwml_jax.data.packing import PackedLayout, unpack_inputs
from iwml_jax.learners.adaptation import InnerLoop
from iwml_jax.learners.base import Learner, Model
from iwml_jax.learners.criteria import cross_entropy, squared_error
from iwml_jax.models.network import Network, Params, Statistics
from iwml_jax.parallel.sharding import replicate
from iwml_jax.runs.backbones import BackboneLike, convert_to_backbone, is_finetuned
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.inputs import InputSpec
from iwml_jax.runs.learners import LearnerContext, LearnerFactory
from iwml_jax.runs.settings import OptimizerSettings
from iwml_jax.training.loop import StepFunction
from iwml_jax.training.state import TrainState
from iwml_jax.training.step import init_state, make_step

_CACHE_SIZE = 64
# The cosine schedule is defined over this many steps, and stretched to the actual step count.
_SCHEDULE_LENGTH = 1000
_WARMUP_LENGTH = 100


@functools.lru_cache(_CACHE_SIZE)
def _build_network(
    backbone: BackboneLike, layout: PackedLayout | None, _weights_hash: str | None
) -> Network:
    """`_weights_hash` is part of the cache key: a fine-tuned network holds its frozen weights."""
    network = convert_to_backbone(backbone).create_network()
    if layout is None:
        return network

    def apply(params: Params, statistics: Statistics, inputs: jax.Array, **options: Any) -> Any:
        return network.apply(params, statistics, unpack_inputs(inputs, layout), **options)

    return network._replace(
        init=lambda key, inputs: network.init(key, unpack_inputs(inputs, layout)), apply=apply
    )


def build_network(config: RunConfig, input_spec: InputSpec) -> Network:
    """Returns the network of the configured backbone. It takes dict inputs in packed form."""
    backbone = config.backbone.value
    weights_hash = backbone.load_model().weights_hash if is_finetuned(backbone) else None
    return _build_network(backbone, input_spec.layout, weights_hash)


@functools.lru_cache(_CACHE_SIZE)
def _call_factory(factory: LearnerFactory, context: LearnerContext) -> Learner:
    return factory(context)


def build_learner(factory: LearnerFactory, config: RunConfig, input_spec: InputSpec) -> Learner:
    """Returns the learner that a configured `factory` creates for these settings."""
    is_regression = input_spec.kind == "regression"
    settings = config.inner_loop
    context = LearnerContext(
        network=build_network(config, input_spec),
        outputs=input_spec.value_size or config.task.ways,
        inner=InnerLoop(
            step_size=settings.inner_learning_rate,
            steps=settings.inner_steps,
            test_steps=settings.test_inner_steps,
            transductive=settings.transductive,
            criterion=squared_error if is_regression else cross_entropy,
        ),
        is_regression=is_regression,
        tasks_per_step=config.batch.tasks_per_step,
    )
    return _call_factory(factory, context)


def _create_adam(settings: OptimizerSettings) -> optax.GradientTransformation:
    """Creates Adam with the step count in its state, so that changing it compiles nothing."""
    cosine = optax.warmup_cosine_decay_schedule(
        0, settings.learning_rate, _WARMUP_LENGTH, _SCHEDULE_LENGTH
    )

    def create_optimizer(budget: jax.Array) -> optax.GradientTransformation:
        learning_rate: optax.ScalarOrSchedule = settings.learning_rate
        if settings.schedule == "cosine":
            learning_rate = lambda count: cosine(_SCHEDULE_LENGTH * (count + 0.5) / budget)  # noqa: E731
        if settings.weight_decay:
            return optax.adamw(learning_rate, weight_decay=settings.weight_decay)
        return optax.adam(learning_rate)

    return optax.inject_hyperparams(create_optimizer)(budget=1.0)  # `budget` is a stored key.


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompiledLearner:
    """A learner with its optimiser and training step."""

    learner: Learner
    optimizer: optax.GradientTransformation
    has_schedule_length: bool
    step_fn: StepFunction
    mesh: Mesh

    def init_state(self, key: jax.Array, inputs: ArrayLike, step_count: int) -> TrainState:
        """Creates a replicated state whose learning-rate schedule spans `step_count` steps."""
        state = init_state(key, self.learner, self.optimizer, inputs)
        if self.has_schedule_length:
            optimizer_state = optax.tree.set(state.optimizer, budget=jnp.float32(step_count))
            state = state._replace(optimizer=optimizer_state)
        return replicate(state, self.mesh)

    def replace_backbone(self, state: TrainState, source: Model, step: int) -> TrainState:
        """Returns an initial `state` with the backbone of `source`, and its schedules at `step`."""
        params = state.model.params | {"backbone": source.params["backbone"]}
        statistics = state.model.statistics
        if statistics and source.statistics:
            statistics = source.statistics
        init_hook_state = self.learner.hooks.init_state
        hook_state = init_hook_state(params) if init_hook_state else None
        model = Model(params, statistics, hook_state)

        def is_schedule(node: Any) -> bool:
            return isinstance(node, optax.ScaleByScheduleState)

        optimizer_state = jax.tree.map(
            lambda node: node._replace(count=np.int32(step)) if is_schedule(node) else node,
            state.optimizer,
            is_leaf=is_schedule,
        )
        return replicate(TrainState(model, optimizer_state, jnp.int32(step)), self.mesh)


@functools.lru_cache(_CACHE_SIZE)
def _compile_learner(
    learner: Learner, settings: OptimizerSettings, micro_batch: int | None, mesh: Mesh
) -> CompiledLearner:
    optimizer = settings.optimizer or _create_adam(settings)
    return CompiledLearner(
        learner=learner,
        optimizer=optimizer,
        has_schedule_length=settings.optimizer is None,
        step_fn=make_step(learner, optimizer, mesh=mesh, micro_batch=micro_batch),
        mesh=mesh,
    )


def compile_learner(learner: Learner, config: RunConfig, mesh: Mesh) -> CompiledLearner:
    """Returns the training step of `learner` under these settings."""
    settings = dataclasses.replace(config.optimizer, steps=1)
    return _compile_learner(learner, settings, config.batch.micro_batch, mesh)
