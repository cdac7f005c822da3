"""The arguments and results of a training step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from iwml_jax.data.task import Task
from iwml_jax.errors import UserError
from iwml_jax.learners.base import Model
from iwml_jax.ops.inputs import Inputs, get_leading_shape, get_shapes
from iwml_jax.ops.validation import check_condition, get_array_module


class Batch(NamedTuple):
    """Groups of inputs, and weighted tasks whose items are indices into their group.

    Batch norm computes statistics per group. Separate tasks are many groups of one task each, and
    a shared pool is one group of many tasks.

    Attributes:
      inputs: `[groups, items, ...]`, an array or a pytree of arrays.
      tasks: each field `[groups, tasks, ...]`.
      weights: `[groups, tasks]`, or None for uniform weights.
    """

    inputs: Inputs
    tasks: Task
    weights: jax.Array | None = None


class TrainState(NamedTuple):
    """The state that training resumes from."""

    model: Model
    optimizer: optax.OptState
    step: jax.Array


class StepInfo(NamedTuple):
    """The metrics of one step."""

    loss: jax.Array  # the mean of weight × task loss


def _validate_stacked_tasks(tasks: Task, item_fields: dict[str, Inputs]) -> None:
    """Raises `UserError` unless the items and labels of `tasks` have consistent shapes."""
    for name, labels in {"support": tasks.support_labels, "query": tasks.query_labels}.items():
        inputs = item_fields[name]
        has_feature_axis = any(leaf.ndim > 2 for leaf in jax.tree.leaves(inputs))
        leading_shape = get_leading_shape(inputs, 2, f"tasks.{name}")
        if not has_feature_axis or labels.shape[:2] != leading_shape:
            raise UserError(
                f"`tasks.{name}` must have shape [tasks, items, ...], and `tasks.{name}_labels` "
                f"[tasks, items]. Their shapes are {get_shapes(inputs)} and {labels.shape}."
            )
    for name, inputs in item_fields.items():
        task_count, _ = get_leading_shape(inputs, 2, f"tasks.{name}")
        has_same_item_shape = get_shapes(inputs, 2) == get_shapes(tasks.support, 2)
        if task_count != len(tasks.support_labels) or not has_same_item_shape:
            raise UserError(
                f"`tasks.{name}` and `tasks.support` may differ only in axis 1. Their shapes are "
                f"{get_shapes(inputs)} and {get_shapes(tasks.support)}."
            )


def _validate_weights(weights: jax.Array, task_count: int) -> None:
    """Raises `UserError` for invalid concrete `weights`. Traced ones give a NaN loss."""
    if weights.shape != (task_count,):
        raise UserError(f"`weights` must have shape ({task_count},), not {weights.shape}.")
    values = get_array_module(weights).asarray(weights)
    is_valid = ((values >= 0) & (values < jnp.inf)).all()
    check_condition(is_valid, "`weights` must be finite and non-negative.")


def separate_tasks(tasks: Task, weights: jax.Array | None = None) -> Batch:
    """Creates a batch with one group for each task.

    Args:
      tasks: stacked tasks that hold their inputs: each field `[tasks, items, ...]`, and `key`, if
        given, `[tasks]`.
      weights: `[tasks]`, finite and non-negative.

    >>> inputs, labels = jnp.zeros((8, 5, 3)), jnp.zeros((8, 5), int)
    >>> separate_tasks(Task(inputs, labels, inputs, labels)).inputs.shape
    (8, 10, 3)
    """
    item_fields = {"support": tasks.support, "query": tasks.query}
    if tasks.spare is not None:
        item_fields["spare"] = tasks.spare
    _validate_stacked_tasks(tasks, item_fields)
    task_count = len(tasks.support_labels)
    if weights is not None:
        _validate_weights(weights, task_count)

    indices = {}
    offset = 0
    for name, items in item_fields.items():
        _, item_count = get_leading_shape(items, 2)
        indices[name] = jnp.broadcast_to(offset + jnp.arange(item_count), (task_count, item_count))
        offset += item_count
    inputs = jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis=1), *item_fields.values())
    grouped_tasks = jax.tree.map(lambda leaf: leaf[:, None], tasks._replace(**indices))
    return Batch(inputs, grouped_tasks, None if weights is None else weights[:, None])
