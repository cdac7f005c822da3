"""Removes the test items that also occur in the source."""

import dataclasses
import hashlib
import logging

import numpy as np

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.errors import UserError
from iwml_jax.ops.lazy_arrays import InputArray, gather_rows, iterate_blocks

logger = logging.getLogger(__name__)


def _hash_rows(inputs: InputArray) -> list[bytes]:
    return [
        hashlib.sha256(row.tobytes()).digest() for block in iterate_blocks(inputs) for row in block
    ]


def find_overlap(test_inputs: InputArray, source_inputs: InputArray) -> np.ndarray:
    """Returns the mask of the rows of `test_inputs` that equal a row of `source_inputs`."""
    source_hashes = set(_hash_rows(source_inputs))
    return np.array([row_hash in source_hashes for row_hash in _hash_rows(test_inputs)])


def remove_source_items(
    test: ClassDataset, source: ClassDataset, ways: int, min_items: int
) -> ClassDataset:
    """Returns `test` without the items of `source`, and without classes left under `min_items`.

    Raises:
      UserError: if fewer than `ways` classes remain.
    """
    is_overlapping = find_overlap(test.inputs, source.inputs)
    if not is_overlapping.any():
        return test
    counts = np.add.reduceat(~is_overlapping, test.starts, dtype=test.counts.dtype)
    inputs = gather_rows([test.inputs], np.flatnonzero(~is_overlapping))
    remaining = dataclasses.replace(test, inputs=inputs, counts=counts).select(counts >= min_items)
    overlap = f"{is_overlapping.sum():,} of the {len(is_overlapping):,} items of `test`"
    if len(remaining) < ways:
        raise UserError(
            f"{overlap} are also in `source`. Without them, {len(remaining)} classes have "
            f"{min_items} items, and a task needs {ways}. Use other test items."
        )
    logger.warning(
        f"Excluded {overlap}, because they are also in `source`. {len(remaining)} of "
        f"{len(test)} classes remain."
    )
    return remaining
