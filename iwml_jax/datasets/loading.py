"""Loads a user's data, in any form, as labelled classes, an unlabelled target or queries."""

import dataclasses
import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from iwml_jax.data.class_dataset import ClassDataset, join_domains
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.data.unlabelled import UnlabelledSet
from iwml_jax.datasets.readers import arrays, memory
from iwml_jax.datasets.readers.columns import ManifestColumns
from iwml_jax.datasets.readers.decoding import load_cached_images
from iwml_jax.datasets.readers.entries import Entry, format_names, warn_skipped
from iwml_jax.datasets.readers.files import list_images
from iwml_jax.errors import UserError
from iwml_jax.ops.lazy_arrays import InputArray, gather_rows
from iwml_jax.storage.cache import get_file_stamp
from iwml_jax.storage.gcs import format_path, get_local_path, get_mirror_directory, is_gcs_path

_logger = logging.getLogger(__name__)

type Inputs = str | Path | ArrayLike | Sequence[str | Path | Image.Image | ArrayLike]
type DataSource = Inputs | tuple[Inputs, ArrayLike]


@dataclasses.dataclass(frozen=True)
class Items:
    """Inputs in the order in which they were given.

    Attributes:
      inputs: float32 features `[n, d]`, or uint8 images `[n, size, size, channels]`.
      labels: each item's class. Unlabelled items have their subdirectory, or an empty string.
      names: each item's path, or its array's name and its row.
    """

    inputs: np.ndarray
    labels: list[str]
    names: list[str]


def _describe_source(data: DataSource, name: str) -> str:
    return format_path(Path(data)) if isinstance(data, str | Path) else f"`{name}`"


def _is_npz_path(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and not path.is_dir()


def _get_local_npz(path: Path) -> Path:
    local_path = get_local_path(path)
    if not local_path.exists():
        raise UserError(f"{format_path(path)} does not exist.")
    return local_path


def _load_npz(path: Path, preprocessing: Preprocessing, labelled: bool) -> Items:
    local_path = _get_local_npz(path)
    source = format_path(path)
    inputs, labels = arrays.read_npz(source, local_path, labelled)
    names = [f"{source}[{row}]" for row in range(len(inputs))]
    if inputs.ndim == 2:
        return Items(inputs, labels, names)
    stamp = get_file_stamp(local_path)
    location = local_path.absolute()
    entries = [
        Entry("", "", f"{location}[{row}]", stamp, partial(inputs.__getitem__, row))
        for row in range(len(inputs))
    ]
    return Items(load_cached_images(entries, preprocessing), labels, names)


def _load_image_files(
    path: Path,
    preprocessing: Preprocessing,
    labelled: bool,
    columns: ManifestColumns,
    by_class: bool,
) -> Items:
    entries = list_images(
        format_path(path),
        get_local_path(path),
        labelled=labelled,
        columns=columns,
        by_class=by_class,
    )
    if is_gcs_path(path):
        mirror_prefix = f"{get_mirror_directory()}{os.sep}"
        names = [entry.location.replace(mirror_prefix, "gs://") for entry in entries]
    else:
        prefix = "" if path.is_absolute() else os.getcwd() + os.sep
        names = [entry.location.removeprefix(prefix) for entry in entries]
    labels = [entry.label for entry in entries]
    return Items(load_cached_images(entries, preprocessing), labels, names)


def contains_features(data: DataSource) -> bool:
    """Returns whether `data` contains feature vectors and not images, without decoding it."""
    inputs, _ = memory.split_pair(data)
    if not memory.is_path(inputs):
        return memory.contains_feature_rows(inputs)
    if not _is_npz_path(path := Path(inputs)):
        return False
    shape = arrays.read_npz_input_shape(format_path(path), _get_local_npz(path))
    return arrays.is_feature_shape(shape[1:])


def load_items(
    data: DataSource,
    preprocessing: Preprocessing,
    labelled: bool,
    *,
    columns: ManifestColumns = ManifestColumns(),
    name: str = "data",
) -> Items:
    """Loads every item. Rows keep their order and duplicates, and directories are sorted.

    Args:
      data: a path, an array, a sequence of rows, images or image paths, or a tuple
        `(inputs, labels)`.
      preprocessing: how to decode images.
      labelled: whether labels are required. Images in no class directory are then skipped with a
        warning.
      columns: overrides the inferred columns of a manifest.
      name: the parameter that error messages name for in-memory data.
    """
    inputs, labels = memory.split_pair(data)
    reads_labels = labelled and labels is None
    if not memory.is_path(inputs):
        array, names = memory.read_inputs(inputs, preprocessing, name)
        if reads_labels:
            raise UserError(f"`{name}` has no labels. Pass a tuple (inputs, labels).")
        items = Items(array, [""] * len(array), names)
    elif _is_npz_path(path := Path(inputs)):
        items = _load_npz(path, preprocessing, reads_labels)
    else:
        items = _load_image_files(path, preprocessing, reads_labels, columns, by_class=False)
    if labelled and labels is not None:
        labels = arrays.convert_labels(f"`{name}`", labels, len(items.inputs))
        return dataclasses.replace(items, labels=labels)
    return items


def _load_groups(
    data: DataSource,
    preprocessing: Preprocessing,
    labelled: bool,
    columns: ManifestColumns,
    name: str,
) -> ClassDataset:
    """Loads the items of `data`, grouped by label."""
    inputs: InputArray
    if isinstance(data, str | Path) and not _is_npz_path(Path(data)):
        items = _load_image_files(Path(data), preprocessing, labelled, columns, by_class=True)
        inputs = items.inputs
        labels = items.labels
    else:
        items = load_items(data, preprocessing, labelled, columns=columns, name=name)
        labels = sorted(items.labels)
        inputs = items.inputs
        if labels != items.labels:
            rows = sorted(range(len(labels)), key=items.labels.__getitem__)
            inputs = gather_rows([inputs], np.array(rows))
    counts = Counter(labels)
    return ClassDataset.from_counts(inputs, list(counts), list(counts.values()))


def _format_counts(names: Iterable[object], counts: Iterable[int]) -> list[str]:
    return [f"{str(name) or '.'} ({count})" for name, count in zip(names, counts, strict=True)]


def log_class_counts(source: str, counts: Mapping[str, int]) -> None:
    """Logs the item count of each class that was read from `source`."""
    descriptions = format_names(_format_counts(counts.keys(), counts.values()))
    total = sum(counts.values())
    _logger.info(
        "Read %d items in %d classes from %s: %s.", total, len(counts), source, descriptions
    )


def _select_large_classes(source: str, classes: ClassDataset, min_items: int) -> ClassDataset:
    """Returns and logs the classes that have at least `min_items` items."""
    is_large = classes.counts >= min_items
    if not is_large.any():
        raise UserError(
            f"The largest class of {source} has {classes.counts.max()} items, and a task needs "
            f"{min_items} of each class. Add items, or lower `shots` or `queries`."
        )
    if not is_large.all():
        descriptions = _format_counts(classes.names, classes.counts)
        small = [descriptions[index] for index in np.flatnonzero(~is_large)]
        warn_skipped(source, f"classes with fewer than {min_items} items", small)
        classes = classes.select(is_large)
    log_class_counts(source, dict(zip(classes.names, classes.counts, strict=True)))
    return classes


def load_classes(
    data: DataSource,
    preprocessing: Preprocessing,
    min_items: int = 1,
    *,
    columns: ManifestColumns = ManifestColumns(),
    name: str = "data",
) -> ClassDataset:
    """Loads labelled classes, and skips with a warning those with fewer than `min_items` items.

    The other arguments are those of `load_items`.
    """
    classes = _load_groups(data, preprocessing, True, columns, name)
    return _select_large_classes(_describe_source(data, name), classes, min_items)


def check_input_shape(
    name: str | Path, actual_shape: tuple[int, ...], expected_shape: tuple[int, ...]
) -> None:
    """Raises `UserError` unless two `[n, ...]` shapes are equal after their first axis."""

    def describe_shape(shape: tuple[int, ...]) -> str:
        return f"{shape[1]} features a row" if len(shape) == 2 else f"images of shape {shape[1:]}"

    if actual_shape[1:] != expected_shape[1:]:
        raise UserError(
            f"{format_path(name) if isinstance(name, Path) else name} has "
            f"{describe_shape(actual_shape)}, and the source has {describe_shape(expected_shape)}."
        )


def _create_domain_prefixes(sources: Sequence[DataSource]) -> list[str]:
    """Returns the prefix that distinguishes each source's class names from the others'."""
    paths = [
        Path(source if isinstance(source, str | Path) else f"source[{index}]")
        for index, source in enumerate(sources)
    ]
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError("`source` contains the same path twice. Remove one.")
    if len(paths) == 1:
        return [""]
    has_unique_names = len({path.name for path in paths}) == len(paths)
    return [f"{path.name if has_unique_names else path}/" for path in paths]


def load_sources(
    sources: Sequence[DataSource],
    preprocessing: Preprocessing,
    ways: int,
    min_items: int,
    *,
    columns: ManifestColumns = ManifestColumns(),
) -> ClassDataset:
    """Loads each source as a domain of at least `ways` classes. All classes are equally likely."""
    if not sources:
        raise UserError("`source` is empty.")
    domains: list[ClassDataset] = []
    for data, prefix in zip(sources, _create_domain_prefixes(sources), strict=True):
        name = prefix.removesuffix("/") or "source"
        source = _describe_source(data, name)
        classes = _load_groups(data, preprocessing, True, columns, name)
        remedy = "`ways`" if len(classes) < ways else "`shots` or `queries`"
        classes = _select_large_classes(source, classes, min_items)
        if len(classes) < ways:
            raise UserError(
                f"{source} has {len(classes)} classes of at least {min_items} items, and a task "
                f"needs {ways}. Add data, or lower {remedy}."
            )
        if domains:
            check_input_shape(source, classes.inputs.shape, domains[0].inputs.shape)
        names = tuple(prefix + class_name for class_name in classes.names)
        domains.append(dataclasses.replace(classes, names=names))
    return join_domains(domains, [len(domain) for domain in domains])


def load_target(
    data: DataSource, preprocessing: Preprocessing, *, columns: ManifestColumns = ManifestColumns()
) -> UnlabelledSet:
    """Loads unlabelled items.

    If the images are in several directories of at least two, each directory is also a task. The
    tasks are subsampled to the size of the smallest, and `inputs` keeps every image.
    """
    source = _describe_source(data, "target")
    groups = _load_groups(data, preprocessing, False, columns, "target")
    inputs = np.asarray(groups.inputs)
    if len(inputs) < 2:
        raise UserError(f"{source} has one item, and a target needs at least two.")
    if len(groups) == 1 or groups.counts.min() == 1:
        _logger.info("Read %d unlabelled items from %s.", len(inputs), source)
        return UnlabelledSet(inputs, None)
    _logger.info(
        "Read %d unlabelled items in %d tasks from %s: %s.",
        len(inputs),
        len(groups),
        source,
        format_names(_format_counts(groups.names, groups.counts)),
    )
    task_rows, _ = groups.get_strided_rows(groups.counts.min())
    return UnlabelledSet(inputs, task_rows)
