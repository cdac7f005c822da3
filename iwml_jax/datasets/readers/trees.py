"""Labels the images of a directory tree, on disk or in an archive."""

import posixpath
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from iwml_jax.datasets.readers.columns import ManifestColumns
from iwml_jax.datasets.readers.entries import Entry, warn_skipped
from iwml_jax.datasets.readers.images import is_image_file
from iwml_jax.datasets.readers.layouts import find_split_word, infer_labels
from iwml_jax.datasets.readers.manifests import list_manifests
from iwml_jax.datasets.readers.references import ReferenceResolver

_SPLIT_MANIFESTS = {"train.csv", "val.csv", "test.csv"}


def _get_relative_path(file: Entry) -> str:
    return posixpath.join(file.label, file.name)


def _list_subtree(files: list[Entry], directory: str) -> list[Entry]:
    """Returns the files below `directory`, labelled relative to it."""
    if not directory:
        return files
    return [
        file.relabel(file.label[len(directory) + 1 :])
        for file in files
        if f"{file.label}/".startswith(f"{directory}/")
    ]


def _select_manifests(other_files: list[Entry], labels: dict[str, str]) -> list[Entry]:
    """Returns the manifests that supply the labels, or none if the directories do."""
    tables = [file for file in other_files if file.name.lower().endswith((".csv", ".tsv"))]
    tables.sort(key=_get_relative_path)
    if len(set(labels.values()) - {""}) < 2:
        split_tables = [file for file in tables if find_split_word(_get_relative_path(file))]
        return split_tables or (tables if len(tables) == 1 else [])
    split_tables = [file for file in tables if file.name in _SPLIT_MANIFESTS]
    has_all_splits = sorted(file.name for file in split_tables) == sorted(_SPLIT_MANIFESTS)
    has_split_directories = {"train", "test"} <= set(map(find_split_word, labels))
    return split_tables if has_all_splits and not has_split_directories else []


def _sort_by_class(grouped_entries: Iterable[tuple[str, Entry]]) -> list[Entry]:
    """Sorts `(group, entry)` pairs, where a group is the part of a class in one split.

    If no class spans two groups, the classes keep the order of their groups. The fingerprints of
    stored runs depend on that order.
    """
    pairs = sorted(grouped_entries, key=lambda pair: (pair[0], pair[1].name, pair[1].location))
    entries = [entry for _, entry in pairs]
    if len({group for group, _ in pairs}) > len({entry.label for entry in entries}):
        entries.sort(key=lambda entry: entry.label)
    return entries


def label_tree(
    source: str, files: list[Entry], root: Path | None, labelled: bool, columns: ManifestColumns
) -> list[Entry]:
    """Labels a tree's images by their directories, or by its manifests.

    Args:
      source: names the tree in messages.
      files: the result of `list_directory` or `list_archive`.
      root: the tree's absolute directory, or None for an archive.
      labelled: whether the caller needs labels. Manifests are read only if it does.
      columns: overrides the inferred columns of manifests.

    Returns:
      The images, sorted so that each label is contiguous.
    """
    images: list[Entry] = []
    other_files: list[Entry] = []
    for file in files:
        (images if is_image_file(file) else other_files).append(file)
    labels = infer_labels({image.label for image in images})
    manifests = _select_manifests(other_files, labels) if labelled and images else []
    skipped_paths = [_get_relative_path(file) for file in other_files if file not in manifests]
    warn_skipped(source, "files that are not images", sorted(skipped_paths))
    if not manifests:
        return _sort_by_class((image.label, image.relabel(labels[image.label])) for image in images)

    def create_resolver(manifest: Entry) -> ReferenceResolver:
        directory = None if root is None else Path(manifest.location).parent
        list_files = partial(_list_subtree, images, manifest.label)
        return ReferenceResolver(manifest.name, directory, list_files)

    listings = list_manifests([(file, create_resolver(file)) for file in manifests], True, columns)
    listed = {entry.location for listing in listings for entry in listing}
    unlisted = [_get_relative_path(image) for image in images if image.location not in listed]
    warn_skipped(source, "images that no manifest lists", sorted(unlisted))
    return _sort_by_class(
        (f"{_get_relative_path(manifest)}/{entry.label}", entry)
        for manifest, listing in zip(manifests, listings, strict=True)
        for entry in listing
    )
