"""Directories and archives."""

import logging
import os
import random
import shutil
import struct
import tarfile
import unicodedata
import zipfile

import pytest

from iwml_jax.datasets.loading import load_classes, load_items, load_sources, load_target
from iwml_jax.datasets.readers.layouts import infer_labels
from iwml_jax.errors import UserError
from tests.support.image_files import (
    GREY,
    encode_constant_image,
    get_values,
    get_values_by_class,
    write_files,
)

CLASS_NAMES = ["cat", "big dog", "élan", "train", "test tube", "007", "猫", "a.b", "valid"]
SPLIT_SPELLINGS = [
    ["train", "val", "test"],
    ["Train", "Valid"],
    ["training_set", "test_set"],
    ["TRAIN", "validation", "Testing", "extra"],
    ["train2017", "val2017"],
    ["cars_train", "cars_test"],
    ["trainset", "dev", "eval"],
    ["seg_train/seg_train", "seg_test/seg_test"],
    ["train/images", "holdout/images"],
]
PETS = {"cat/1.png": 1, "cat/2.png": 2, "dog/1.png": 3, "dog/2.png": 4}
PET_VALUES = {"cat": [1, 2], "dog": [3, 4]}


@pytest.mark.parametrize("seed", range(60))
def test_any_spelling_of_a_tree_reads_as_the_clean_one(tmp_path, seed):
    rng = random.Random(seed)
    names = ["bird", *rng.sample(CLASS_NAMES, 3)]
    expected = {name: list(range(10 * i, 10 * i + 4)) for i, name in enumerate(names)}
    splits = rng.choice([[""], *SPLIT_SPELLINGS])
    template = rng.choice(["", "pets/", "v1/data/"]) + rng.choice(
        ["{split}/{name}", "{split}/{name}/images", "{name}/{split}"]
    )
    contents = {".DS_Store": "", "__MACOSX/cat/._1.png": "", "README.md": "text"}
    for name, values in expected.items():
        for index, value in enumerate(values):
            directory = template.format(split=splits[index % len(splits)], name=name)
            directory = unicodedata.normalize(rng.choice(["NFC", "NFD"]), directory)
            contents[f"./{directory}/{index}.{rng.choice(['png', 'PNG', 'jpg'])}"] = value
            contents[f"./{directory}/Thumbs.db"] = ""
    path = write_files(tmp_path / "tree", contents)
    if archive_format := rng.choice([None, None, "zip", "tar", "gztar", "bztar", "xztar"]):
        base_directory = rng.choice(["tree", "./tree"])
        path = shutil.make_archive(tmp_path / "archive", archive_format, tmp_path, base_directory)
    classes = load_classes(path, GREY)
    assert classes.names == tuple(sorted(expected))
    assert get_values_by_class(classes) == expected


@pytest.mark.parametrize(
    "directories",
    [
        ["car", "train"],
        ["alice", "dev", "val"],
        ["test1", "test2"],
        ["test_001", "train_001", "train_002"],
        ["invalid", "valid"],
        ["Greek/alpha", "Greek/beta", "Latin/a"],
        ["animals/cat", "animals/dog", "vehicles/train"],
        ["test_tube/full", "test_tube/empty", "train/steam"],
        ["cat"],
    ],
)
def test_class_directories_are_not_mistaken_for_splits_or_wrappers(directories):
    assert list(infer_labels(directories).values()) == directories


@pytest.mark.parametrize("directory", ["test", "test1", "test/test", "test/images", "unlabeled"])
def test_unlabelled_split_is_skipped_with_a_warning(tmp_path, caplog, directory):
    write_files(tmp_path / "train", PETS)
    write_files(tmp_path, {f"{directory}/9.png": 9})
    assert get_values_by_class(load_classes(tmp_path, GREY)) == PET_VALUES
    assert f"{directory}/9.png" in caplog.text
    assert sorted(get_values(load_items(tmp_path, GREY, False).inputs)) == [1, 2, 3, 4, 9]


def test_splits_with_disjoint_classes_keep_the_order_of_their_paths(tmp_path):
    write_files(tmp_path, {"train/a/1.png": 1, "val/b/1.png": 2, "test/c/1.png": 3})
    classes = load_classes(tmp_path, GREY)
    assert classes.names == ("c", "a", "b")
    assert get_values(classes.inputs) == [3, 1, 2]


def test_symbolic_links_are_followed_without_cycles(tmp_path):
    write_files(tmp_path, {"data/cat/1.png": 1, "other/1.png": 2})
    (tmp_path / "data/dog").symlink_to(tmp_path / "other")
    (tmp_path / "data/cat/cycle").symlink_to(tmp_path / "data")
    assert get_values_by_class(load_classes(tmp_path / "data", GREY)) == {"cat": [1], "dog": [2]}
    (tmp_path / "data/cat/2.png").symlink_to(tmp_path / "absent")
    with pytest.raises(UserError, match=r"Cannot read .*2\.png"):
        load_classes(tmp_path / "data", GREY)


@pytest.mark.parametrize("is_archive", [False, True])
@pytest.mark.parametrize(
    "manifests",
    [
        {"labels.csv": "id,breed\na,cat\nb,dog\nc,cat\n"},
        {"train.csv": "file,label\na.png,cat\nb.png,dog", "val.csv": "file,label\nc.png,cat"},
    ],
)
def test_tree_without_class_directories_is_labelled_by_its_manifests(
    tmp_path, caplog, manifests, is_archive
):
    images = {f"images/{name}.png": value for value, name in enumerate("abcd")}
    path = write_files(tmp_path / "data", images | manifests)
    if is_archive:
        path = shutil.make_archive(tmp_path / "archive", "zip", tmp_path, "data")
    assert get_values_by_class(load_classes(path, GREY)) == {"cat": [0, 2], "dog": [1]}
    assert "no manifest lists" in caplog.text


def test_manifests_with_different_columns_are_not_merged(tmp_path):
    write_files(tmp_path, {"train/a.png": 1, "train.csv": "id,label\na,cat"})
    write_files(tmp_path, {"test/b.png": 2, "test.csv": "id,width\nb,640"})
    with pytest.raises(UserError, match="Pass the labelled manifest"):
        load_classes(tmp_path, GREY)


def test_classes_are_logged_and_small_ones_are_skipped(tmp_path, caplog):
    caplog.set_level(logging.INFO, "iwml_jax")
    write_files(tmp_path, PETS | {"fox/1.png": 5})
    assert load_classes(tmp_path, GREY, 2).names == ("cat", "dog")
    assert [record.getMessage() for record in caplog.records] == [
        f"Skipped classes with fewer than 2 items in {tmp_path} (1): fox (1).",
        f"Read 4 items in 2 classes from {tmp_path}: cat (2), dog (2).",
    ]


@pytest.mark.parametrize(
    ("ways", "min_items", "remedy"), [(4, 1, "`ways`"), (3, 2, "`shots`"), (2, 3, "`shots`")]
)
def test_source_that_is_too_small_names_the_setting_at_fault(tmp_path, ways, min_items, remedy):
    write_files(tmp_path, PETS | {"fox/1.png": 5})
    with pytest.raises(UserError, match=f"lower {remedy}"):
        load_sources([tmp_path], GREY, ways, min_items)


def test_each_source_is_a_domain(tmp_path):
    paths = [write_files(tmp_path / name, PETS) for name in ("photos", "drawings")]
    source = load_sources(paths, GREY, 2, 2)
    assert source.names == ("photos/cat", "photos/dog", "drawings/cat", "drawings/dog")
    assert source.domains.tolist() == [0, 0, 1, 1]
    with pytest.raises(UserError, match="same path twice"):
        load_sources([paths[0], str(paths[0])], GREY, 2, 2)


def test_target_has_a_task_for_each_directory(tmp_path):
    write_files(tmp_path, PETS | {"cat/3.png": 5})
    grouped = load_target(tmp_path, GREY)
    assert get_values(grouped.inputs) == [1, 2, 5, 3, 4]
    assert grouped.tasks.tolist() == [[0, 1], [3, 4]]
    assert load_target(tmp_path / "cat", GREY).tasks is None


def write_zip(path, names):
    with zipfile.ZipFile(path, "w") as archive:
        for value, name in enumerate(names):
            archive.writestr(name, encode_constant_image(value))
    return path


@pytest.mark.parametrize(("encoding", "placeholder"), [("utf-8", "XXlan"), ("cp437", "Xlan")])
def test_zip_names_without_an_encoding_flag(tmp_path, encoding, placeholder):
    path = write_zip(tmp_path / "data.zip", [f"{placeholder}/1.png", "cat\\1.png"])
    path.write_bytes(path.read_bytes().replace(placeholder.encode(), "élan".encode(encoding)))
    assert get_values_by_class(load_classes(path, GREY)) == {"cat": [1], "élan": [0]}


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [(8, 1, "is encrypted"), (10, 9, "unsupported compression"), (16, 0, "corrupt")],
)
def test_unreadable_zip_names_the_cause(tmp_path, offset, value, message):
    path = write_zip(tmp_path / "data.zip", ["cat/1.png"])
    content = bytearray(path.read_bytes())
    struct.pack_into("<H", content, content.index(b"PK\x01\x02") + offset, value)
    path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_classes(path, GREY)


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_truncated_archive_is_refused(tmp_path, archive_format):
    path = shutil.make_archive(tmp_path / "a", archive_format, write_files(tmp_path / "data", PETS))
    # The tar file ends exactly at a header, where `tarfile` reports no error.
    os.truncate(
        path, 8 * tarfile.BLOCKSIZE if archive_format == "tar" else os.stat(path).st_size // 2
    )
    with pytest.raises(UserError, match="truncated"):
        load_classes(path, GREY)


def test_links_in_a_tar_file_are_read(tmp_path):
    root = write_files(tmp_path / "data", {"cat/1.png": 1, "dog/1.png": 2})
    (root / "cat/2.png").hardlink_to(root / "cat/1.png")
    (root / "dog/2.png").symlink_to("1.png")
    path = shutil.make_archive(tmp_path / "archive", "gztar", root)
    assert get_values_by_class(load_classes(path, GREY)) == {"cat": [1, 1], "dog": [2, 2]}
