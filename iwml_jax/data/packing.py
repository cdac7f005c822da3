"""Packs a dict of arrays into one feature matrix, so that the pipeline handles one input type."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from iwml_jax.errors import UserError
from iwml_jax.ops.inputs import count_rows, scale_inputs

_MAX_EXACT_INTEGER = 2**24  # in float32


@dataclasses.dataclass(frozen=True)
class PackedLeaf:
    """One array of a packed dict: its keys, the shape of one row, and its dtype name."""

    path: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str


type PackedLayout = tuple[PackedLeaf, ...]


def _flatten_arrays(inputs: Mapping[str, Any]) -> dict[tuple[str, ...], np.ndarray]:
    leaves = flatten_dict(dict(inputs))
    return {path: np.asarray(leaves[path]) for path in sorted(leaves)}


def infer_layout(inputs: Mapping[str, Any]) -> PackedLayout:
    """Describes a possibly nested dict of `[n, ...]` arrays."""
    return tuple(
        PackedLeaf(path, array.shape[1:], jax.dtypes.canonicalize_dtype(array.dtype).name)
        for path, array in _flatten_arrays(inputs).items()
    )


def pack_inputs(inputs: Any, layout: PackedLayout, name: str) -> np.ndarray:
    """Concatenates the flattened arrays of the dict `inputs` to float32 `[n, d]`.

    Raises:
      UserError: if `inputs`, the argument called `name`, does not match `layout`.
    """
    if not isinstance(inputs, Mapping) or infer_layout(inputs) != layout:
        arrays = ", ".join(f"{'/'.join(leaf.path)}: {leaf.dtype} {leaf.shape}" for leaf in layout)
        raise UserError(f"`{name}` must be a dict of arrays with these rows: {arrays}.")
    leaves = list(_flatten_arrays(inputs).values())
    row_count = count_rows(leaves, name)
    for leaf in leaves:
        if leaf.dtype.kind in "iu" and np.abs(leaf).max(initial=0) > _MAX_EXACT_INTEGER:
            raise UserError(f"Integers in `{name}` must be at most {_MAX_EXACT_INTEGER:,}.")
    columns = [leaf.reshape(row_count, math.prod(leaf.shape[1:])) for leaf in leaves]
    return np.concatenate(columns, axis=1, dtype=np.float32)


def unpack_inputs(packed: jax.Array, layout: PackedLayout) -> dict[str, Any]:
    """Inverts `pack_inputs`, and scales uint8 arrays to [0, 1].

    >>> inputs = {"token": np.array([7, 8]), "point": np.ones((2, 3))}
    >>> layout = infer_layout(inputs)
    >>> unpack_inputs(pack_inputs(inputs, layout, "inputs"), layout)["token"].tolist()
    [7, 8]
    """
    leaves = {}
    start = 0
    for leaf in layout:
        end = start + math.prod(leaf.shape)
        leaves[leaf.path] = packed[:, start:end].reshape(-1, *leaf.shape).astype(leaf.dtype)
        start = end
    return scale_inputs(unflatten_dict(leaves))
