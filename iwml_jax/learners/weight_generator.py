"""The weight generator of Ding et al. (2022): task weights from support and query losses."""

import jax
import jax.numpy as jnp

from iwml_jax.data.task import Task
from iwml_jax.errors import UserError
from iwml_jax.learners.base import EvaluateTasks, Learner
from iwml_jax.models.network import Params

_EPSILON = 1e-6
_DEFAULT_THRESHOLD_QUANTILE = 0.75


def generate_task_weights(
    support_losses: jax.Array, query_losses: jax.Array, threshold: float | jax.Array | None = None
) -> jax.Array:
    """Computes task weights with mean one.

    Before normalisation, a task whose support loss exceeds `threshold` has weight one. The other
    weights sum to one, and are proportional to the task's generalisation gap (query loss minus
    support loss) minus the minimum gap in the batch.

    Args:
      support_losses: `[tasks]`, at θ.
      query_losses: `[tasks]`, at φ.
      threshold: the default is the upper quartile of `support_losses`.

    >>> support, query = jnp.array([1.0, 1.0, 1.0, 9.0]), jnp.array([0.0, 1.0, 3.0, 9.0])
    >>> generate_task_weights(support, query).round(2).tolist()
    [0.0, 0.5, 1.5, 2.0]
    """
    if threshold is None:
        threshold = jnp.quantile(support_losses, _DEFAULT_THRESHOLD_QUANTILE)
    exceeds_threshold = support_losses > threshold
    gaps = query_losses - support_losses
    gaps = gaps - gaps.min() + _EPSILON
    weights = jnp.where(exceeds_threshold, 1, gaps / gaps.sum(where=~exceeds_threshold))
    return weights / weights.mean()


def with_weight_generator(learner: Learner, threshold: float | None = None) -> Learner:
    """Multiplies the task weights of each batch by `generate_task_weights`.

    Args:
      learner: a learner with a `support_loss`.
      threshold: of the support loss. The default is its upper quartile in each batch.
    """
    if (support_loss := learner.support_loss) is None:
        raise UserError("The weight generator requires a `learner` with a `support_loss`.")

    def compute_support_loss(params: Params, task: Task) -> jax.Array:
        return support_loss(params, task.support, task.support_labels)

    def reweight_tasks(params: Params, evaluate_tasks: EvaluateTasks) -> jax.Array:
        support_losses = evaluate_tasks(compute_support_loss, params)
        query_losses = evaluate_tasks(learner.loss, params)
        weights = generate_task_weights(support_losses.ravel(), query_losses.ravel(), threshold)
        return weights.reshape(query_losses.shape)

    return learner._replace(hooks=learner.hooks._replace(reweight_tasks=reweight_tasks))
