"""Reads `.npz` files."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from iwml_jax.errors import UserError

MAX_UNCOMPRESSED_BYTES = 2**34  # of one file


@contextlib.contextmanager
def _open_npz(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise UserError(
            f"{path} is not a valid .npz file of numbers and strings ({error})."
        ) from error


def read_array_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Returns the shape of every array in the file, from its header alone."""
    shapes = {}
    with _open_npz(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as file:
                if np.lib.format.read_magic(file) == (1, 0):
                    shape, _, _ = np.lib.format.read_array_header_1_0(file)
                else:
                    shape, _, _ = np.lib.format.read_array_header_2_0(file)
            shapes[name.removesuffix(".npy")] = shape
    return shapes


def load_arrays(path: Path, keys: Sequence[str] | None = None) -> dict[str, np.ndarray]:
    """Loads the arrays named by `keys`, or all of them. Pickled object arrays are refused."""
    with _open_npz(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
            raise UserError(
                f"{path} exceeds {MAX_UNCOMPRESSED_BYTES >> 30} GB uncompressed. Use a directory "
                "of images."
            )
        with np.load(path) as arrays:
            return {key: arrays[key] for key in (arrays.files if keys is None else keys)}
