"""Conditional neural processes (Garnelo et al., 2018), which have no inner loop."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from iwml_jax.learners.base import Learner
from iwml_jax.learners.criteria import Criterion, cross_entropy
from iwml_jax.learners.labels import create_class_mean_matrix, mask_logits
from iwml_jax.learners.metric import create_metric_learner
from iwml_jax.models.backbones import MLP
from iwml_jax.models.network import Network, Params
from iwml_jax.ops.distances import exact_matmul
from iwml_jax.ops.inputs import Inputs

_HIDDEN_WIDTHS = (128, 128)


class _NeuralProcess(nn.Module):
    """Maps support features, support labels and query features to the queries' outputs.

    The submodule names are keys of stored models.
    """

    output_count: int
    is_regression: bool

    @nn.compact
    def __call__(self, support: jax.Array, labels: jax.Array, query: jax.Array) -> jax.Array:
        if self.is_regression:
            encoded = MLP(_HIDDEN_WIDTHS, name="MLP_0")(jnp.concatenate([support, labels], axis=1))
            summary = nn.Dense(support.shape[1], name="Dense_0")(encoded).mean(0, keepdims=True)
            return self._decode(query, summary, self.output_count, layer_index=1)
        class_means = exact_matmul(create_class_mean_matrix(labels, self.output_count), support)
        return mask_logits(self._decode(query, class_means, 1, layer_index=0), labels)

    @nn.nowrap
    def _decode(
        self, query: jax.Array, summaries: jax.Array, width: int, layer_index: int
    ) -> jax.Array:
        """Scores `[q, d]` queries against `[s, d]` summaries, and returns `[q, s × width]`."""
        queries, summaries = jnp.broadcast_arrays(query[:, None], summaries)
        pairs = jnp.concatenate([queries, summaries, jnp.square(queries - summaries)], axis=-1)
        hidden = MLP(_HIDDEN_WIDTHS, name=f"MLP_{layer_index}")(pairs.reshape(-1, pairs.shape[-1]))
        return nn.Dense(width, name=f"Dense_{layer_index}")(hidden).reshape(len(query), -1)


def cnp(
    network: Network,
    outputs: int,
    *,
    regression: bool = False,
    criterion: Criterion = cross_entropy,
) -> Learner:
    """Creates a learner that conditions a decoder on the mean encoding of the support.

    In classification each class has its own mean, and one decoder scores a query against each.

    Args:
      network: the backbone.
      outputs: the number of classes in a task, or the dimension of a regression target.
      regression: whether labels are `[n, outputs]` targets instead of class indices.
      criterion: the loss of outputs against labels.
    """
    process = _NeuralProcess(outputs, regression)

    def init(key: jax.Array, inputs: Inputs) -> Params:
        backbone = network.init(key, inputs)
        features = jnp.zeros(network.infer_feature_shape(backbone, inputs))
        row_count = len(features)
        labels = jnp.zeros((row_count, outputs)) if regression else jnp.zeros(row_count, int)
        variables = process.init(jax.random.fold_in(key, 1), features, labels, features)
        return {"backbone": backbone, "process": variables["params"]}

    def predict(
        params: Params, support: jax.Array, labels: jax.Array, query: jax.Array
    ) -> jax.Array:
        return jnp.asarray(process.apply({"params": params["process"]}, support, labels, query))

    return create_metric_learner(network, init, predict, criterion)
