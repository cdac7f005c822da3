"""Lists the files of a directory tree."""

import logging
import os
import posixpath
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from iwml_jax.datasets.readers.entries import Entry, check_file_size, is_hidden, normalize_unicode
from iwml_jax.errors import UserError
from iwml_jax.storage.cache import get_file_stamp

_logger = logging.getLogger(__name__)


def _read_file(path: str) -> bytes:
    try:
        check_file_size(path, os.path.getsize(path))
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Restore or remove it.") from error


def create_file_entry(path: str, label: str = "") -> Entry:
    """Creates the entry of a file on disk. A missing file raises only when it is read."""
    try:
        stamp = get_file_stamp(path)
    except OSError:
        stamp = (0, 0)
    name = normalize_unicode(os.path.basename(path))
    return Entry(label, name, path, stamp, partial(_read_file, path))


def _walk_directory(path: str, label: str, ancestors: tuple[str, ...]) -> Iterator[Entry]:
    real_path = os.path.realpath(path)
    if real_path in ancestors:
        return
    try:
        children = [child for child in os.scandir(path) if not is_hidden(child.name)]
    except PermissionError:
        _logger.warning("Skipped the directory %s: permission denied.", path)
        return
    for child in children:
        if child.is_dir():
            child_label = posixpath.join(label, normalize_unicode(child.name))
            yield from _walk_directory(child.path, child_label, (*ancestors, real_path))
        elif child.is_file() or child.is_symlink():
            yield create_file_entry(child.path, label)


def list_directory(root: Path) -> list[Entry]:
    """Lists the non-hidden files below `root`, each labelled with its relative directory.

    Symbolic links are followed unless they form a cycle.
    """
    return list(_walk_directory(str(root.absolute()), "", ())) if root.is_dir() else []
