"""Validates arrays of features, images and labels, from memory or from `.npz` files."""

import math
import numbers
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from iwml_jax.datasets.readers.pixels import convert_to_uint8
from iwml_jax.errors import UserError
from iwml_jax.storage.npz import load_arrays, read_array_shapes

_INPUT_KEYS = ("images", "features", "x")
_LABEL_KEYS = ("labels", "y")
_MAX_CHANNELS = 4


def is_feature_shape(item_shape: tuple[int, ...]) -> bool:
    """Returns whether one item is a vector, possibly with the unit axes that pooling leaves."""
    return sum(length != 1 for length in item_shape) <= 1


def _convert_features(source: str, inputs: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        features = inputs.reshape(len(inputs), -1).astype(np.float32, copy=False)
    is_finite = np.isfinite(features).all(axis=1)
    if not is_finite.all():
        raise UserError(
            f"Row {is_finite.argmin()} of {source} is not finite in float32. Replace or remove it."
        )
    return features


def _convert_images(source: str, images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        if images.shape[2] in (3, 4) and images.shape[1] > _MAX_CHANNELS:
            raise UserError(
                f"{source} has the shape {images.shape}, that of one colour image. Add a leading "
                "batch axis."
            )
        images = images[..., None]
    if images.shape[-1] > _MAX_CHANNELS >= images.shape[1]:
        images = images.transpose(0, 2, 3, 1)
    if images.shape[-1] > _MAX_CHANNELS:
        raise UserError(f"{source} has the shape {images.shape}, but images have 1 to 4 channels.")
    return convert_to_uint8(source, images)


def convert_inputs(source: str, inputs: np.ndarray) -> np.ndarray:
    """Returns float32 features `[n, d]`, or uint8 images `[n, height, width, channels]`.

    Args:
      source: names the array in error messages.
      inputs: features, or images with their channels first, last or absent.
    """
    if inputs.dtype.kind in "OV":  # a data frame of mixed types, or bfloat16
        try:
            inputs = inputs.astype(np.float32)
        except (TypeError, ValueError) as error:
            raise UserError(f"{source} contains values that are not numbers: {error}.") from error
    if inputs.ndim not in (2, 3, 4) or inputs.dtype.kind not in "biuf" or not inputs.size:
        raise UserError(
            f"{source} is a {inputs.dtype} array of shape {inputs.shape}. Expected features "
            "[n, d] or images [n, height, width, channels], with n of at least 1."
        )
    convert = _convert_features if is_feature_shape(inputs.shape[1:]) else _convert_images
    return convert(source, inputs)


def _format_label(source: str, row: int, label: object) -> str:
    if isinstance(label, bytes):
        try:
            label = label.decode()
        except UnicodeDecodeError as error:
            raise UserError(f"The label of row {row} of {source} is not UTF-8.") from error
    if isinstance(label, str) and label.strip():
        return str(label)
    if isinstance(label, numbers.Real | np.bool_) and math.isfinite(label):
        if float(label).is_integer():
            return str(label)
        raise UserError(
            f"Row {row} of {source} has the label {label}. Class labels are integers or strings, "
            "not continuous values."
        )
    raise UserError(f"Row {row} of {source} has no label ({label!r}). Add one, or remove the row.")


def is_one_hot(array: np.ndarray) -> bool:
    """Returns whether `array` has several columns, and each row is a single 1 among zeros."""
    if array.ndim != 2 or array.shape[1] < 2:
        return False
    is_one = array == 1
    return bool((is_one | (array == 0)).all() and (is_one.sum(axis=1) == 1).all())


def convert_labels(source: str, labels: Any, item_count: int) -> list[str]:
    """Converts `[n]`, `[n, 1]` or one-hot `[n, classes]` labels to strings."""
    array = np.asarray(labels, dtype=object)  # a string dtype would convert NaN to "nan"
    if is_one_hot(array):
        array = (array == 1).argmax(axis=1)
    if array.size != item_count:
        raise UserError(
            f"{source} has {item_count} inputs, but its labels have the shape {array.shape}. "
            "Supply one label for each input."
        )
    # The elements of a list may be zero-dimensional arrays.
    values = (label.item() if hasattr(label, "item") else label for label in array.ravel())
    return [_format_label(source, row, label) for row, label in enumerate(values)]


def _select_key(source: str, keys: Iterable[str], accepted_keys: tuple[str, ...]) -> str:
    matches = [key for key in keys if key.lower() in accepted_keys]
    if len(matches) != 1:
        raise UserError(
            f"{source} must contain exactly one of the arrays {', '.join(accepted_keys)}. It "
            f"contains {list(keys)}."
        )
    return matches[0]


def _select_input_key(source: str, keys: list[str]) -> str:
    return keys[0] if len(keys) == 1 else _select_key(source, keys, _INPUT_KEYS)


def read_npz_input_shape(source: str, path: Path) -> tuple[int, ...]:
    """Returns the shape of an `.npz` file's inputs, from their header alone."""
    shapes = read_array_shapes(path)
    return shapes[_select_input_key(source, list(shapes))]


def read_npz(source: str, path: Path, labelled: bool) -> tuple[np.ndarray, list[str]]:
    """Returns an `.npz` file's converted inputs, and its labels or else empty strings."""
    keys = list(read_array_shapes(path))
    input_key = _select_input_key(source, keys)
    label_keys = [_select_key(source, keys, _LABEL_KEYS)] if labelled else []
    arrays = load_arrays(path, [input_key, *label_keys])
    inputs = convert_inputs(source, arrays[input_key])
    if not labelled:
        return inputs, [""] * len(inputs)
    return inputs, convert_labels(source, arrays[label_keys[0]], len(inputs))
