"""Prototypical networks (Snell et al., 2017)."""

import jax

from iwml_jax.learners.base import Learner
from iwml_jax.learners.criteria import Criterion, cross_entropy
from iwml_jax.learners.labels import create_class_mean_matrix, mask_logits
from iwml_jax.learners.metric import create_metric_learner
from iwml_jax.models.network import Network, Params
from iwml_jax.ops.distances import compute_squared_distances, exact_matmul
from iwml_jax.ops.inputs import Inputs


def protonet(
    network: Network, ways: int, *, scale_logits: bool = False, criterion: Criterion = cross_entropy
) -> Learner:
    """Creates a learner whose logit for a class is −‖f(query) − class mean of f(support)‖².

    Args:
      network: the backbone f.
      ways: the number of classes in a task.
      scale_logits: whether to divide the logits by √d, which improves short runs.
      criterion: the loss of logits against labels.
    """

    def init(key: jax.Array, inputs: Inputs) -> Params:
        return {"backbone": network.init(key, inputs)}

    def predict(_: Params, support: jax.Array, labels: jax.Array, query: jax.Array) -> jax.Array:
        prototypes = exact_matmul(create_class_mean_matrix(labels, ways), support)
        scale = support.shape[1] ** -0.5 if scale_logits else 1
        return mask_logits(-scale * compute_squared_distances(query, prototypes), labels)

    return create_metric_learner(network, init, predict, criterion)
