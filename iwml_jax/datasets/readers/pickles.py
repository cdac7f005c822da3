"""Reads the pickles of miniImageNet and tieredImageNet without executing their code."""

import codecs
import pickle
import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from iwml_jax.datasets.readers.entries import Entry, ImageContent
from iwml_jax.errors import UserError
from iwml_jax.storage.cache import get_file_stamp
from iwml_jax.storage.npz import load_arrays


def _create_dtype(code: str, *_: object) -> np.dtype:
    dtype = np.dtype(code, copy=True)
    if dtype.kind not in "biufSU":
        raise pickle.UnpicklingError(f"it contains an array of {dtype}")
    return dtype


def _create_scalar(dtype: np.dtype, data: bytes | str) -> Any:
    return np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype)[0]


def _create_array(data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape, order=order)


_ALLOWED_GLOBALS = {
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): lambda text, _: codecs.encode(text, "latin1"),
    ("numpy", "ndarray"): None,  # occurs only as an argument of `_reconstruct`
    ("numpy", "dtype"): _create_dtype,
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: np.empty(0, np.uint8),
    ("numpy.core.multiarray", "scalar"): _create_scalar,
    ("numpy.core.numeric", "_frombuffer"): _create_array,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return _ALLOWED_GLOBALS[key]


def load_pickle(path: Path, *required_keys: str) -> Any:
    """Loads a Python 2 or 3 pickle that contains only arrays and built-in containers."""
    try:
        with path.open("rb") as file:
            content = _RestrictedUnpickler(file, encoding="latin1").load()
    except (pickle.UnpicklingError, EOFError, ValueError, TypeError, IndexError) as error:
        raise UserError(
            f"{path} is not a valid pickle of arrays ({error}). Delete it and download it again."
        ) from error
    keys = content.keys() if isinstance(content, dict) else ()
    if missing_keys := [key for key in required_keys if key not in keys]:
        raise UserError(f"{path} lacks {', '.join(missing_keys)}. Delete it and download it again.")
    return content


def _create_row_entries(
    path: Path, labelled_rows: list[tuple[str, int]], read_row: Callable[[int], ImageContent]
) -> list[Entry]:
    stamp = get_file_stamp(path)
    return [
        Entry(label, f"{row:08}", f"row {row} of {path}", stamp, partial(read_row, row))
        for label, row in labelled_rows
    ]


def list_mini_imagenet_pickle(path: Path, split: str) -> list[Entry]:
    """Lists the images of a `mini-imagenet-cache` pickle, labelled `split/class`."""
    content = load_pickle(path, "image_data", "class_dict")
    labelled_rows = [
        (f"{split}/{name}", row) for name, rows in content["class_dict"].items() for row in rows
    ]
    return _create_row_entries(path, labelled_rows, content["image_data"].__getitem__)


class TieredImageNetReader:
    """Loads tieredImageNet's image files on demand, and holds one at a time: each is gigabytes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loaded_path: Path | None = None
        self._images: Any = None

    def _read_row(self, path: Path, label_count: int, row: int) -> ImageContent:
        is_npz = path.suffix == ".npz"
        with self._lock:
            if self._loaded_path != path:
                self._loaded_path = None
                self._images = None  # frees the previous file before the next one is loaded
                self._images = load_arrays(path).get("images", ()) if is_npz else load_pickle(path)
                self._loaded_path = path
            if len(self._images) != label_count:
                raise UserError(
                    f"{path} contains {len(self._images)} images, but its labels file contains "
                    f"{label_count} labels. Download both files again."
                )
            image = self._images[row]
        return image[..., ::-1] if is_npz else image.tobytes()  # the arrays are BGR

    def list_split(self, images_path: Path, labels_path: Path, split: str) -> list[Entry]:
        """Lists one split's images, which are PNG files in a pickle or arrays in an `.npz`."""
        content = load_pickle(labels_path, "label_specific")
        class_indices = content["label_specific"]
        titles = content.get("label_specific_str") or [""] * (max(class_indices) + 1)
        names = [f"{split}/{split}{i:03} {title}".strip() for i, title in enumerate(titles)]
        labelled_rows = [(names[index], row) for row, index in enumerate(class_indices)]
        read_row = partial(self._read_row, images_path, len(class_indices))
        return _create_row_entries(images_path, labelled_rows, read_row)
