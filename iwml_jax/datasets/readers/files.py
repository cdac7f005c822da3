"""Selects the reader for a path."""

from functools import partial
from pathlib import Path

from iwml_jax.datasets.readers.archives import has_archive_suffix, list_archive
from iwml_jax.datasets.readers.columns import ManifestColumns
from iwml_jax.datasets.readers.directories import create_file_entry, list_directory
from iwml_jax.datasets.readers.entries import Entry, sort_entries, warn_skipped
from iwml_jax.datasets.readers.images import is_image_file
from iwml_jax.datasets.readers.manifests import has_manifest_suffix, list_manifests
from iwml_jax.datasets.readers.references import ReferenceResolver
from iwml_jax.datasets.readers.tfds import is_tfds_name, list_tfds_dataset
from iwml_jax.datasets.readers.trees import label_tree
from iwml_jax.errors import UserError


def _list_any_format(
    source: str, path: Path, labelled: bool, columns: ManifestColumns, by_class: bool
) -> list[Entry]:
    if is_tfds_name(path):
        entries = list_tfds_dataset(path)
        return sort_entries(entries) if by_class else entries
    if not path.exists():
        raise UserError(f"{source} does not exist.")
    if path.is_dir():
        return label_tree(source, list_directory(path), path.absolute(), labelled, columns)
    if has_archive_suffix(path.name):
        return label_tree(source, list_archive(path), None, labelled, columns)
    if has_manifest_suffix(path.name):
        directory = path.absolute().parent
        resolver = ReferenceResolver(path.name, directory, partial(list_directory, directory))
        (entries,) = list_manifests([(create_file_entry(str(path)), resolver)], labelled, columns)
        return sort_entries(entries) if by_class else entries
    if is_image_file(file := create_file_entry(str(path.absolute()))):
        return [file]
    raise UserError(
        f"{source} is not a directory, an image, a zip or tar archive, or a .csv or .npz file."
    )


def _remove_duplicates(source: str, entries: list[Entry]) -> list[Entry]:
    unique_entries: dict[str, Entry] = {}
    duplicate_names = []
    for entry in entries:
        if entry.location in unique_entries:
            duplicate_names.append(entry.name)
        unique_entries.setdefault(entry.location, entry)
    warn_skipped(source, "repeated rows", duplicate_names)
    return list(unique_entries.values())


def list_images(
    source: str, path: Path, *, labelled: bool, columns: ManifestColumns, by_class: bool
) -> list[Entry]:
    """Lists the images of a directory, an archive, a manifest, an image file or a `tfds:` name.

    Args:
      source: names the path in messages.
      path: a local path.
      labelled: whether every returned entry must have a label.
      columns: overrides the inferred columns of manifests.
      by_class: whether to make each label contiguous and to list each image once, so that no task
        has one image in both its support and its queries. Otherwise, rows keep their order.
    """
    entries = _list_any_format(source, path, labelled, columns, by_class)
    if not entries:
        raise UserError(f"{source} contains no images.")
    if labelled:
        unlabelled = [entry.location for entry in entries if not entry.label]
        if len(unlabelled) == len(entries):
            raise UserError(
                f"{source} has no class directories. Put each class in its own directory, or "
                "pass a CSV file of paths and labels."
            )
        warn_skipped(source, "images that belong to no class", unlabelled)
        entries = [entry for entry in entries if entry.label]
    return _remove_duplicates(source, entries) if by_class else entries
