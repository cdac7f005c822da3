"""Operations on network inputs: an array, or a pytree of arrays with common leading axes."""

from typing import Any

import jax
import jax.numpy as jnp

from iwml_jax.errors import UserError

type Inputs = Any


def scale_inputs(inputs: Inputs) -> Inputs:
    """Scales each uint8 leaf to [0, 1], and returns the other leaves unchanged.

    >>> scale_inputs(jnp.array([0, 255], jnp.uint8)).tolist()
    [0.0, 1.0]
    """
    return jax.tree.map(lambda leaf: leaf / 255 if leaf.dtype == jnp.uint8 else leaf, inputs)


def get_shapes(inputs: Inputs, start_axis: int = 0) -> Any:
    """Returns the pytree of the leaves' shapes, from `start_axis` on."""
    return jax.tree.map(lambda leaf: jnp.shape(leaf)[start_axis:], inputs)


def get_leading_shape(inputs: Inputs, axis_count: int, name: str = "inputs") -> tuple[int, ...]:
    """Returns the sizes of the first `axis_count` axes, which all leaves must have in common.

    Raises:
      UserError: if a leaf has fewer axes, or the leaves differ. The message refers to `name`.
    """
    shapes = {jnp.shape(leaf)[:axis_count] for leaf in jax.tree.leaves(inputs)}
    if len(shapes) != 1 or len(shape := shapes.pop()) < axis_count:
        raise UserError(
            f"`{name}` must be an array, or a dict or tuple of arrays, with {axis_count} common "
            f"leading axes. Its shape is {get_shapes(inputs)}."
        )
    return shape


def count_rows(inputs: Inputs, name: str = "inputs") -> int:
    """Returns the size of the first axis."""
    return get_leading_shape(inputs, 1, name)[0]


def take_rows(inputs: Inputs, indices: Any) -> Inputs:
    """Indexes the first axis of each leaf."""
    return jax.tree.map(lambda leaf: leaf[indices], inputs)


def flatten_inputs(inputs: Inputs) -> jax.Array:
    """Flattens `[n, ...]` leaves and concatenates them to `[n, d]`."""
    columns = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(inputs)]
    return jnp.concatenate(columns, axis=1)
