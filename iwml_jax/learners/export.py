"""Extracts the trained backbone from a model."""

from typing import Any

from iwml_jax.learners.base import Model
from iwml_jax.models.network import Network
from iwml_jax.ops.inputs import Inputs, scale_inputs


def export_module(network: Network, model: Model, inputs: Inputs | None = None) -> Any:
    """Returns the trained backbone in the form that `network` was created from.

    Args:
      network: the network that the learner was created with.
      model: the `model` of a `TrainState`.
      inputs: `[n, ...]` inputs whose batch-norm statistics replace the model's. MAML and its
        variants store none, so they require `inputs` unless the statistics are frozen.

    Returns:
      The variables of a Linen module, a copy of an NNX module in evaluation mode, or the
      parameters of a `function_network`.
    """
    params = model.params["backbone"]
    statistics = model.statistics
    if inputs is not None:
        _, statistics = network.apply(params, None, scale_inputs(inputs))
    return network.export(params, statistics)
