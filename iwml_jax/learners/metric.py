"""The parts that metric learners have in common."""

from collections.abc import Callable

import jax

from iwml_jax.data.task import Task
from iwml_jax.learners.base import Learner, LearnerSpec, Predict, StepHooks
from iwml_jax.learners.criteria import Criterion
from iwml_jax.models.network import Network, Params, Statistics
from iwml_jax.ops.inputs import Inputs


def create_metric_learner(
    network: Network,
    init: Callable[[jax.Array, Inputs], Params],
    predict: Predict,
    criterion: Criterion,
) -> Learner:
    """Creates a learner whose embeddings are the features of `network`.

    Args:
      network: the backbone. Its dropout and initial statistics are used in training.
      init: `(key, inputs) -> params`, with the network's parameters under `"backbone"`.
      predict: `(params, support_features, support_labels, query_features) -> outputs`.
      criterion: the loss of those outputs against the query labels.
    """

    def embed(
        params: Params, statistics: Statistics | None, inputs: Inputs, key: jax.Array | None = None
    ) -> tuple[jax.Array, Statistics]:
        return network.compute_features(params["backbone"], statistics, inputs, key=key)

    def compute_loss(params: Params, task: Task) -> jax.Array:
        outputs = predict(params, task.support, task.support_labels, task.query)
        return criterion(outputs, task.query_labels)

    return Learner(
        init,
        compute_loss,
        predict,
        embed,
        spec=LearnerSpec(embed_takes_key=network.takes_key),
        hooks=StepHooks(
            init_statistics=network.init_statistics,
            statistics_momentum=network.statistics_momentum,
        ),
    )
