"""Applies a network to any number of rows, in sharded batches of one shape."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from iwml_jax.learners.base import Embed, Model
from iwml_jax.models.network import Network, Params, Statistics
from iwml_jax.ops.inputs import scale_inputs
from iwml_jax.ops.lazy_arrays import InputArray
from iwml_jax.ops.validation import is_traced
from iwml_jax.parallel.sharding import estimate_max_batch_size, map_rows

_VECTOR_BATCH_SIZE = 32
# `map_fixed_batches` processes up to this many rows one at a time, and more in padded batches.
_MAX_SINGLE_ROW_COUNT = 4
FIXED_BATCH_SIZES = (1, 16)


def map_batches[Shared](
    function: Callable[[Shared, jax.Array], jax.Array],
    shared: Shared,
    inputs: InputArray,
    rows: np.ndarray,
    mesh: Mesh,
) -> np.ndarray:
    """Applies `function(shared, batch) -> [n, d]` to `inputs[rows]`.

    Returns:
      `[*rows.shape, d]`.
    """
    batch_size = estimate_max_batch_size(mesh, inputs.shape[1:])
    if len(inputs.shape) == 2:
        batch_size = _VECTOR_BATCH_SIZE
    batches = np.resize(rows, (math.ceil(rows.size / batch_size), batch_size))
    outputs = map_rows(function, shared, inputs, batches, mesh, 1)
    return outputs.reshape(batches.size, -1)[: rows.size].reshape(*rows.shape, -1)


def map_fixed_batches(function: Callable[[Any], Any], rows: Any) -> Any:
    """Applies a row-wise `function` to `[n, ...]` rows on one device, with low latency.

    `function` only receives batches of `FIXED_BATCH_SIZES`, and may return a pytree. If `rows` is
    traced, n may be symbolic.
    """
    if is_traced(rows):
        return jax.vmap(lambda row: jax.tree.map(lambda leaf: leaf[0], function(row[None])))(rows)
    batch_size = FIXED_BATCH_SIZES[len(rows) > _MAX_SINGLE_ROW_COUNT]
    outputs = [
        function(rows.take(np.arange(start, start + batch_size), axis=0, mode="clip"))
        for start in range(0, len(rows), batch_size)
    ]
    return jax.tree.map(lambda *batches: np.concatenate(batches)[: len(rows)], *outputs)


@functools.cache
def _create_embed_function(embed: Embed) -> Callable[[Model, jax.Array], jax.Array]:
    """Returns one function object for each `embed`, so that it compiles once."""
    return lambda model, inputs: embed(model.params, model.statistics, scale_inputs(inputs))[0]


def compute_embeddings(
    embed: Embed, model: Model, inputs: InputArray, rows: np.ndarray, mesh: Mesh
) -> np.ndarray:
    """Returns the embeddings of `inputs[rows]`, shaped `[*rows.shape, d]`."""
    return map_batches(_create_embed_function(embed), model, inputs, rows, mesh)


@functools.partial(jax.jit, static_argnums=0)
def compute_batch_statistics(network: Network, params: Params, inputs: jax.Array) -> Statistics:
    """Returns the batch-norm statistics of `inputs`, given the network's own `params`."""
    return network.apply(params, None, scale_inputs(inputs))[1]
