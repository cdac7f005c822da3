"""Reads `gs://` paths through a local mirror in the cache."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, overload

import filelock

from iwml_jax.errors import UserError
from iwml_jax.storage.atomic import open_atomic
from iwml_jax.storage.cache import get_cache_directory

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")
TRANSFER_THREAD_COUNT = 10


def is_gcs_path(path: Path) -> bool:
    """Returns whether `path` was created from `gs://...`. A `Path` keeps only one slash."""
    return path.parts[:1] == ("gs:",)


def get_mirror_directory() -> Path:
    """Returns the directory in which `get_local_path` mirrors each bucket."""
    return get_cache_directory().absolute() / "buckets"


def format_path(path: Path) -> str:
    """Converts `path` to a string, with both slashes of `gs://`."""
    return "gs://" + "/".join(path.parts[1:]) if is_gcs_path(path) else str(path)


@contextlib.contextmanager
def open_bucket(path: Path) -> Iterator[tuple[Any, str]]:
    """Yields the bucket and the object name of `path`, and converts API errors to `UserError`."""
    try:
        from google.api_core.exceptions import GoogleAPIError
        from google.auth.exceptions import GoogleAuthError
        from google.cloud.storage import Client
    except ImportError as error:
        raise UserError('gs:// paths need an extra. Run pip install ".[gcs]".') from error
    if len(path.parts) < 2 or ".." in path.parts:
        raise UserError(f"{format_path(path)} is not of the form gs://BUCKET/PATH.")
    try:
        yield Client(project=None).bucket(path.parts[1]), "/".join(path.parts[2:])
    except (GoogleAPIError, GoogleAuthError) as error:
        raise UserError(f"Could not access {format_path(path)}: {error}") from error


def _download_if_changed(blob: Any, path: Path) -> None:
    modified_time = blob.updated.timestamp()
    if path.exists():
        status = path.stat()
        if status.st_size == blob.size and round(status.st_mtime, 6) == modified_time:
            return
    with open_atomic(path) as file:
        blob.download_to_file(file)
    os.utime(path, (modified_time, modified_time))


def download_tree(remote_path: Path, local_path: Path) -> list[Path]:
    """Downloads the new and changed objects at or below `remote_path` to `local_path`.

    Returns:
      The local path of every object, changed or not.
    """
    with open_bucket(remote_path) as (bucket, prefix):
        blobs = [
            blob
            for blob in bucket.list_blobs(prefix=prefix)
            if Path(blob.name).is_relative_to(prefix)
            and not blob.name.endswith("/")
            and ".." not in Path(blob.name).parts
        ]
        paths = [local_path / Path(blob.name).relative_to(prefix) for blob in blobs]
        with ThreadPoolExecutor(TRANSFER_THREAD_COUNT) as pool:
            list(pool.map(_download_if_changed, blobs, paths))
    return paths


@overload
def get_local_path(path: Path) -> Path: ...
@overload
def get_local_path(path: None) -> None: ...
def get_local_path(path: Path | None) -> Path | None:
    """Returns an up-to-date mirror of a `gs://` file or directory, and any other path unchanged.

    A manifest's directory is mirrored with it, because its paths are relative to that directory.
    """
    if path is None or not is_gcs_path(path):
        return path
    mirror_directory = get_mirror_directory()
    remote_root = path.parent if path.suffix.lower() in MANIFEST_SUFFIXES else path
    local_root = mirror_directory.joinpath(*remote_root.parts[1:])
    with filelock.FileLock(mirror_directory / ".lock"):
        current_paths = set(download_tree(remote_root, local_root))
        if not current_paths:
            raise UserError(f"{format_path(path)} does not exist.")
        for stale_path in set(filter(Path.is_file, local_root.rglob("*"))) - current_paths:
            stale_path.unlink()
    return mirror_directory.joinpath(*path.parts[1:])
