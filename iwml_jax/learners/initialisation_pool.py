"""The initialisation pool of Ding et al. (2022): selection among recent parameters."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from iwml_jax.data.task import Task
from iwml_jax.errors import UserError
from iwml_jax.learners.base import EvaluateTasks, Learner, Model
from iwml_jax.models.network import Params
from iwml_jax.ops.inputs import Inputs


def _select_min_loss_params(loss: Callable[[Params], jax.Array], pool: Params) -> Params:
    """Returns the entry of `pool`, a stack of parameters, with the minimum loss."""
    index = jax.lax.map(loss, pool).argmin()
    return jax.tree.map(lambda leaf: leaf[index], pool)


def with_initialisation_pool(learner: Learner, kept: int = 10) -> Learner:
    """Starts each update and each prediction from the recent θ with the minimum support loss.

    The hook state is a ring buffer of parameters, with leaves `[kept, ...]`.

    Args:
      learner: a learner with a `support_loss`.
      kept: the size of the pool. Zero returns `learner` unchanged.
    """
    if (support_loss := learner.support_loss) is None:
        raise UserError("The initialisation pool requires a `learner` with a `support_loss`.")
    if kept < 0:
        raise UserError(f"`kept` must be at least 0, not {kept}.")
    if kept == 0:
        return learner

    def compute_support_loss(params: Params, task: Task) -> jax.Array:
        return support_loss(params, task.support, task.support_labels)

    def init_pool(params: Params) -> Params:
        return jax.tree.map(lambda leaf: jnp.stack([leaf] * kept), params)

    def select_step_params(model: Model, evaluate_tasks: EvaluateTasks) -> Params:
        return _select_min_loss_params(
            lambda params: evaluate_tasks(compute_support_loss, params).mean(), model.hook_state
        )

    def select_prediction_params(model: Model, support: Inputs, labels: jax.Array) -> Params:
        return _select_min_loss_params(
            lambda params: support_loss(params, support, labels), model.hook_state
        )

    def update_pool(pool: Params, params: Params, step: jax.Array) -> Params:
        return jax.tree.map(lambda stack, leaf: stack.at[step % kept].set(leaf), pool, params)

    hooks = learner.hooks._replace(
        init_state=init_pool,
        select_step_params=select_step_params,
        select_prediction_params=select_prediction_params,
        update_state=update_pool,
    )
    return learner._replace(hooks=hooks)
