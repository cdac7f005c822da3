"""Prediction for one task with a trained model."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from iwml_jax.errors import UserError
from iwml_jax.learners.base import Learner, Model
from iwml_jax.learners.labels import mask_logits
from iwml_jax.ops.inputs import Inputs, count_rows, get_shapes, scale_inputs
from iwml_jax.ops.validation import check_condition, get_array_module


def _is_classification(labels: jax.Array, outputs: jax.Array) -> bool:
    """Returns whether `labels` are class indices and `outputs` are logits."""
    are_indices = labels.ndim == 1 and not jnp.issubdtype(labels.dtype, jnp.inexact)
    return are_indices and outputs.ndim == 2 and outputs.shape[1] > 1


def predict_task(
    learner: Learner, model: Model, support: Inputs, labels: jax.Array, query: Inputs
) -> jax.Array:
    """Applies the learner's hooks and its `predict`, with no preprocessing and no `jit`.

    Args:
      learner: the learner that trained `model`.
      model: the trained model.
      support: `[n, ...]` embeddings if the learner has `embed`, and scaled inputs otherwise.
      labels: `[n]` class indices, or `[n, outputs]` regression targets.
      query: `[q, ...]`, like `support`.

    Returns:
      `[q, outputs]` logits or regression outputs. The logit of a class with no support item is
      -inf, and all logits are NaN if a class index is out of range.
    """
    select_params = learner.hooks.select_prediction_params
    params = select_params(model, support, labels) if select_params else model.params
    outputs = learner.predict(params, support, labels, query)
    return mask_logits(outputs, labels) if _is_classification(labels, outputs) else outputs


@partial(jax.jit, static_argnums=0)
def _predict_inputs(
    learner: Learner, model: Model, support: Inputs, labels: jax.Array, query: Inputs
) -> jax.Array:
    def preprocess_inputs(inputs: Inputs) -> Inputs:
        inputs = scale_inputs(inputs)
        return learner.embed(model.params, model.statistics, inputs)[0] if learner.embed else inputs

    return predict_task(
        learner, model, preprocess_inputs(support), labels, preprocess_inputs(query)
    )


def _convert_arrays(name: str, values: Any) -> Any:
    """Converts each list in `values` to an array, and raises if a concrete value is not finite.

    Dicts and tuples remain pytree nodes.
    """

    def convert_leaf(leaf: Any) -> jax.Array:
        array_module = get_array_module(leaf)
        try:
            array = array_module.asarray(leaf)
            is_finite = array_module.isfinite(array).all()
        except (TypeError, ValueError) as error:
            raise UserError(f"`{name}` must be a rectangular array of numbers.") from error
        check_condition(is_finite, f"`{name}` must be finite, but contains NaN or infinity.")
        return array

    return jax.tree.map(convert_leaf, values, is_leaf=lambda node: isinstance(node, list))


def predict(
    learner: Learner, model: Model, support: Inputs, labels: Any, query: Inputs
) -> jax.Array:
    """Predicts the queries of one task, with dropout disabled.

    Inputs are arrays, lists of rows, or dicts or tuples of those. uint8 is scaled to [0, 1].

    Args:
      learner: the learner that trained `model`.
      model: the `model` of a `TrainState`.
      support: `[n, ...]` inputs.
      labels: `[n]` class indices from zero, or `[n, outputs]` regression targets.
      query: `[q, ...]` inputs.

    Returns:
      `[q, outputs]` logits or regression outputs. The logit of a class with no support item is
      -inf.

    Raises:
      UserError: if the shapes are inconsistent, a value is not finite, or a label is out of range.
        Under `jit`, invalid values give NaN instead.
    """
    support = _convert_arrays("support", support)
    query = _convert_arrays("query", query)
    labels = _convert_arrays(
        "labels", list(labels) if isinstance(labels, tuple | range) else labels
    )
    support_count = count_rows(support, "support")
    if support_count == 0:
        raise UserError("`support` must contain at least one item.")
    if (label_count := count_rows(labels, "labels")) != support_count:
        raise UserError(f"`support` has {support_count} items, but `labels` has {label_count}.")
    if count_rows(query, "query") == 0:
        outputs = _predict_inputs(learner, model, support, labels, support)[:0]
    elif get_shapes(query, 1) == get_shapes(support, 1):
        outputs = _predict_inputs(learner, model, support, labels, query)
    else:
        raise UserError(
            f"`query` and `support` may differ only in axis 0. Their shapes are "
            f"{get_shapes(query)} and {get_shapes(support)}."
        )
    if _is_classification(labels, outputs):
        class_count = outputs.shape[1]
        array_module = get_array_module(labels)
        check_condition(
            array_module.isin(labels, array_module.arange(class_count)).all(),
            f"`labels` must be class indices in range({class_count}).",
        )
    return outputs
