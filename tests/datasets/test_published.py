"""The published layouts of miniImageNet, tieredImageNet and Omniglot."""

import collections
import hashlib
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.datasets import imagenet, omniglot
from iwml_jax.datasets.loading import load_classes
from iwml_jax.datasets.readers import tfds as tfds_reader
from iwml_jax.errors import UserError
from tests.support.file_server import serve_files
from tests.support.image_files import encode_image, get_values, write_files

SHARED_DATA = Path(__file__).parents[3] / "shared" / "data"
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 2, 8, 8, 3), np.uint8)  # [class, image]
WNIDS = ["n00000003", "n00000001", "n00000002"]
SPLITS = ["test", "train", "val"]


def write_images(directory, names, images):
    contents = [encode_image(Image.fromarray(image)) for image in images]
    write_files(directory, dict(zip(names, contents, strict=True)))


def write_class_directories(root, split, wnid, images):
    write_images(root / split / wnid, ["0.jpg", "1.jpg"], images)


def write_image_list(root, split, wnid, names):
    write_files(
        root, {f"{split}.csv": "filename,label\n" + "".join(f"{n},{wnid}\n" for n in names)}
    )


def write_flat_images_with_lists(root, split, wnid, images):
    names = [f"{wnid}{number:08}.jpg" for number in (1, 3)]
    write_images(root / "images", names, images)
    write_image_list(root, split, wnid, names)


def write_repeated_file_names_with_lists(root, split, wnid, images):
    names = [f"{wnid}/0.jpg", f"{wnid}/1.jpg"]
    write_images(root, names, images)
    write_image_list(root, split, wnid, names)


def write_imagenet_with_image_lists(root, split, wnid, images):
    write_image_list(root, split, wnid, [f"{wnid}{number:08}.jpg" for number in (1, 3)])
    names = [f"{wnid}_{number}.JPEG" for number in (8, 9, 10)]
    write_images(root / wnid, names, [images[0], ~images[0], images[1]])


def write_imagenet_with_class_lists(root, split, wnid, images):
    write_class_directories(root, wnid, "images", images)
    write_files(root, {f"{split}.csv": f"N09999999,{wnid.upper()}\nn09999999,n08888888\n"})


def write_mini_pickles(root, split, wnid, images):
    rows = collections.OrderedDict({wnid: [0, np.int64(1)]})
    protocol = {"test": 2, "train": 4, "val": 5}[split]
    content = pickle.dumps({"image_data": images, "class_dict": rows}, protocol)
    write_files(root, {f"mini-imagenet-cache-{split.replace('val', 'validation')}.pkl": content})


def write_tiered_labels(root, split, wnid):
    labels = {"label_specific": np.zeros(2, np.int32), "label_specific_str": [wnid]}
    write_files(root, {f"{split}_labels.pkl": pickle.dumps(labels)})


def write_tiered_pickles(root, split, wnid, images):
    write_tiered_labels(root, split, wnid)
    files = [np.frombuffer(encode_image(Image.fromarray(image)), np.uint8) for image in images]
    write_files(root, {f"{split}_images_png.pkl": pickle.dumps([file[:, None] for file in files])})


def write_tiered_arrays(root, split, wnid, images):
    write_tiered_labels(root, split, wnid)
    np.savez(root / f"{split}_images.npz", images=images[..., ::-1])


def write_dataset(write_split, root):
    for split, wnid, images in zip(SPLITS, WNIDS, PIXELS, strict=True):
        write_split(root, split, wnid, images)
    return root


def assert_published_split(classes):
    split = imagenet.create_published_split(classes)
    parts = (split.test, split.train, split.validation)
    for part, wnid, images in zip(parts, WNIDS, PIXELS, strict=True):
        assert [name[-9:] for name in part.names] == [wnid]
        np.testing.assert_array_equal(part.inputs, images)


@pytest.fixture
def server(monkeypatch):
    with serve_files(monkeypatch) as server:
        monkeypatch.setattr(imagenet, "URL", server.url)
        monkeypatch.setattr(omniglot, "URL", server.url)
        yield server


@pytest.mark.parametrize(
    "write_split",
    [
        write_class_directories,
        write_flat_images_with_lists,
        write_repeated_file_names_with_lists,
        write_imagenet_with_image_lists,
        write_imagenet_with_class_lists,
        write_mini_pickles,
        write_tiered_pickles,
        write_tiered_arrays,
    ],
)
def test_every_layout_gives_the_same_split(tmp_path, write_split):
    assert_published_split(imagenet.load(write_dataset(write_split, tmp_path), 8))


@pytest.mark.parametrize(
    "write_split",
    [write_class_directories, write_flat_images_with_lists, write_repeated_file_names_with_lists],
)
def test_general_reader_gives_the_same_fingerprint(tmp_path, write_split):
    classes = load_classes(write_dataset(write_split, tmp_path), Preprocessing(8, 3))
    assert classes.names == tuple(WNIDS)
    assert classes.fingerprint == imagenet.load(tmp_path, 8).fingerprint


def test_class_in_two_splits_is_refused(tmp_path):
    write_files(tmp_path, {"train/a/1.png": 1, "test/a/1.png": 2})
    with pytest.raises(UserError, match="test/a and train/a"):
        imagenet.load(tmp_path, 4)


def test_pickle_cannot_execute_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    for content in (DirectoryCreator(), np.array([None])):
        write_files(tmp_path, {"mini-imagenet-cache-train.pkl": pickle.dumps(content)})
        with pytest.raises(UserError, match=r"train\.pkl is not a valid pickle of arrays"):
            imagenet.load(tmp_path, 8)
    assert not (tmp_path / "created").exists()


def test_imagenet_download_logs_the_terms(server, tmp_path, caplog):
    for path in write_dataset(write_mini_pickles, tmp_path / "served").iterdir():
        server.files[path.name] = path.read_bytes()
    assert_published_split(imagenet.load(imagenet.download_pickles("mini", tmp_path / "new"), 8))
    assert "non-commercial" in caplog.text


def test_omniglot_reads_the_same_from_downloads_and_directories(server, tmp_path, monkeypatch):
    root = tmp_path / "extracted"
    for index, subset in enumerate(omniglot.SHA256):
        write_files(root, {f"{subset}/Alphabet{index}/character01/1.png": index})
        content = Path(shutil.make_archive(tmp_path / subset, "zip", root, subset)).read_bytes()
        server.files[f"{subset}.zip"] = content
        monkeypatch.setitem(omniglot.SHA256, subset, hashlib.sha256(content).hexdigest())
    for classes in (omniglot.load(tmp_path / "new", 4), omniglot.load(root, 4)):
        assert classes.names == ("Alphabet0/character01", "Alphabet1/character01")
        assert get_values(classes.inputs) == [255, 254]
    assert len(server.request_headers) == 2


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED_DATA / "omniglot").is_dir(), reason="Omniglot is not available")
def test_real_omniglot_splits_as_published():
    classes = omniglot.load(SHARED_DATA / "omniglot", 16)
    assert classes.inputs.shape == (1623 * 20, 16, 16, 1)
    split = omniglot.create_published_split(classes)
    for name, part in {"train": split.train, "val": split.validation, "test": split.test}.items():
        expected = (SHARED_DATA / "splits" / "omniglot-vinyals" / f"{name}.txt").read_text().split()
        assert sorted(part.names) == sorted(expected)


def test_tensorflow_datasets(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    write_images(tmp_path, [f"{row}.png" for row in range(6)], PIXELS.reshape(-1, 8, 8, 3))

    class Tiny(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            label = tfds.features.ClassLabel(names=sorted(WNIDS))
            features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "label": label})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for row in range(6):
                yield row, {"image": tmp_path / f"{row}.png", "label": WNIDS[row // 2]}

    with pytest.raises(UserError, match="tfds build tiny"):
        load_classes("tfds:tiny", Preprocessing(8, 3))
    Tiny(file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    assert load_classes("tfds:tiny", Preprocessing(8, 3)).names == tuple(sorted(WNIDS))
    monkeypatch.delattr(tfds_reader, "_get_label")  # later loads must use the cached labels
    assert omniglot.load(Path("tfds:tiny@train"), 8).inputs.shape == (6, 8, 8, 1)
    split_files = write_dataset(write_imagenet_with_class_lists, tmp_path / "lists")
    split = imagenet.create_published_split(imagenet.load(Path("tfds:tiny"), 8, split_files))
    assert set(map(bytes, split.test.inputs)) == set(map(bytes, PIXELS[0]))
