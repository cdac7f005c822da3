"""ANIL, "almost no inner loop" (Raghu et al., 2020)."""

import jax

from iwml_jax.learners.adaptation import Adapter, InnerLoop
from iwml_jax.learners.base import Learner
from iwml_jax.models.network import Network, Params, function_network
from iwml_jax.ops.inputs import Inputs


def anil(network: Network, outputs: int, inner: InnerLoop = InnerLoop()) -> Learner:
    """Creates a `maml` that adapts only the head, so the network runs once for all inner steps."""
    adapter = Adapter(network, outputs, inner)
    identity = function_network(lambda key, features: {}, lambda params, features: features)
    head_adapter = Adapter(identity, outputs, inner)

    def predict(
        step_count: int,
        params: Params,
        support: Inputs,
        labels: jax.Array,
        query: Inputs,
        key: jax.Array | None = None,
    ) -> jax.Array:
        support_key, query_key = adapter.split_key(key, 2)
        backbone = params["backbone"]
        support, statistics = network.compute_features(backbone, None, support, key=support_key)
        statistics = None if inner.transductive else statistics
        query, _ = network.compute_features(backbone, statistics, query, key=query_key)
        return head_adapter.predict(step_count, params | {"backbone": {}}, support, labels, query)

    return adapter.learner(predict)
