"""Caches the results of slow reads on disk, such as decoded images."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import filelock
import numpy as np
import platformdirs

from iwml_jax.storage.atomic import open_atomic

_TRAILER_BYTES = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    """Returns `$IWML_CACHE`, or else the user's cache directory. It is safe to delete."""
    return Path(os.environ.get("IWML_CACHE") or platformdirs.user_cache_dir("iwml_jax"))


def _has_trailer(path: Path, trailer: bytes) -> bool:
    try:
        with path.open("rb") as file:
            file.seek(-len(trailer), os.SEEK_END)
            return file.read() == trailer
    except OSError:
        return False


def get_cached_file(
    subdirectory: str, key: Iterable[object], write: Callable[[BinaryIO], object]
) -> Path:
    """Returns the cache file for `key`, which one process writes if it is absent or truncated.

    Args:
      subdirectory: groups the files of one type.
      key: values whose `repr` identifies the content.
      write: writes the content. The key's digest follows it, as a trailer that marks completion.
    """
    digest = hashlib.sha256()
    for part in key:
        digest.update(ascii(part).encode())
    path = get_cache_directory() / subdirectory / f"{digest.hexdigest()}.raw"
    if not _has_trailer(path, digest.digest()):
        with filelock.FileLock(path.with_suffix(".lock")):
            if not _has_trailer(path, digest.digest()):
                with open_atomic(path) as file:
                    write(file)
                    file.write(digest.digest())
    return path


def load_cached_bytes(
    subdirectory: str, key: Iterable[object], build: Callable[[], bytes]
) -> bytes:
    """Returns the result of `build`, which is called once for each `key`."""
    path = get_cached_file(subdirectory, key, lambda file: file.write(build()))
    return path.read_bytes()[:-_TRAILER_BYTES]


def load_cached_array(
    key: Iterable[object], shape: tuple[int, ...], build: Callable[[], Iterable[np.ndarray]]
) -> np.ndarray:
    """Returns the uint8 blocks that `build` yields, as one memory-mapped array of `shape`.

    The array is built once for each `key` and `shape`, and only one block is in memory at a time.
    """

    def write_blocks(file: BinaryIO) -> None:
        file.writelines(block.tobytes() for block in build())

    path = get_cached_file("images", itertools.chain([shape], key), write_blocks)
    return np.memmap(path, np.uint8, "r", shape=shape)


def get_file_stamp(path: str | Path) -> tuple[int, int]:
    """Returns a file's size and ctime. Unlike the mtime, a copy cannot preserve the ctime."""
    status = os.stat(path)
    return status.st_size, status.st_ctime_ns
