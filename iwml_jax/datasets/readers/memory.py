"""Reads inputs that a Python caller passes: arrays, or sequences of rows, images or paths."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.datasets.readers.arrays import convert_inputs, is_feature_shape, is_one_hot
from iwml_jax.datasets.readers.decoding import decode_entries
from iwml_jax.datasets.readers.directories import create_file_entry
from iwml_jax.datasets.readers.entries import Entry, ImageContent
from iwml_jax.errors import UserError
from iwml_jax.storage.gcs import get_local_path

_NO_STAMP = (0, 0)  # in-memory entries are never cached


def is_path(value: object) -> bool:
    """Returns whether `value` is a string or a path object."""
    return isinstance(value, str | os.PathLike)


def _is_path_or_image(value: object) -> bool:
    return is_path(value) or isinstance(value, Image.Image)


def split_pair(data: Any) -> tuple[Any, Any]:
    """Returns `(inputs, labels)` for a pair, and `(data, None)` for any other data.

    A pair is a tuple of length 2, unless its elements are two images or two rows.
    """
    if not isinstance(data, tuple) or len(data) != 2:
        return data, None
    inputs, labels = data
    if _is_path_or_image(labels):
        return data, None
    if hasattr(inputs, "shape") and inputs.shape == getattr(labels, "shape", None):
        is_numeric = np.asarray(inputs).dtype.kind not in "OUT"
        if is_numeric and not is_one_hot(np.asarray(labels)):
            return data, None
    return inputs, labels


def _convert_to_sequence(inputs: Any, name: str) -> np.ndarray | list[Any]:
    if isinstance(inputs, Image.Image):
        return [inputs]
    sequence: np.ndarray | list[Any]
    if hasattr(inputs, "__array__"):
        sequence = np.atleast_1d(np.asarray(inputs))
        if sequence.ndim == 1 and sequence.dtype.kind in "OUT":
            sequence = sequence.tolist()
    elif isinstance(inputs, Iterable) and not isinstance(inputs, Mapping | bytes):
        sequence = list(inputs)
    else:
        raise UserError(
            f"`{name}` must be a path, an array, or a sequence of rows, images or image paths, "
            f"not {type(inputs).__name__}."
        )
    if not len(sequence):
        raise UserError(f"`{name}` is empty.")
    return sequence


def _is_feature_row(item: object) -> bool:
    return not _is_path_or_image(item) and is_feature_shape(np.asarray(item, dtype=object).shape)


def contains_feature_rows(inputs: Any) -> bool:
    """Returns whether the first item of `inputs` is a feature vector."""
    if isinstance(inputs, Iterable) and not hasattr(inputs, "__len__"):
        raise UserError(f"Convert the {type(inputs).__name__} of inputs to a list.")
    if len(getattr(inputs, "shape", ())) > 1:
        return is_feature_shape(tuple(inputs.shape)[1:])
    if isinstance(inputs, Image.Image) or not isinstance(inputs, Iterable):
        return False
    return _is_feature_row(next(iter(inputs), ""))


def _convert_image(location: str, item: Any) -> ImageContent:
    if isinstance(item, Image.Image):
        return item
    if _is_feature_row(item):
        raise UserError(f"{location} is not an image, but the first item is.")
    return convert_inputs(location, np.asarray(item)[None])[0]


def _create_entry(item: Any, location: str) -> Entry:
    if is_path(item):
        return create_file_entry(str(get_local_path(Path(item))))
    return Entry("", "", location, _NO_STAMP, partial(_convert_image, location, item))


def _stack_rows(rows: list[Any], name: str) -> np.ndarray:
    try:
        return np.asarray(rows)
    except ValueError as error:
        raise UserError(f"The rows of `{name}` must all have the same length.") from error


def read_inputs(
    inputs: Any, preprocessing: Preprocessing, name: str
) -> tuple[np.ndarray, list[str]]:
    """Converts in-memory inputs, without writing to the cache.

    Returns:
      `(inputs, names)`: float32 features or uint8 images, and each item's path or `name[row]`.
    """
    items = _convert_to_sequence(inputs, name)
    names = [
        os.fspath(item) if is_path(item) else f"{name}[{row}]" for row, item in enumerate(items)
    ]
    if isinstance(items, list) and _is_feature_row(items[0]):
        items = _stack_rows(items, name)
    if isinstance(items, np.ndarray):
        items = convert_inputs(f"`{name}`", items)
        if items.ndim == 2 or items.shape[1:] == preprocessing.image_shape:
            return items, names
    entries = [_create_entry(item, f"Item {row} of `{name}`") for row, item in enumerate(items)]
    return decode_entries(entries, preprocessing), names
