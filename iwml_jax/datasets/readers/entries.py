"""The record that every reader returns for a file or an array row."""

import dataclasses
import logging
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import numpy as np
from PIL import Image

from iwml_jax.errors import UserError

MAX_FILE_BYTES = 2**28  # of one file, uncompressed
_MAX_LISTED_NAMES = 20

_logger = logging.getLogger(__name__)

type ImageContent = bytes | np.ndarray | Image.Image


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    """A file or an array row that has not been read yet.

    Attributes:
      label: the class name, or empty. In a directory or archive listing, the relative directory.
      name: the file name, which orders the entries of a class.
      location: identifies the entry in messages, in output and in the cache key.
      stamp: changes whenever the content does.
      read: returns the content.
    """

    label: str
    name: str
    location: str
    stamp: tuple[int, int]
    read: Callable[[], ImageContent]

    def relabel(self, label: str) -> Self:
        """Returns a copy with `label`."""
        return type(self)(label, self.name, self.location, self.stamp, self.read)

    def read_bytes(self) -> bytes:
        """Returns the content of an entry that is a file."""
        content = self.read()
        assert isinstance(content, bytes)
        return content


def sort_entries(entries: Iterable[Entry]) -> list[Entry]:
    """Sorts by label, then by name. The fingerprints of stored runs depend on this order."""
    return sorted(entries, key=lambda entry: (entry.label, entry.name, entry.location))


def normalize_unicode(name: str) -> str:
    """Converts `name` to NFC, because macOS stores file names in NFD."""
    return unicodedata.normalize("NFC", name)


def is_hidden(name: str) -> bool:
    """Returns whether a file or directory is hidden, or is operating system metadata."""
    return name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def check_file_size(location: str, byte_count: int) -> None:
    """Raises `UserError` if `byte_count` exceeds `MAX_FILE_BYTES`."""
    if byte_count > MAX_FILE_BYTES:
        raise UserError(f"{location} exceeds the limit of {MAX_FILE_BYTES >> 20} MB for one file.")


def format_names(names: Sequence[str]) -> str:
    """Joins the first few names, and counts the remainder."""
    listed = ", ".join(names[:_MAX_LISTED_NAMES])
    remainder_count = len(names) - _MAX_LISTED_NAMES
    return f"{listed} and {remainder_count:,} more" if remainder_count > 0 else listed


def warn_skipped(source: str, description: str, names: Sequence[str]) -> None:
    """Logs one warning that counts and lists the skipped `names`, if there are any."""
    if names:
        _logger.warning(
            "Skipped %s in %s (%d): %s.", description, source, len(names), format_names(names)
        )
