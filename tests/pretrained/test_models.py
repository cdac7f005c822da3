"""Compares with the transformers and timm outputs that `create_references.py` stored."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

from iwml_jax.errors import UserError
from iwml_jax.evaluation.frozen_features import extract_features
from iwml_jax.models.pretrained.loading import is_pretrained_name, load_pretrained
from iwml_jax.parallel.sharding import create_mesh
from tests.pretrained.images import FIXTURES, TINY_IMAGE_SIZES, generate_images


def load_reference(key):
    with np.load(FIXTURES / "reference_features.npz") as references:
        return references[key]


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FIXTURES / "vit", tmp_path / "vit")


@pytest.mark.parametrize("size", TINY_IMAGE_SIZES)
@pytest.mark.parametrize("name", ["dinov2", "vit", "resnet", "timm_resnet"])
def test_features_match_reference(name, size):
    model = load_pretrained(FIXTURES / name)
    actual = jax.jit(model.apply)(model.params, generate_images(2, size))
    np.testing.assert_allclose(actual, load_reference(f"{name}_{size}"), rtol=1e-4, atol=1e-4)
    assert actual.shape[1] == sum(model.part_sizes)


@pytest.mark.slow
def test_dinov2_small_matches_reference():
    model = load_pretrained("dinov2-small")
    assert model.preprocessing.image_size == 112
    assert model.part_sizes == (384,) * 5
    actual = extract_features(model, generate_images(1, 112), create_mesh(1))
    np.testing.assert_allclose(actual, load_reference("dinov2-small_112"), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["dinov2", "timm_resnet"])
def test_network_trains_only_the_last_blocks(name):
    model = load_pretrained(FIXTURES / name)
    network = model.create_network(1)
    inputs = generate_images(2, 28) / np.float32(255)
    params = network.init(jax.random.key(0), inputs)
    assert jax.tree.structure(params) == jax.tree.structure(model.params["blocks"][-1:])

    def compute_loss(params):
        features, _ = network.apply(params, None, inputs)
        return (features**2).sum(), features

    gradients, features = jax.jit(jax.grad(compute_loss, has_aux=True))(params)
    np.testing.assert_allclose(features, load_reference(f"{name}_28"), rtol=1e-4, atol=1e-4)
    assert all(np.abs(gradient).max() > 0 for gradient in jax.tree.leaves(gradients))
    with pytest.raises(UserError, match="between 1 and 5"):
        model.create_network(6)


@pytest.mark.parametrize(("requested", "expected"), [(None, 16), (23, 24), (1, 4)])
def test_image_size_is_rounded_to_patch_size(requested, expected):
    assert load_pretrained(FIXTURES / "vit", requested).preprocessing.image_size == expected


def test_weights_hash_follows_file_contents(directory):
    path = directory / "model.safetensors"
    for contents in (path.read_bytes(), path.read_bytes()[:-4] + bytes(4)):
        path.write_bytes(contents)
        assert load_pretrained(directory).weights_hash == hashlib.sha256(contents).hexdigest()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"model_type": "swin"}, "architecture 'swin'"), ({"hidden_act": "relu"}, "act='relu'")],
)
def test_unsupported_config_is_rejected(directory, options, message):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))
    with pytest.raises(UserError, match=message):
        load_pretrained(directory)


def test_invalid_directories_are_rejected(directory):
    assert is_pretrained_name(directory)
    assert not is_pretrained_name(directory / "missing")
    with pytest.raises(UserError, match="hf:ID or a checkpoint directory"):
        load_pretrained(directory / "missing")
    os.truncate(directory / "model.safetensors", 5000)
    with pytest.raises(UserError, match="not a valid safetensors file"):
        load_pretrained(directory)


def test_without_network_cached_weights_load_and_others_name_a_remedy(tmp_path):
    repository = tmp_path / "models--test--cached"
    shutil.copytree(FIXTURES / "vit", repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    script = (
        "from iwml_jax.models.pretrained.loading import load_pretrained\n"
        "print(load_pretrained('hf:test/cached').part_sizes)\n"
        "load_pretrained('hf:test/uncached')"
    )
    with socket.socket() as endpoint:
        endpoint.bind(("127.0.0.1", 0))  # It does not listen, so connections are refused.
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{endpoint.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_ETAG_TIMEOUT": "10",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", script]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout == "(8, 8, 8)\n"
    assert "WeightsUnavailableError: config.json of test/uncached is not cached" in result.stderr
    assert "hf download test/uncached --local-dir" in result.stderr
