"""The data sets of the cross-domain benchmark: samples of images, and embeddings of texts.

The data directory has this layout:

    CUB/{train,test}/CLASS/*.jpg            Flowers/{train,valid,test}/CLASS/*.jpg
    CropDisease/CLASS/*.JPG                 miniImageNet/{train,val}/CLASS/*.jpg
    EuroSAT/CLASS/*.jpg                     Omniglot/images_background.zip
    ISIC/images/*.jpg                       ISIC/HAM10000_metadata.csv
    intents/NAME/train/{seq.in,label}       splits/NAME_{unlabeled_20,labeled_80}.csv

The split files are those of STARTUP (Phoo and Hariharan, 2021).
"""

import csv
import hashlib
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.datasets.readers.decoding import load_cached_images
from iwml_jax.datasets.readers.directories import create_file_entry
from iwml_jax.errors import UserError
from iwml_jax.storage.atomic import open_atomic
from iwml_jax.storage.cache import get_cache_directory

# The default number of items sampled from each class, or None for all. Tuning sets come first.
IMAGE_SETS: dict[str, int | None] = {
    "miniImageNet/val": 150,
    "Flowers": 40,
    "CUB": 30,
    "EuroSAT/unlabelled": None,
    "EuroSAT/evaluation": 200,
    "ISIC/unlabelled": None,
    "ISIC/evaluation": 150,
    "CropDisease/unlabelled": None,
    "CropDisease/evaluation": 80,
    "miniImageNet/train": 30,
    "Omniglot": 20,
}
TEXT_SETS: dict[str, int | None] = {"CLINC150": 100, "BANKING77": 100}

_SPLIT_SUFFIXES = {"unlabelled": "unlabeled_20", "evaluation": "labeled_80"}
_OMNIGLOT_ALPHABETS = ("Greek", "Korean", "Latin")
_TEXT_MODEL = "Xenova/all-MiniLM-L6-v2"
_TEXT_BATCH_SIZE = 64


def _read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _list_split_images(root: Path, name: str, part: str) -> list[tuple[str, Path]]:
    """Returns `(label, path)` for each image of an official list that exists on disk."""
    rows = _read_csv(root / "splits" / f"{name}_{_SPLIT_SUFFIXES[part]}.csv")
    entries = [row["img_path"] for row in rows]
    if name == "ISIC":
        metadata = _read_csv(root / name / "HAM10000_metadata.csv")
        diagnoses = {row["image_id"]: row["dx"] for row in metadata}
        images = [(diagnoses[entry], root / name / "images" / f"{entry}.jpg") for entry in entries]
    else:
        images = [(entry.split("/")[0], root / name / entry) for entry in entries]
    return [(label, path) for label, path in images if path.exists()]


def _list_omniglot_images(root: Path) -> list[tuple[str, Path]]:
    """Unpacks `_OMNIGLOT_ALPHABETS` into the cache, and returns `(label, path)` for each image."""
    output_directory = get_cache_directory() / "cross_domain" / "omniglot"
    images = []
    with zipfile.ZipFile(root / "Omniglot" / "images_background.zip") as archive:
        for member in archive.namelist():
            if not member.endswith(".png"):
                continue
            alphabet, character, _ = member.split("/")[-3:]
            if alphabet not in _OMNIGLOT_ALPHABETS:
                continue
            path = output_directory / member
            if not path.exists():
                archive.extract(member, output_directory)
            images.append((f"{alphabet}/{character}", path))
    return images


def list_images(root: Path, name: str) -> list[tuple[str, Path]]:
    """Returns `(label, path)` for every image of the data set `name`, a key of `IMAGE_SETS`."""
    directory_name, _, part = name.partition("/")
    if not (root / directory_name).is_dir():
        raise UserError(f"{root / directory_name} does not exist. Check `data`.")
    if part in _SPLIT_SUFFIXES:
        return _list_split_images(root, directory_name, part)
    if name == "Omniglot":
        return _list_omniglot_images(root)
    return [(path.parent.name, path) for path in (root / name).rglob("*.jpg")]


def sample_classes[Item: (str, Path)](
    labelled_items: Iterable[tuple[str, Item]], max_items_per_class: int | None
) -> dict[str, list[Item]]:
    """Groups items by label, and keeps a prefix of a fixed random permutation of each class.

    The sample at a smaller `max_items_per_class` is a subset of the sample at a larger one.
    """
    classes: dict[str, list[Item]] = defaultdict(list)
    for label, item in sorted(labelled_items):
        classes[label].append(item)
    samples = {}
    for label, items in classes.items():
        indices = np.random.default_rng(0).permutation(len(items))[:max_items_per_class]
        samples[label] = [items[index] for index in indices]
    return samples


def _create_dataset[Item](inputs: np.ndarray, classes: dict[str, list[Item]]) -> ClassDataset:
    counts = [len(items) for items in classes.values()]
    return ClassDataset.from_counts(inputs, list(classes), counts)


def load_images(root: Path, name: str, preprocessing: Preprocessing) -> ClassDataset:
    """Loads the sample of an image data set, through the cache of decoded images.

    Args:
      root: the data directory.
      name: a key of `IMAGE_SETS`. The labels of an unlabelled list serve only to select classes.
      preprocessing: how to decode the images.
    """
    classes = sample_classes(list_images(root, name), IMAGE_SETS[name])
    entries = [create_file_entry(str(path)) for paths in classes.values() for path in paths]
    return _create_dataset(load_cached_images(entries, preprocessing), classes)


def _embed_texts(texts: Sequence[str]) -> np.ndarray:
    """Returns the `[n, 384]` unit-norm, mean-pooled all-MiniLM-L6-v2 embeddings."""
    try:
        import onnxruntime
        import tokenizers
    except ImportError as error:
        raise UserError("Text data needs an extra: pip install 'iwml_jax[text]'.") from error
    from huggingface_hub import hf_hub_download

    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(_TEXT_MODEL, "tokenizer.json"))
    tokenizer.padding = tokenizers.Padding()
    compiled_tokenizer = tokenizer.compile()
    session = onnxruntime.InferenceSession(hf_hub_download(_TEXT_MODEL, "onnx/model.onnx"))
    batches = []
    for start in range(0, len(texts), _TEXT_BATCH_SIZE):
        encodings = compiled_tokenizer.encode_batch(list(texts[start : start + _TEXT_BATCH_SIZE]))
        token_ids = np.array([encoding.ids for encoding in encodings])
        mask = np.array([encoding.attention_mask for encoding in encodings])
        inputs = {
            "input_ids": token_ids,
            "attention_mask": mask,
            "token_type_ids": np.zeros_like(token_ids),
        }
        tokens = session.run(["last_hidden_state"], inputs)[0]
        batches.append(tokens.sum(1, where=mask[:, :, None] > 0))
    embeddings = np.concatenate(batches)
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


def load_text_features(root: Path, name: str) -> ClassDataset:
    """Loads sentence embeddings of an intent data set, computing and caching them if needed.

    Args:
      root: the data directory.
      name: a key of `TEXT_SETS`.
    """
    directory = root / "intents" / name / "train"
    if not directory.is_dir():
        raise UserError(f"{directory} does not exist. Check `data`.")
    labels = (directory / "label").read_text("utf-8").splitlines()
    all_texts = (directory / "seq.in").read_text("utf-8").splitlines()
    labelled_texts = zip(labels, all_texts, strict=True)
    classes = sample_classes(labelled_texts, TEXT_SETS[name])
    texts = [text for items in classes.values() for text in items]
    digest = hashlib.sha256("\n".join([_TEXT_MODEL, *texts]).encode()).hexdigest()
    path = get_cache_directory() / "cross_domain" / f"{digest}.npy"
    if not path.exists():
        with open_atomic(path) as file:
            np.save(file, _embed_texts(texts))
    return _create_dataset(np.load(path), classes)
