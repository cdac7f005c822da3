import jax
import numpy as np
import pytest

from iwml_jax.data import augmentation
from iwml_jax.parallel.sharding import create_mesh

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).integers(0, 256, (10, 12, 9, 3), np.uint8)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-3), (np.uint8, 1)])
def test_matmul_interpolation_equals_gathers(dtype, tolerance):
    coordinates = np.random.default_rng(0).uniform(-3, 15, (2, 600)).astype(np.float32)
    actual, expected = (
        np.float32(jax.jit(interpolate)(IMAGES[0].astype(dtype), coordinates))
        for interpolate in (
            augmentation.interpolate_with_matmul,
            augmentation.interpolate_with_gathers,
        )
    )
    np.testing.assert_allclose(actual, expected, atol=tolerance)
    assert np.abs(actual - expected).mean() < 0.01


def test_tpu_lowering_has_no_pixel_gather():
    export = jax.export.export(jax.jit(augmentation.augment_images), platforms=["tpu"])
    gathers = [line for line in export(KEY, IMAGES).mlir_module().splitlines() if ".gather" in line]
    assert gathers
    assert all("slice_sizes = array<i64: 1, 12, 9, 3>" in line for line in gathers)


def test_sharded_augmentation_changes_the_same_fraction_in_the_same_way():
    augment = jax.jit(augmentation.augment_images, static_argnums=(2, 3))
    expected = np.int32(augment(KEY, IMAGES, 0.5, None))
    assert (expected != IMAGES).any((1, 2, 3)).sum() == 5
    np.testing.assert_allclose(augment(KEY, IMAGES, 0.5, create_mesh(4)), expected, atol=1)
