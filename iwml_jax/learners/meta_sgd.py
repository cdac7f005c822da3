"""Meta-SGD (Li et al., 2017)."""

import jax
import jax.numpy as jnp
import optax

from iwml_jax.learners.adaptation import Adapter, InnerLoop
from iwml_jax.learners.base import Learner
from iwml_jax.models.network import Network, Params
from iwml_jax.ops.inputs import Inputs


def meta_sgd(network: Network, outputs: int, inner: InnerLoop = InnerLoop()) -> Learner:
    """Creates a `maml` that learns a step size per parameter, initially `inner.step_size`."""

    def compute_update(params: Params, gradients: Params) -> Params:
        return jax.tree.map(jnp.multiply, params["step_sizes"], gradients)

    adapter = Adapter(network, outputs, inner, compute_update)

    def init(key: jax.Array, inputs: Inputs) -> Params:
        params = adapter.init(key, inputs)
        return params | {"step_sizes": optax.tree.full_like(params, inner.step_size)}

    return adapter.learner()._replace(init=init)
