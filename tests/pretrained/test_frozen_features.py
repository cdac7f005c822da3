import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from iwml_jax.errors import UserError
from iwml_jax.evaluation import frozen_features
from iwml_jax.evaluation.frozen_features import extract_features
from iwml_jax.models.pretrained.feature_cache import FeatureCache
from iwml_jax.models.pretrained.loading import load_pretrained
from iwml_jax.ops.lazy_arrays import LazyRows
from iwml_jax.parallel.sharding import create_mesh
from tests.pretrained.images import FIXTURES, generate_images

IMAGES = generate_images(300, 12)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("IWML_CACHE", str(tmp_path))


@pytest.fixture
def model():
    return load_pretrained(FIXTURES / "vit")


@pytest.fixture
def expected(model):
    return np.asarray(jax.jit(model.apply)(model.params, IMAGES))


@pytest.fixture
def encoded_counts(monkeypatch):
    """Records the number of images in each call that computes features."""
    counts = []
    encode_images = frozen_features._encode_images

    def record_count(encoder, mesh, params, images, batch_size):
        counts.append(len(images))
        return encode_images(encoder, mesh, params, images, batch_size)

    monkeypatch.setattr(frozen_features, "_encode_images", record_count)
    return counts


@pytest.mark.parametrize("device_count", [1, None])
def test_sharded_features_equal_direct_computation(model, expected, device_count, tmp_path):
    rows = np.arange(300)[::-1]
    mesh = create_mesh(device_count)
    actual = extract_features(model, LazyRows([IMAGES], rows), mesh, use_cache=False)
    np.testing.assert_allclose(actual, expected[rows], atol=1e-4)
    assert not (tmp_path / "features").exists()


def test_only_uncached_images_are_computed(model, expected, encoded_counts):
    extract_features(model, IMAGES[:5])
    rows = [6, 4, 0, 6, 5]
    np.testing.assert_allclose(extract_features(model, IMAGES[rows]), expected[rows], atol=1e-4)
    without_weights = dataclasses.replace(model, weights_path=None)
    actual = extract_features(without_weights, IMAGES[:7])
    np.testing.assert_allclose(actual, expected[:7], atol=1e-4)
    assert encoded_counts == [5, 2]


def test_cache_is_keyed_by_weights_and_normalization(model, encoded_counts):
    other_weights = dataclasses.replace(model, weights_hash="0" * 64)
    other_mean = dataclasses.replace(model, apply=dataclasses.replace(model.apply, mean=(0, 0, 0)))
    for variant in (model, other_weights, other_mean):
        extract_features(variant, IMAGES[:2])
    assert encoded_counts == [2, 2, 2]


@pytest.mark.parametrize("region", ["header", "pages", "vector"])
def test_corrupt_cache_is_rebuilt(model, encoded_counts, tmp_path, region):
    expected = extract_features(model, IMAGES[:3])
    (path,) = (tmp_path / "features").glob("*.sqlite")
    contents = path.read_bytes()
    corrupt_contents = {
        "header": b"x" * 100 + contents[100:],
        "pages": contents[:4096].ljust(len(contents), b"x"),
        "vector": contents.replace(expected[1].tobytes(), bytes(expected[1].nbytes)),
    }
    path.write_bytes(corrupt_contents[region])
    for _ in range(2):
        np.testing.assert_allclose(extract_features(model, IMAGES[:3]), expected, atol=1e-5)
    assert encoded_counts == [3, 1 if region == "vector" else 3]


def test_concurrent_writers_keep_all_entries():
    def write_entry(value):
        FeatureCache("key").write({bytes([value]): np.array([value])})

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(write_entry, range(16)))
    vectors = FeatureCache("key").read([bytes([value]) for value in range(16)])
    np.testing.assert_array_equal(np.concatenate(list(vectors.values())), np.arange(16))


def test_greyscale_equals_replicated_channels(model):
    greyscale = IMAGES[:2, ..., :1]
    expected = extract_features(model, greyscale.repeat(3, axis=-1))
    np.testing.assert_allclose(extract_features(model, greyscale), expected, atol=1e-4)


def test_no_images_give_no_rows(model):
    assert extract_features(model, IMAGES[:0]).shape == (0, 24)


def test_float_images_are_rejected(model):
    with pytest.raises(UserError, match="requires uint8 images"):
        extract_features(model, IMAGES / 255)
