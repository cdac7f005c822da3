"""Shards computations over the devices of all hosts, in batches of bounded size."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from iwml_jax.ops.lazy_arrays import InputArray

AXIS = "tasks"
# XLA's default level. The commands lower it to compile faster, so network code must request it.
FULL_OPTIMIZATION: dict[str, Any] = {"xla_backend_optimization_level": 3}
_MAX_BATCH_SIZE = 256
_CPU_BATCH_PIXEL_COUNT = 2**15
_ACCELERATOR_BATCH_PIXEL_COUNT = 2**22
_CPU_BATCHES_PER_CALL = 16  # amortises the dispatch cost of `map_rows`


def create_mesh(devices: int | None = None) -> Mesh:
    """Creates a mesh with one axis over the first `devices` devices, by default all."""
    return Mesh(np.array(jax.devices()[:devices]), (AXIS,), axis_types=(AxisType.Auto,))


def _put_on_devices(tree: Any, sharding: NamedSharding) -> Any:
    """Shards `tree`, which is equal on all hosts, with no transfer between hosts."""

    def put_leaf(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            return leaf
        leaf = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    return jax.tree.map(put_leaf, tree)


def replicate(tree: Any, mesh: Mesh) -> Any:
    """Copies the arrays of `tree` to every device of `mesh`."""
    return _put_on_devices(tree, NamedSharding(mesh, P()))


def is_cpu_mesh(mesh: Mesh) -> bool:
    """Returns whether the devices are CPUs, which are fastest on batches that fit their cache."""
    return mesh.devices.flat[0].platform == "cpu"


def estimate_max_batch_size(mesh: Mesh, shape: tuple[int, ...]) -> int:
    """Estimates how many arrays of `shape`, `[..., h, w, c]`, one device should process at once.

    On an accelerator, this keeps a 64-filter Conv4's gradient within a few gigabytes. A feature
    vector counts as one pixel.
    """
    pixel_count = _CPU_BATCH_PIXEL_COUNT if is_cpu_mesh(mesh) else _ACCELERATOR_BATCH_PIXEL_COUNT
    return int(np.clip(pixel_count // math.prod(shape[:-1]), 1, _MAX_BATCH_SIZE))


def split_evenly(count: int, mesh: Mesh, max_size: int) -> tuple[int, int]:
    """Splits `count` items into batches of at most `max_size`, with minimal padding.

    Returns:
      `(batch_count, batch_size)` for each device.
    """
    count_per_device = math.ceil(count / mesh.size)
    batch_count = math.ceil(count_per_device / max_size)
    return batch_count, math.ceil(count_per_device / batch_count)


def map_sharded(
    function: Callable[[Any, jax.Array], jax.Array], shared: Any, rows: jax.Array, mesh: Mesh
) -> jax.Array:
    """Computes `function(shared, rows)` under `jit`, sharding `rows` and replicating the result."""

    def map_shard(shared: Any, rows: jax.Array) -> jax.Array:
        return jax.lax.all_gather(function(shared, rows), AXIS, tiled=True)

    count = len(rows)
    if count % mesh.size:
        padded_count = math.ceil(count / mesh.size) * mesh.size
        rows = rows[np.arange(padded_count) % count]
    sharded = jax.shard_map(
        map_shard, mesh=mesh, in_specs=(P(), P(AXIS)), out_specs=P(), check_vma=False
    )
    return sharded(shared, rows)[:count]


@functools.partial(jax.jit, static_argnums=(0, 1, 2), compiler_options=FULL_OPTIMIZATION)
def _map_block(
    function: Callable[[Any, Any], jax.Array], mesh: Mesh, size: int, shared: Any, block: jax.Array
) -> jax.Array:
    def map_shard(shared: Any, block: jax.Array) -> jax.Array:
        return jax.lax.map(functools.partial(function, shared), block, batch_size=size)

    return map_sharded(map_shard, shared, block, mesh)


def map_rows(
    function: Callable[[Any, Any], jax.Array],
    shared: Any,
    data: InputArray,
    rows: np.ndarray,
    mesh: Mesh,
    size: int,
) -> np.ndarray:
    """Computes `function(shared, data[row])` for each row, in batches of `size` on each device.

    All blocks have the same shape, so `function` compiles once for any number of rows.
    """
    batches_per_device = max(1, _CPU_BATCHES_PER_CALL // mesh.size) if is_cpu_mesh(mesh) else 1
    block_size = mesh.size * size * batches_per_device
    shared = replicate(shared, mesh)
    results: list[jax.Array] = []
    for start in range(0, len(rows), block_size):
        block = data[rows.take(np.arange(start, start + block_size), axis=0, mode="clip")]
        block = _put_on_devices(block, NamedSharding(mesh, P(AXIS)))
        jax.block_until_ready(results[-1:])  # prefetch at most one block
        results.append(_map_block(function, mesh, size, shared, block))
    return np.concatenate(results)[: len(rows)]
