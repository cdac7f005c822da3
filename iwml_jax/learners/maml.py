"""Model-agnostic meta-learning (Finn et al., 2017), second and first order."""

import jax
import optax

from iwml_jax.learners.adaptation import Adapter, InnerLoop
from iwml_jax.learners.base import Learner
from iwml_jax.models.network import Network, Params


def maml(network: Network, outputs: int, inner: InnerLoop = InnerLoop()) -> Learner:
    """Creates a learner that adapts the network and a linear head, and differentiates through it.

    Args:
      network: the backbone.
      outputs: the number of classes in a task, or the dimension of a regression target.
      inner: the inner loop.
    """
    return Adapter(network, outputs, inner).learner()


def fomaml(network: Network, outputs: int, inner: InnerLoop = InnerLoop()) -> Learner:
    """Creates a first-order `maml`, whose outer gradient is the query gradient at φ."""

    def compute_update(_: Params, gradients: Params) -> Params:
        return optax.tree.scale(inner.step_size, jax.lax.stop_gradient(gradients))

    return Adapter(network, outputs, inner, compute_update).learner()
