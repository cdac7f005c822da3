"""The homoscedastic task uncertainty of Ding et al. (2022)."""

import jax
import jax.numpy as jnp

from iwml_jax.data.task import Task
from iwml_jax.learners.base import Learner
from iwml_jax.models.network import Params
from iwml_jax.ops.inputs import Inputs

_EPSILON = 1e-6


def with_uncertainty(learner: Learner, slots: int | None, *, regression: bool = False) -> Learner:
    """Replaces a task's loss q with q / σ² + log σ, or with q / 2σ² + log σ in regression.

    Args:
      learner: the learner whose loss is q.
      slots: the number of tasks in a batch. One log σ², initially zero, is learned for each index
        in the batch. None uses each task's optimal σ² instead: 2q, or q in regression.
      regression: whether to use the regression form.
    """

    def init(key: jax.Array, inputs: Inputs) -> Params:
        params = learner.init(key, inputs)
        return params | {"log_variance": jnp.zeros(slots)} if slots else params

    def compute_loss(params: Params, task: Task) -> jax.Array:
        scaled_loss = learner.loss(params, task) * (0.5 if regression else 1)
        if slots:
            # An index beyond `slots` gives NaN instead of another task's variance.
            log_variance = params["log_variance"].at[task.slot].get(mode="fill")
        else:
            log_variance = jax.lax.stop_gradient(jnp.log(2 * scaled_loss + _EPSILON))
        return scaled_loss * jnp.exp(-log_variance) + log_variance / 2

    return learner._replace(init=init, loss=compute_loss)
