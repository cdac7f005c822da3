"""In-memory data and `.npz` files."""

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.datasets.loading import contains_features, load_classes, load_items, load_target
from iwml_jax.errors import UserError
from iwml_jax.storage import npz
from tests.support.image_files import GREY, get_values, write_files

RGB = Preprocessing(8, 3)
IMAGES = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)
FEATURES = np.arange(12).reshape(4, 3)
LABELS = ["b", "a", "b", "a"]


@pytest.fixture(params=["memory", "npz"])
def create_source(request, tmp_path):
    def write_npz(inputs, labels):
        np.savez(tmp_path / "data.npz", X=inputs, y=labels, unrelated=np.array([None]))
        return str(tmp_path / "data.npz")

    return write_npz if request.param == "npz" else lambda inputs, labels: (inputs, labels)


@pytest.mark.parametrize(
    "inputs",
    [np.uint8(FEATURES), FEATURES.tolist(), FEATURES[:, :, None, None], FEATURES[:, None, None]],
)
def test_features_are_float32_rows(create_source, inputs):
    source = create_source(inputs, LABELS)
    assert contains_features(source)
    items = load_items(source, RGB, True)
    np.testing.assert_array_equal(items.inputs, np.float32(FEATURES), strict=True)
    assert items.labels == LABELS
    classes = load_classes(source, RGB)
    assert classes.names == ("a", "b")
    np.testing.assert_array_equal(classes.inputs, FEATURES[[1, 3, 0, 2]])


@pytest.mark.parametrize(
    "inputs",
    [
        IMAGES,
        list(IMAGES),
        np.int64(IMAGES),
        np.uint16(IMAGES) * 257,
        IMAGES.transpose(0, 3, 1, 2) / 255,
        IMAGES * 0.999,
    ],
)
def test_image_arrays_are_uint8_with_channels_last(create_source, inputs):
    source = create_source(inputs, LABELS)
    assert not contains_features(source)
    np.testing.assert_array_equal(load_items(source, RGB, True).inputs, IMAGES, strict=True)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["é".encode(), b"a", b"a", b"a"], ["é", "a", "a", "a"]),
        ([[10], [2], [2], [2]], ["10", "2", "2", "2"]),
        ([1.0, 0.0, 0.0, 0.0], ["1.0", "0.0", "0.0", "0.0"]),
        (np.eye(3)[[2, 0, 1, 0]], ["2", "0", "1", "0"]),
        (np.array([True, False, False, False]), ["True", "False", "False", "False"]),
    ],
)
def test_labels_become_strings(create_source, labels, expected):
    assert load_items(create_source(FEATURES, labels), RGB, True).labels == expected


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        (FEATURES, [0, 1, np.nan, 1], "Row 2 of .* has no label"),
        (FEATURES, ["a", " ", "b", "b"], "Row 1 of .* has no label"),
        (FEATURES, [0, 1, 0.25, 1], "Row 2 of .* not continuous values"),
        (FEATURES, [b"\xff"] * 4, "not UTF-8"),
        (FEATURES, [0, 1], r"4 inputs, but its labels have the shape \(2,\)"),
        (FEATURES * [[1], [1e40], [1], [1]], LABELS, "Row 1 of .* is not finite"),
        (np.arange(4), LABELS, r"Expected features \[n, d\]"),
        (IMAGES / 128 - 1, LABELS, "scale is unknown"),
        (IMAGES / 250, LABELS, "scale is unknown"),
        (IMAGES[0], LABELS, "Add a leading batch axis"),
    ],
)
def test_invalid_arrays_name_the_cause(create_source, inputs, labels, message):
    with pytest.raises(UserError, match=message):
        load_items(create_source(inputs, labels), RGB, True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (([], []), "`support` is empty"),
        (FEATURES, "`support` has no labels"),
        (None, "`support` must be a path"),
        ((FEATURES, ["a", None, "b", "b"]), "Row 1 of `support` has no label"),
        ((FEATURES, ["a", "a", np.nan, "b"]), "Row 2 of `support` has no label"),
        (([[1, 2], [3]], [0, 1]), "rows of `support` must all have the same length"),
        (([IMAGES[0], 3], [0, 1]), "Item 1 of `support` is not an image"),
    ],
)
def test_error_names_the_parameter(data, message):
    with pytest.raises(UserError, match=message):
        load_items(data, RGB, True, name="support")


def test_in_memory_data_is_not_cached_and_matching_images_are_not_copied(tmp_path, monkeypatch):
    monkeypatch.setenv("IWML_CACHE", str(tmp_path))
    assert load_items(IMAGES, RGB, False).inputs is IMAGES
    assert load_classes((IMAGES, LABELS), GREY).inputs.shape == (4, 4, 4, 1)
    assert list(tmp_path.iterdir()) == []


def test_sequence_of_paths_images_and_arrays_keeps_its_order(tmp_path):
    path = write_files(tmp_path, {"a.png": 7}) / "a.png"
    data = [path, Image.new("RGB", (9, 5), (3, 3, 3)), np.full((6, 7), 5, np.uint8), str(path)]
    assert not contains_features(data)
    items = load_items(data, GREY, False, name="query")
    assert get_values(items.inputs) == [7, 3, 5, 7]
    assert items.names == [str(path), "query[1]", "query[2]", str(path)]
    for two_images in ((path, path), np.array([str(path)] * 2), (data[2] + 2, data[2] + 2)):
        assert get_values(load_items(two_images, GREY, False).inputs) == [7, 7]


def test_labels_are_attached_to_a_path(tmp_path):
    np.savez(tmp_path / "features.npz", FEATURES)
    assert load_items((tmp_path / "features.npz", LABELS), RGB, True).labels == LABELS


def test_target_ignores_labels_and_accepts_jax_arrays():
    target = load_target((jnp.asarray(FEATURES, jnp.bfloat16), LABELS), RGB)
    np.testing.assert_array_equal(target.inputs, np.float32(FEATURES), strict=True)
    assert target.tasks is None


def test_corrupt_or_oversized_npz_is_refused(tmp_path, monkeypatch):
    np.savez(tmp_path / "data.npz", FEATURES)
    write_files(tmp_path, {"truncated.npz": (tmp_path / "data.npz").read_bytes()[:100]})
    with pytest.raises(UserError, match=r"not a valid \.npz file"):
        contains_features(tmp_path / "truncated.npz")
    monkeypatch.setattr(npz, "MAX_UNCOMPRESSED_BYTES", 10)
    with pytest.raises(UserError, match="GB uncompressed"):
        load_target(tmp_path / "data.npz", RGB)
