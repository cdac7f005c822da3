"""Extracts the features of a frozen pretrained backbone, once per image."""

import functools
import hashlib
import logging
import math
import time

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from iwml_jax.errors import UserError
from iwml_jax.models.network import Params
from iwml_jax.models.pretrained.feature_cache import FeatureCache
from iwml_jax.models.pretrained.model import Encoder, PretrainedModel
from iwml_jax.ops.lazy_arrays import InputArray
from iwml_jax.parallel import sharding
from iwml_jax.parallel.hosts import on_first_host

_logger = logging.getLogger(__name__)

# The pixels and the images in the batch of one device.
_CPU_BATCH_PIXELS = 16 * 112**2
_ACCELERATOR_BATCH_PIXELS = 64 * 224**2
_MAX_BATCH_SIZE = 256
# The minimum number of images that are read, computed and stored together.
_MIN_CHUNK_SIZE = 256
_LOG_INTERVAL_SECONDS = 10


def extract_features(
    model: PretrainedModel, images: InputArray, mesh: Mesh | None = None, use_cache: bool = True
) -> np.ndarray:
    """Computes the features of images, in batches that are sharded over devices.

    With several hosts, all must call this with the same arguments. The first host's cache
    determines which images they compute.

    Args:
      model: the backbone. Its weights are read only if an image is not cached.
      images: uint8 pixels `[n, h, w, 1 or 3]`, normally decoded with `model.preprocessing`.
      mesh: the devices to use. The default is all of them.
      use_cache: whether to read and write the on-disk cache, which is keyed by each image's pixels.

    Returns:
      Float32 features `[n, sum(model.part_sizes)]`.
    """
    if images.dtype != np.uint8 or len(images.shape) != 4 or images.shape[-1] not in (1, 3):
        raise UserError(
            f"{model.name} requires uint8 images of shape [n, height, width, 1 or 3], but the "
            f"inputs are {images.dtype} of shape {images.shape}."
        )
    mesh = mesh or sharding.create_mesh()
    cache = FeatureCache(f"{model.feature_key}{tuple(map(int, images.shape[1:]))}")
    batch_size = choose_batch_size(images.shape, mesh)
    chunk_size = batch_size * math.ceil(_MIN_CHUNK_SIZE / batch_size)
    features = np.empty((len(images), sum(model.part_sizes)), np.float32)
    log_time = time.monotonic()
    for start in range(0, len(images), chunk_size):
        chunk = np.ascontiguousarray(images[start : start + chunk_size])
        digests = [hashlib.sha256(image.data).digest() for image in chunk]
        vectors = on_first_host(cache.read)(digests) if use_cache else {}
        missing = {digest: index for index, digest in enumerate(digests) if digest not in vectors}
        if missing:
            missing_images = chunk[list(missing.values())]
            params = _replicate_params(model, mesh)
            outputs = _encode_images(model.apply, mesh, params, missing_images, batch_size)
            new_vectors = dict(zip(missing, outputs, strict=True))
            vectors |= new_vectors
            if use_cache:
                on_first_host(cache.write)(new_vectors)
        stop = start + len(chunk)
        features[start:stop] = [vectors[digest] for digest in digests]
        if time.monotonic() - log_time > _LOG_INTERVAL_SECONDS:
            log_time = time.monotonic()
            _logger.info("Extracted the features of %d of %d images.", stop, len(images))
    return features


@functools.lru_cache(maxsize=1)
def _replicate_params(model: PretrainedModel, mesh: Mesh) -> Params:
    """Keeps the last result, because replication adds a fifth to the time of one image."""
    return sharding.replicate(model.params, mesh)


def choose_batch_size(shape: tuple[int, ...], mesh: Mesh) -> int:
    """Returns one of two sizes: a full batch, or one image per device if there are few images."""
    image_count, height, width, _ = shape
    max_pixels = _CPU_BATCH_PIXELS if sharding.is_cpu_mesh(mesh) else _ACCELERATOR_BATCH_PIXELS
    full_size = mesh.size * int(np.clip(max_pixels // (height * width), 1, _MAX_BATCH_SIZE))
    return mesh.size if image_count <= full_size // 4 else full_size


def _encode_images(
    encoder: Encoder, mesh: Mesh, params: Params, images: np.ndarray, batch_size: int
) -> np.ndarray:
    """Encodes `images` in batches of `batch_size`, padding the last with its final image."""
    batch_sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    outputs = []
    for start in range(0, len(images), batch_size):
        pixels = images.take(np.arange(start, start + batch_size), axis=0, mode="clip")
        batch = jax.make_array_from_callback(pixels.shape, batch_sharding, pixels.__getitem__)
        outputs.append(np.asarray(_encode_batch(encoder, mesh, params, batch)))
    return np.concatenate(outputs)[: len(images)]


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options=sharding.FULL_OPTIMIZATION)
def _encode_batch(encoder: Encoder, mesh: Mesh, params: Params, images: jax.Array) -> jax.Array:
    # Accelerators otherwise multiply in TF32 or bfloat16, and features would depend on the device.
    with jax.default_matmul_precision("highest"):
        return sharding.map_sharded(encoder, params, images, mesh)
