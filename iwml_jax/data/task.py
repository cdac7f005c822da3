"""A few-shot task."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from iwml_jax.errors import UserError
from iwml_jax.ops.inputs import Inputs, get_leading_shape, get_shapes, take_rows


class Task(NamedTuple):
    """Labelled support and query items. In a `Batch`, the items are indices into its inputs.

    Attributes:
      support: `[n, ...]` items.
      support_labels: `[n]` class indices, or `[n, outputs]` regression targets.
      query: `[q, ...]` items.
      query_labels: `[q]` or `[q, outputs]`.
      spare: `[spare_count, ...]` unlabelled items, for a learner whose spec requires them.
      key: the PRNG key of a stochastic loss. If None, the training step derives it from `step`.
      step: the index of the training step, which sets this field.
      slot: the index of the task in its batch. The training step sets it.
    """

    support: Inputs
    support_labels: jax.Array
    query: Inputs
    query_labels: jax.Array
    spare: Inputs | None = None
    key: jax.Array | None = None
    step: jax.Array | None = None
    slot: jax.Array | None = None

    def gather_items(self, items: Inputs) -> Self:
        """Replaces the indices in `support`, `query` and `spare` with those rows of `items`."""
        return self._replace(
            spare=None if self.spare is None else take_rows(items, self.spare),
            support=take_rows(items, self.support),
            query=take_rows(items, self.query),
        )


def split_task(items: Inputs, shots: int) -> Task:
    """Splits the items of each class into support and query.

    Args:
      items: `[ways, item_count, ...]`, an array or a pytree of arrays.
      shots: the number of leading items of each class that form the support.

    >>> split_task(jnp.arange(6).reshape(2, 3), shots=1).query.tolist()
    [1, 2, 4, 5]
    """
    ways, item_count = get_leading_shape(items, 2, "items")
    if not 0 < shots < item_count:
        raise UserError(
            f"`shots` must be positive and less than the size of axis 1 of `items`. `shots` is "
            f"{shots}, and `items` has shape {get_shapes(items)}."
        )

    def select_items(columns: slice) -> Inputs:
        return jax.tree.map(lambda leaf: leaf[:, columns].reshape(-1, *leaf.shape[2:]), items)

    labels = jnp.arange(ways)
    return Task(
        support=select_items(slice(shots)),
        support_labels=jnp.repeat(labels, shots),
        query=select_items(slice(shots, None)),
        query_labels=jnp.repeat(labels, item_count - shots),
    )
