"""The training step: the weighted update of Algorithm 2, for any learner."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from iwml_jax.errors import UserError
from iwml_jax.learners.base import Learner, Model
from iwml_jax.models.network import Params, Statistics
from iwml_jax.models.statistics import reset_statistics, update_statistics
from iwml_jax.ops.inputs import Inputs, count_rows, get_shapes, scale_inputs
from iwml_jax.parallel.sharding import create_mesh
from iwml_jax.training.gradients import BatchPartitioner, compute_batch_gradient, evaluate_tasks
from iwml_jax.training.state import Batch, StepInfo, TrainState


def _combine_optimizers(
    optimizer: optax.GradientTransformation, learner: Learner
) -> optax.GradientTransformationExtraArgs:
    """Applies the learner's own optimisers to their subtrees, and `optimizer` to the others."""
    if not (subtree_optimizers := dict(learner.hooks.optimizers)):
        return optax.with_extra_args_support(optimizer)
    return optax.partition(
        subtree_optimizers | {"learner": optimizer},  # "learner" is a key of stored checkpoints
        lambda params: {name: name if name in subtree_optimizers else "learner" for name in params},
    )


def _init_statistics(learner: Learner, params: Params, inputs: Inputs) -> Statistics:
    if not learner.embed:
        return {}
    if learner.hooks.init_statistics:
        return learner.hooks.init_statistics()
    _, statistics = learner.embed(params, None, inputs)
    return reset_statistics(statistics)


@partial(jax.jit, static_argnums=(1, 2))
def init_state(
    key: jax.Array, learner: Learner, optimizer: optax.GradientTransformation, inputs: Inputs
) -> TrainState:
    """Initialises the parameters, statistics, hook state and optimiser state.

    Args:
      key: the PRNG key of the parameters.
      learner: the learner.
      optimizer: any optax optimiser.
      inputs: `[n, ...]` example inputs, an array or a pytree of arrays.
    """
    inputs = scale_inputs(inputs)
    params = learner.init(key, inputs)
    hook_state = learner.hooks.init_state(params) if learner.hooks.init_state else None
    model = Model(params, _init_statistics(learner, params, inputs), hook_state)
    optimizer_state = _combine_optimizers(optimizer, learner).init(params)
    return TrainState(model, optimizer_state, jnp.zeros((), jnp.int32))


def _validate_batch(batch: Batch) -> tuple[int, ...]:
    """Raises `UserError` if the shapes of `batch` are inconsistent; returns `(groups, tasks)`."""
    group_count = count_rows(batch.inputs, "batch.inputs")
    indices = batch.tasks.support
    if getattr(indices, "ndim", None) != 3 or len(indices) != group_count:
        raise UserError(
            f"`batch.tasks.support` must hold indices of shape [{group_count} groups, tasks, "
            f"items], not {get_shapes(indices)}. `separate_tasks` creates a batch from inputs."
        )
    shape = indices.shape[:2]
    if batch.weights is not None and batch.weights.shape != shape:
        raise UserError(f"`batch.weights` must have shape {shape}, not {batch.weights.shape}.")
    return shape


def _prepare_batch(learner: Learner, batch: Batch, step: jax.Array) -> Batch:
    """Sets each task's `step`, `slot` and, if required, `key`. Negative weights become NaN."""
    shape = _validate_batch(batch)
    slots = jnp.arange(math.prod(shape)).reshape(shape)
    tasks = batch.tasks._replace(step=jnp.full(shape, step), slot=slots)
    if tasks.key is None and (learner.spec.is_stochastic or learner.spec.embed_takes_key):
        step_key = jax.random.fold_in(jax.random.key(0), step)
        tasks = tasks._replace(key=jax.random.split(step_key, shape))
    if (weights := batch.weights) is not None:
        weights = jnp.where(weights < 0, jnp.nan, weights)
    return Batch(batch.inputs, tasks, weights)


def _create_value_function(
    compute_gradient: Callable[[Params], Any],
) -> Callable[[Params], jax.Array]:
    """Creates the `value_fn` of optax's line searches.

    Its derivative comes from `compute_gradient`, so micro-batching also bounds its memory.
    """

    @jax.custom_jvp
    def compute_value(params: Params) -> jax.Array:
        (loss, _), _ = compute_gradient(params)
        return loss

    @compute_value.defjvp
    def compute_jvp(primals: tuple[Params], tangents: tuple[Params]) -> tuple[jax.Array, Any]:
        (loss, _), gradient = compute_gradient(*primals)
        return loss, optax.tree.vdot(gradient, *tangents)

    return lambda params: compute_value(params)  # optax inspects the signature


def make_step(
    learner: Learner,
    optimizer: optax.GradientTransformation,
    *,
    mesh: Mesh | None = None,
    micro_batch: int | None = None,
) -> Callable[[TrainState, Batch], tuple[TrainState, StepInfo]]:
    """Creates a training step that minimises the mean of weight × task loss.

    Args:
      learner: the loss of one task, and its hooks.
      optimizer: any optax optimiser. One that takes extra arguments receives `value`, `grad` and
        `value_fn`.
      mesh: the devices; by default all. The batch size need not be a multiple of their number.
      micro_batch: the maximum number of groups that a device processes at once. It bounds memory,
        and changes the result only by rounding.

    Returns:
      A jitted function `(state, batch) -> (state, info)`.
    """
    if micro_batch is not None and micro_batch < 1:
        raise UserError(f"`micro_batch` must be at least 1, not {micro_batch}.")
    partitioner = BatchPartitioner(create_mesh() if mesh is None else mesh, micro_batch)
    combined_optimizer = _combine_optimizers(optimizer, learner)
    hooks = learner.hooks

    @jax.jit
    def step(state: TrainState, batch: Batch) -> tuple[TrainState, StepInfo]:
        model = state.model
        batch = _prepare_batch(learner, batch, state.step)
        evaluate_batch = partial(evaluate_tasks, learner, partitioner, batch)
        params = model.params
        if hooks.select_step_params:
            params = hooks.select_step_params(model, evaluate_batch)
        if hooks.reweight_tasks:
            factors = hooks.reweight_tasks(params, evaluate_batch)
            weights = factors if batch.weights is None else batch.weights * factors
            batch = batch._replace(weights=weights)

        compute_gradient = partial(compute_batch_gradient, learner, partitioner, batch)
        (loss, batch_statistics), gradient = compute_gradient(params)
        updates, optimizer_state = combined_optimizer.update(
            gradient,
            state.optimizer,
            params,
            value=loss,
            grad=gradient,
            value_fn=_create_value_function(compute_gradient),
        )
        params = optax.apply_updates(params, updates)

        hook_state = model.hook_state
        if hooks.update_state:
            hook_state = hooks.update_state(hook_state, params, state.step)
        statistics = update_statistics(
            model.statistics, batch_statistics, state.step, hooks.statistics_momentum
        )
        model = Model(params, statistics, hook_state)
        return TrainState(model, optimizer_state, state.step + 1), StepInfo(loss)

    return step
