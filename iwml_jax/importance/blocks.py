"""A vectorised map whose intermediate arrays have a bounded size."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

_MAX_BLOCK_ELEMENTS = 2**20


def map_in_blocks(function: Callable[[Any], Any], inputs: Any, elements_per_input: int) -> Any:
    """Maps `function` over the leading axis of the pytree `inputs`, one block at a time.

    Unlike `jax.lax.map` with a `batch_size`, it compiles `function` once: the last block is padded.
    The backward pass recomputes each block, so its memory is bounded too.

    Args:
      function: maps one input to a pytree of arrays.
      inputs: arrays with a common leading axis.
      elements_per_input: the size of the largest intermediate array for one input.
    """
    input_count = len(jax.tree.leaves(inputs)[0])
    max_block_size = max(1, _MAX_BLOCK_ELEMENTS // elements_per_input)
    if input_count <= max_block_size:
        return jax.vmap(function)(inputs)

    @jax.checkpoint
    def map_block(indices: jax.Array) -> Any:
        return jax.vmap(function)(jax.tree.map(lambda leaf: leaf[indices], inputs))

    block_count = math.ceil(input_count / max_block_size)
    block_size = math.ceil(input_count / block_count)
    indices = jnp.minimum(jnp.arange(block_count * block_size), input_count - 1)
    outputs = jax.lax.map(map_block, indices.reshape(block_count, block_size))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:input_count], outputs)
