"""Lazy row selections of memory-mapped arrays that may be too large to copy."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_MAX_COPY_BYTES = 2**30

type InputArray = np.ndarray | LazyRows


class LazyRows:
    """A view of selected rows of concatenated arrays. Indexing its first axis reads them."""

    def __init__(self, parts: Sequence[InputArray], rows: np.ndarray) -> None:
        self._parts = parts
        self._rows = rows
        self._starts = np.cumsum([0, *map(len, parts)])
        self.shape: tuple[int, ...] = (len(rows), *parts[0].shape[1:])
        self.dtype: np.dtype[Any] = parts[0].dtype
        self.nbytes: int = math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = np.asarray(self._rows[index])
        if len(self._parts) == 1:
            return np.asarray(self._parts[0][rows])
        output = np.empty((*rows.shape, *self.shape[1:]), self.dtype)
        for part, start in zip(self._parts, self._starts, strict=False):
            is_in_part = (rows >= start) & (rows < start + len(part))
            output[is_in_part] = part[rows[is_in_part] - start]
        return output

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def gather_rows(parts: Sequence[InputArray], rows: np.ndarray | None = None) -> InputArray:
    """Selects `rows`, or all rows, of the concatenated parts: a copy up to 1 GB, or else a view."""
    view = LazyRows(parts, np.arange(sum(map(len, parts))) if rows is None else rows)
    return view[:] if view.nbytes <= _MAX_COPY_BYTES else view


def iterate_blocks(inputs: InputArray, size: int = 1024) -> Iterator[np.ndarray]:
    """Yields the rows of `inputs` in consecutive blocks of `size`."""
    return (inputs[start : start + size] for start in range(0, len(inputs), size))
