"""Loads Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015) from its archives or directories."""

import dataclasses
from pathlib import Path

import numpy as np

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.data.splits import Split, create_standard_split
from iwml_jax.datasets.readers import tfds
from iwml_jax.datasets.readers.archives import list_archive
from iwml_jax.datasets.readers.decoding import load_image_classes
from iwml_jax.datasets.readers.directories import list_directory
from iwml_jax.datasets.readers.entries import Entry
from iwml_jax.datasets.readers.images import has_image_suffix
from iwml_jax.errors import UserError
from iwml_jax.storage.cache import get_cache_directory
from iwml_jax.storage.download import download_file
from iwml_jax.storage.gcs import get_local_path

URL = "https://github.com/brendenlake/omniglot/raw/master/python"
SHA256 = {
    "images_background": "ad41ab679c8b5d90b271ef46be6987cc81211774a695c29dcc5367b2b26ee640",
    "images_evaluation": "1f61a8f3366785b057fc117d9228e78a16e3d976c8953b2a10fcc74cf0609cee",
}

# The split of Vinyals et al., as Snell et al. list it. Gurmukhi is in both train and test.
_VALIDATION = {"Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)"}
_TEST = {
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Oriya", "Sylheti", "Tengwar"),
    *("Old_Church_Slavonic_(Cyrillic)", "Syriac_(Serto)", "Tibetan", "ULOG"),
    *(f"Gurmukhi/character{number}" for number in range(42, 46)),
}


def _list_subset(root: Path, subset: str) -> list[Entry]:
    path = root / f"{subset}.zip"
    if not path.exists() and (root / subset).is_dir():
        path = root / subset
        files = list_directory(path)
    else:
        download_file(f"{URL}/{subset}.zip", path, SHA256[subset])
        files = list_archive(path)
    images = [file for file in files if has_image_suffix(file.name)]
    if not images:
        raise UserError(f"{path} contains no images. Delete it, and it will be downloaded.")
    return [image.relabel("/".join(image.label.split("/")[-2:])) for image in images]


def load(root: Path | None, size: int) -> ClassDataset:
    """Loads the characters as white on black, named `alphabet/character`.

    Args:
      root: a directory, to which missing archives are downloaded, or a `tfds:` name. None selects
        the cache.
      size: the height and width of the images.
    """
    root = get_local_path(root) or get_cache_directory() / "omniglot"
    if tfds.is_tfds_name(root):  # its other splits repeat the images of these two
        entries = tfds.list_tfds_dataset(root, default_splits=("train", "test"))
    else:
        entries = [entry for subset in SHA256 for entry in _list_subset(root, subset)]
    classes = load_image_classes(entries, Preprocessing(size, channels=1))
    return dataclasses.replace(classes, inputs=255 - classes.inputs[:])


def get_split_names(classes: ClassDataset) -> list[str]:
    """Returns each character's published split: 1,028 are train, 172 val and 423 test."""

    def get_split_name(character: str) -> str:
        alphabet = character.split("/")[0]
        if alphabet in _VALIDATION:
            return "val"
        return "test" if alphabet in _TEST or character in _TEST else "train"

    return [get_split_name(character) for character in classes.names]


def create_published_split(classes: ClassDataset) -> Split:
    """Creates the standard split, in which each 90° rotation of a character is a separate class."""
    rotated = ClassDataset.from_counts(
        np.concatenate([np.rot90(classes.inputs[:], k, (1, 2)) for k in range(4)]),
        [f"{name}/rot{90 * k:03}" for k in range(4) for name in classes.names],
        np.tile(classes.counts, 4),
    )
    return create_standard_split(rotated, get_split_names(classes) * 4)
