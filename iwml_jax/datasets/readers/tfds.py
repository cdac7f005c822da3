"""Lists a classification data set of tensorflow-datasets, named `tfds:NAME`, without TensorFlow."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from iwml_jax.datasets.readers.entries import Entry
from iwml_jax.errors import UserError
from iwml_jax.storage.cache import get_file_stamp, load_cached_bytes

_PREFIX = "tfds:"


def is_tfds_name(path: Path) -> bool:
    """Returns whether `path` names a data set of tensorflow-datasets."""
    return str(path).startswith(_PREFIX)


def _open_builder(name: str) -> Any:
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise UserError('tfds: data needs an extra. Run pip install ".[tfds]".') from error
    try:
        builder = tfds.builder(name, try_gcs=False)
    except tfds.core.DatasetNotFoundError as error:
        raise UserError(f"tensorflow-datasets has no {name!r}. Check the name.") from error
    if not builder.is_prepared() or builder.info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        raise UserError(
            f"{name} is not prepared as ArrayRecord files in {builder.data_dir_root}. Run "
            f"'tfds build {name} --file_format=array_record', or set TFDS_DATA_DIR."
        )
    if not {"image", "label"} <= set(builder.info.features.keys()):
        raise UserError(f"{name} lacks an 'image' or a 'label' feature.")
    return builder


def _get_label(features: Any, example: dict[str, Any]) -> str:
    if "alphabet_char_id" in example:
        alphabet = features["alphabet"].int2str(example["alphabet"])
        return f"{alphabet}/character{example['alphabet_char_id'] + 1:02}"
    return features["label"].int2str(example["label"]) if example["label"] >= 0 else ""


def _list_split(builder: Any, split: str) -> list[Entry]:
    import tensorflow_datasets as tfds

    records = builder.as_data_source(split, decoders={"image": tfds.decode.SkipDecoding()})
    stamp = get_file_stamp(Path(builder.data_dir, "dataset_info.json"))
    location = f"{builder.data_dir}@{split}"

    def read_image(row: int) -> bytes:
        return records[row]["image"]

    def serialize_labels() -> bytes:
        labels = [_get_label(builder.info.features, records[row]) for row in range(len(records))]
        return json.dumps(labels).encode()

    # Reading a label reads its complete record, so the labels are cached as the images are.
    labels = json.loads(load_cached_bytes("labels", (location, stamp), serialize_labels))
    return [
        Entry(label, f"{split}{row:08}", f"{location}[{row}]", stamp, partial(read_image, row))
        for row, label in enumerate(labels)
    ]


def list_tfds_dataset(path: Path, default_splits: Sequence[str] = ("train",)) -> list[Entry]:
    """Lists the images of `tfds:NAME@SPLIT`, or of the `default_splits` of `tfds:NAME`.

    Omniglot's characters are labelled `alphabet/character`, as in its directories.
    """
    name, _, requested_split = str(path).removeprefix(_PREFIX).partition("@")
    builder = _open_builder(name)
    entries = []
    for split in [requested_split] if requested_split else default_splits:
        if split not in builder.info.splits:
            raise UserError(f"{name} has no split {split!r}. Choose from {[*builder.info.splits]}.")
        entries += _list_split(builder, split)
    return entries
