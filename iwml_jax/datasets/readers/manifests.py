"""Lists the images of CSV manifests."""

import logging
from collections.abc import Sequence
from functools import partial

from iwml_jax.datasets.readers.columns import (
    ManifestColumns,
    is_heading,
    read_labels,
    select_path_column,
)
from iwml_jax.datasets.readers.entries import Entry
from iwml_jax.datasets.readers.images import has_image_suffix
from iwml_jax.datasets.readers.references import ReferenceResolver
from iwml_jax.datasets.readers.tables import Table, create_table, parse_rows
from iwml_jax.errors import UserError
from iwml_jax.storage.gcs import MANIFEST_SUFFIXES

_logger = logging.getLogger(__name__)


def has_manifest_suffix(name: str) -> bool:
    """Returns whether `name` is that of a delimited text file."""
    return name.lower().endswith(MANIFEST_SUFFIXES)


def _parse_manifest(file: Entry, resolver: ReferenceResolver, columns: ManifestColumns) -> Table:
    rows = parse_rows(file, has_image_suffix)
    lists_ids = not any(has_image_suffix(cell) for row in rows.values() for cell in row)
    is_known_heading = partial(is_heading, columns=columns)

    def is_data_row(cells: list[str]) -> bool:
        if any(map(has_image_suffix, cells)):
            return True
        if any(map(is_known_heading, cells)):
            return False
        return lists_ids and any(resolver.find(cell) for cell in cells if cell)

    return create_table(file.location, rows, is_data_row, is_known_heading)


def _check_headings_are_not_data(table: Table, path_column: int, labels: list[str]) -> None:
    """Raises if an invalid first row of a file without headings was taken for its headings."""
    heading = table.headings[path_column]
    if not heading or any(is_heading(cell, ManifestColumns()) for cell in table.headings):
        return
    columns = zip(table.headings, table.columns, strict=True)
    if "/" in heading or any(cells == labels and name in labels for name, cells in columns):
        raise UserError(
            f"The first row of {table.location} has {heading!r}, which is not an image. Correct "
            "or remove that row, or head the column 'path'."
        )
    _logger.warning("Read %s in %s as headings, not as data.", table.headings, table.location)


def _resolve_references(table: Table, column: int, resolver: ReferenceResolver) -> list[Entry]:
    """Resolves all rows by path or all by name, so that no other file replaces a missing one."""
    references = table.columns[column]
    matches = [resolver.find_by_path(reference) for reference in references]
    is_by_name = 2 * sum(map(bool, matches)) < len(matches)
    if is_by_name:
        named = [resolver.find_by_name(reference) for reference in references]
        is_by_name = sum(map(bool, named)) > sum(map(bool, matches))
        matches = named if is_by_name else matches
    first_references: dict[str, str] = {}
    for row, (reference, files) in enumerate(zip(references, matches, strict=True)):
        if not files:
            raise table.create_error(
                row, f"lists {reference!r}, which is not an existing image. Correct or remove it."
            )
        if len(files) > 1:
            raise table.create_error(
                row,
                f"lists {reference!r}, which matches both {files[0].location} and "
                f"{files[1].location}. List paths relative to the manifest, with their suffixes.",
            )
        first_reference = first_references.setdefault(files[0].location, reference)
        if is_by_name and first_reference != reference:
            raise table.create_error(
                row,
                f"lists {reference!r} and an earlier line lists {first_reference!r}, which both "
                f"match {files[0].location}. List paths relative to the manifest.",
            )
    if is_by_name:
        _logger.info(
            "Matched the rows of %s to files by name: %s is %s.",
            table.location,
            references[0],
            matches[0][0].location,
        )
    return [files[0] for files in matches]


def list_manifests(
    manifests: Sequence[tuple[Entry, ReferenceResolver]], labelled: bool, columns: ManifestColumns
) -> list[list[Entry]]:
    """Lists the images of each manifest of one data set, in row order and with duplicates.

    Args:
      manifests: each file, with the resolver of its directory.
      labelled: whether to read labels. Otherwise every label is empty.
      columns: overrides the inferred columns.
    """
    tables = [_parse_manifest(file, resolver, columns) for file, resolver in manifests]
    labels_by_location: dict[str, str] = {}
    listings = []
    for table, (_, resolver) in zip(tables, manifests, strict=True):
        if table.headings != tables[0].headings:
            raise UserError(
                f"{tables[0].location} and {table.location} have different columns. Pass the "
                "labelled manifest instead of its directory."
            )
        path_column = select_path_column(table, resolver, columns.path_column)
        labels = [""] * len(table.line_numbers)
        if labelled:
            labels = read_labels(table, path_column, columns.label_column)
        if columns.path_column is None:
            _check_headings_are_not_data(table, path_column, labels)
        files = _resolve_references(table, path_column, resolver)
        for row, (file, label) in enumerate(zip(files, labels, strict=True)):
            first_label = labels_by_location.setdefault(file.location, label)
            if first_label != label:
                raise table.create_error(
                    row,
                    f"labels {file.name} {label!r}, and an earlier line labels it "
                    f"{first_label!r}. Keep one label.",
                )
        listings.append([file.relabel(label) for file, label in zip(files, labels, strict=True)])
    return listings
