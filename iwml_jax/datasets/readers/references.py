"""Resolves a manifest's paths, file names and ids to files."""

import functools
import os
import posixpath
import re
import urllib.parse
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from iwml_jax.datasets.readers.directories import create_file_entry
from iwml_jax.datasets.readers.entries import Entry, normalize_unicode
from iwml_jax.datasets.readers.images import has_image_suffix
from iwml_jax.datasets.readers.layouts import GENERIC_NAMES, find_split_word

_ABSOLUTE_REFERENCE = re.compile(r"/|[a-z]+:/")  # a POSIX path, a Windows path or a URL


def _normalize_reference(reference: str) -> str:
    return posixpath.normpath(normalize_unicode(reference).replace("\\", "/")).casefold()


def _list_trailing_paths(path: str) -> list[str]:
    """Returns `a/b/c`, `b/c` and `c` for `a/b/c`."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _index_images(
    files: list[Entry], get_keys: Callable[[str], list[str]]
) -> dict[str, list[Entry]]:
    """Indexes the images by the keys of their relative paths, with and without their suffix."""
    index = defaultdict(list)
    for file in files:
        if has_image_suffix(file.name):
            for key in get_keys(f"{file.label}/{file.name}".lstrip("/").casefold()):
                index[key].append(file)
                index[posixpath.splitext(key)[0]].append(file)
    return dict(index)


class ReferenceResolver:
    """Finds the images below a manifest's directory. It lists the directory only on demand."""

    def __init__(
        self, manifest_name: str, directory: Path | None, list_files: Callable[[], list[Entry]]
    ) -> None:
        """Initialises the resolver.

        Args:
          manifest_name: the manifest's file name.
          directory: the manifest's absolute directory, or None inside an archive.
          list_files: lists the files below that directory, labelled with relative directories.
        """
        self._split_word = find_split_word(manifest_name)
        self._directory = directory
        self._list_files = functools.cache(list_files)

    @functools.cached_property
    def _path_index(self) -> dict[str, list[Entry]]:
        return _index_images(self._list_files(), lambda path: [path])

    @functools.cached_property
    def _trailing_path_index(self) -> dict[str, list[Entry]]:
        """Covers only `train_images/` for `train.csv`, as each split may reuse the same ids."""
        files = [file for file in self._list_files() if has_image_suffix(file.name)]
        directories = {file.label for file in files} if self._split_word else set()
        in_split = {name for name in directories if find_split_word(name) == self._split_word}
        if in_split:
            files = [file for file in files if file.label in in_split]
        return _index_images(files, _list_trailing_paths)

    def find_by_path(self, reference: str) -> list[Entry]:
        """Finds the files at an absolute or relative path. Its case and suffix are optional."""
        key = _normalize_reference(reference)
        if self._directory is not None:
            path = os.path.join(self._directory, os.path.normpath(reference.replace("\\", "/")))
            if os.path.isfile(path):
                return [create_file_entry(path)]
            key = key.removeprefix(f"{_normalize_reference(str(self._directory))}/")
        return self._path_index.get(key, [])

    def find_by_name(self, reference: str) -> list[Entry]:
        """Finds the files in any subdirectory whose paths end with `reference`.

        A path that starts outside the directory, such as a URL or a path on another machine,
        matches by its longest trailing part that exists.
        """
        if re.match(r"[a-z]+://|/data/", reference):  # Label Studio's URLs have no scheme
            reference = urllib.parse.unquote(reference).replace("?d=", "")
        path = _normalize_reference(reference)
        keys = [path]
        if _ABSOLUTE_REFERENCE.match(path):
            keys = _list_trailing_paths(path)
        elif self._directory is not None:
            keys.append(path.partition(f"{self._directory.name.casefold()}/")[2])
        files = next(filter(None, map(self._trailing_path_index.get, keys)), [])
        if len(files) == 2:  # such as images/1.png and masks/1.png
            return [file for file in files if file.label.lower() in GENERIC_NAMES] or files
        return files

    def find(self, reference: str) -> list[Entry]:
        """Finds files by path, or else by name."""
        return self.find_by_path(reference) or self.find_by_name(reference)
