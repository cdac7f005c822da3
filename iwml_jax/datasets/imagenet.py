"""Loads miniImageNet (Vinyals et al., 2016) and tieredImageNet (Ren et al., 2018)."""

import dataclasses
import logging
import posixpath
import re
from collections import defaultdict
from pathlib import Path

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.data.splits import Split, create_standard_split
from iwml_jax.datasets.readers import pickles, tfds
from iwml_jax.datasets.readers.columns import read_labels
from iwml_jax.datasets.readers.decoding import load_image_classes
from iwml_jax.datasets.readers.directories import create_file_entry, list_directory
from iwml_jax.datasets.readers.entries import Entry, warn_skipped
from iwml_jax.datasets.readers.images import has_image_suffix
from iwml_jax.datasets.readers.tables import Table, create_table, parse_rows
from iwml_jax.errors import UserError
from iwml_jax.storage.cache import get_cache_directory
from iwml_jax.storage.download import download_file
from iwml_jax.storage.gcs import format_path, get_local_path, is_gcs_path

URL = "https://zenodo.org/record/7978538/files"
PICKLES = {
    "mini": [f"mini-imagenet-cache-{split}.pkl" for split in ("train", "validation", "test")],
    "tiered": [
        f"tiered-imagenet-{split}_{content}.pkl"
        for split in ("train", "val", "test")
        for content in ("labels", "images_png")
    ],
}
_TERMS = "The images are ImageNet's, for non-commercial research only: see image-net.org."
_INSTRUCTIONS = (
    "Set `data` to a directory laid out as {train,val,test}/<class>/*.jpg, or in another layout of "
    f"docs/data.md, or set `download`. {_TERMS} The glyphs experiment needs no data."
)
_SPLITS = ("train", "val", "test")
_SPLIT_BY_SPELLING = {"train": "train", "val": "val", "validation": "val", "test": "test"}

_logger = logging.getLogger(__name__)


def download_pickles(name: str, root: Path | None) -> Path:
    """Downloads the pickles of `"mini"` or `"tiered"` that `root` lacks, and returns `root`."""
    root = root or get_cache_directory() / f"{name}-imagenet"
    if is_gcs_path(root):
        raise UserError("`download` needs a local `data`. Copy it to the bucket afterwards.")
    _logger.warning(_TERMS)
    for file_name in PICKLES[name]:
        download_file(f"{URL}/{file_name}", root / file_name, None)
    return root


def _list_pickles(root: Path) -> list[Entry]:
    entries = []
    tiered_reader = pickles.TieredImageNetReader()
    for spelling, split in _SPLIT_BY_SPELLING.items():
        if (mini_path := root / f"mini-imagenet-cache-{spelling}.pkl").exists():
            entries += pickles.list_mini_imagenet_pickle(mini_path, split)
        for stem in (spelling, f"tiered-imagenet-{spelling}"):
            if (labels_path := root / f"{stem}_labels.pkl").exists():
                paths = [root / f"{stem}_images_png.pkl", root / f"{stem}_images.npz"]
                images_path = next(filter(Path.exists, paths), None)
                if images_path is None:
                    raise UserError(f"{paths[0]} does not exist. {_INSTRUCTIONS}")
                entries += tiered_reader.list_split(images_path, labels_path, split)
    return entries


def _is_wnid(cell: str) -> bool:
    return re.fullmatch(r"[nN]\d{8}", cell) is not None


def _group_by_wnid(entries: list[Entry]) -> dict[str, list[Entry]]:
    """Groups the entries whose directory contains an ImageNet class id."""
    classes = defaultdict(list)
    for entry in entries:
        if match := re.search(r"\bn\d{8}\b", entry.label):
            classes[match[0]].append(entry)
    return classes


def _select_listed_images(table: Table, path_column: int, entries: list[Entry]) -> list[Entry]:
    """Applies a list of Ravi and Larochelle, whose names also index ImageNet's own classes."""
    by_name = defaultdict(list)
    for entry in entries:
        by_name[entry.name].append(entry)
    by_directory = {(posixpath.basename(entry.label), entry.name): entry for entry in entries}
    originals = {
        wnid: sorted(members, key=lambda entry: (len(entry.name), entry.name))
        for wnid, members in _group_by_wnid(entries).items()
        if members[0].name.startswith(f"{wnid}_")
    }

    def find_image(row: int, label: str) -> Entry:
        path = Path(table.columns[path_column][row].replace("\\", "/"))
        if entry := by_directory.get((path.parent.name or label, path.name)):
            return entry
        if len(by_name[path.name]) == 1:
            return by_name[path.name][0]
        match = re.fullmatch(r"n\d{8}(\d{8})\.jpg", path.name)
        if match and 0 < int(match[1]) <= len(originals.get(label, ())):
            return dataclasses.replace(originals[label][int(match[1]) - 1], name=path.name)
        raise table.create_error(
            row, f"lists {path}, which matches {len(by_name[path.name])} images instead of one."
        )

    labels = read_labels(table, path_column)
    selected = (find_image(row, label).relabel(label) for row, label in enumerate(labels))
    return list({(entry.location, entry.label): entry for entry in selected}.values())


def _select_listed_classes(table: Table, entries: list[Entry]) -> list[Entry]:
    """Applies a list of Ren et al., whose rows pair a class with its coarser category."""
    columns = [
        [cell.lower() for cell in cells] for cells in table.columns if any(map(_is_wnid, cells))
    ]
    if not columns:
        raise UserError(f"{table.location} has no column of images or of ImageNet classes.")
    wnids = max(columns, key=lambda cells: len(set(cells)))
    for row, wnid in enumerate(wnids):
        if not _is_wnid(wnid):
            raise table.create_error(row, f"has {wnid!r}, which is not an ImageNet class id.")
    classes = _group_by_wnid(entries)
    warn_skipped(table.location, "classes that the data lacks", sorted(set(wnids) - classes.keys()))
    return [entry.relabel(wnid) for wnid in set(wnids) for entry in classes[wnid]]


def _apply_split_file(path: Path, entries: list[Entry]) -> list[Entry]:
    def is_key(cell: str) -> bool:
        return has_image_suffix(cell) or _is_wnid(cell)

    rows = parse_rows(create_file_entry(str(path)), is_key)
    table = create_table(str(path), rows, lambda cells: any(map(is_key, cells)))
    for column, cells in enumerate(table.columns):
        if any(map(has_image_suffix, cells)):
            return _select_listed_images(table, column, entries)
    return _select_listed_classes(table, entries)


def _list_images(root: Path, split_directory: Path | None) -> list[Entry]:
    """Lists the images of any published layout, labelled `split/class` if it has splits."""
    if entries := _list_pickles(root):
        return entries
    if tfds.is_tfds_name(root):
        entries = tfds.list_tfds_dataset(root)
    else:
        entries = [entry for entry in list_directory(root) if has_image_suffix(entry.name)]
    paths = {split: (split_directory or root) / f"{split}.csv" for split in _SPLITS}
    has_split_directories = {entry.label.split("/")[0] for entry in entries} >= {"train", "test"}
    has_split_files = all(path.exists() for path in paths.values())
    if split_directory is None and (has_split_directories or not has_split_files):
        return entries
    return [
        entry.relabel(f"{split}/{entry.label}")
        for split, path in paths.items()
        for entry in _apply_split_file(path, entries)
    ]


def load(
    root: Path | None, size: int | Preprocessing, split_files: Path | None = None
) -> ClassDataset:
    """Loads every class.

    Args:
      root: a directory in a published layout, or a `tfds:` name.
      size: the height and width of the RGB images, or their complete preprocessing.
      split_files: the directory of `train.csv`, `val.csv` and `test.csv`, if it is not `root`.
    """
    if root is None:
        raise UserError(f"This data set is not bundled. {_INSTRUCTIONS}")
    source = format_path(root)
    entries = _list_images(get_local_path(root), get_local_path(split_files))
    labels = {entry.label for entry in entries} - {""}
    if len(labels) < 2:
        raise UserError(f"{source} contains no class directories of images. {_INSTRUCTIONS}")
    unlabelled = [entry.name for entry in entries if not entry.label]
    warn_skipped(source, "images that belong to no class", unlabelled)
    labels_by_class: dict[str, str] = {}
    for label in sorted(labels):
        first_label = labels_by_class.setdefault(posixpath.basename(label), label)
        if first_label != label:
            raise UserError(
                f"{first_label} and {label} in {source} are the same class, which would leak "
                "from training into testing. Remove one."
            )
    preprocessing = size if isinstance(size, Preprocessing) else Preprocessing(size, channels=3)
    return load_image_classes((entry for entry in entries if entry.label), preprocessing)


def create_published_split(classes: ClassDataset) -> Split:
    """Splits the classes by the train, val or test directory in their names."""

    def find_split(name: str) -> str:
        directories = name.split("/")[:-1]
        return next(filter(None, map(_SPLIT_BY_SPELLING.get, directories)), "")

    splits = [find_split(name) for name in classes.names]
    if set(splits) != set(_SPLITS):
        raise UserError("The standard split needs every class in a train, val or test split.")
    return create_standard_split(classes, splits)
