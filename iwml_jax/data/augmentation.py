"""Random geometric augmentation of images."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates
from jax.sharding import Mesh

from iwml_jax.ops.distances import exact_matmul
from iwml_jax.parallel.sharding import map_sharded

_MAX_ROTATION_RADIANS = 0.25
# The bound on each entry of the linear map's deviation from the identity.
_MAX_LINEAR_DISTORTION = 0.2
# The bounds on displacements, as fractions of the image size.
_MAX_ELASTIC_DISPLACEMENT = 0.07
_MAX_TRANSLATION = 0.08
_ELASTIC_GRID_SHAPE = (4, 4)
# Bounds the intermediate array of `interpolate_with_matmul`.
_INTERPOLATION_BATCH_SIZE = 512


def _sample_symmetric(key: jax.Array, bound: float, shape: tuple[int, ...] = ()) -> jax.Array:
    return jax.random.uniform(key, shape, minval=-bound, maxval=bound)


def interpolate_with_gathers(image: jax.Array, coordinates: jax.Array) -> jax.Array:
    """Samples an `[h, w, c]` image bilinearly at `[2, n]` coordinates, and returns `[n, c]`."""
    resample = partial(map_coordinates, coordinates=list(coordinates), order=1, mode="nearest")
    return jax.vmap(resample, in_axes=2, out_axes=1)(image)


def compute_interpolation_weights(positions: jax.Array, size: int) -> jax.Array:
    """Returns the `[..., size]` weights of linear interpolation, with the edge pixels repeated."""
    return jax.nn.relu(1 - jnp.abs(positions.clip(0, size - 1)[..., None] - jnp.arange(size)))


def interpolate_with_matmul(image: jax.Array, coordinates: jax.Array) -> jax.Array:
    """Computes `interpolate_with_gathers` as a matrix product, because a TPU gathers slowly."""
    height, width, channels = image.shape
    matrix = image.astype(jnp.float32).reshape(height, -1)

    def interpolate_point(point: jax.Array) -> jax.Array:
        row = exact_matmul(compute_interpolation_weights(point[0], height), matrix)
        column_weights = compute_interpolation_weights(point[1], width)
        return (column_weights[:, None] * row.reshape(width, channels)).sum(0)

    values = jax.lax.map(interpolate_point, coordinates.T, batch_size=_INTERPOLATION_BATCH_SIZE)
    is_integer = jnp.issubdtype(image.dtype, jnp.integer)
    return (jax.lax.round(values) if is_integer else values).astype(image.dtype)


def _augment_image(key: jax.Array, image: jax.Array) -> jax.Array:
    """Applies a random affine and elastic transform to an `[h, w, c]` image.

    Flips and colour changes are excluded, because either can change an image's class.
    """
    rotation_key, distortion_key, elastic_key, translation_key = jax.random.split(key, 4)
    height, width, _ = image.shape
    size = jnp.array([[height], [width]])
    centre = (size - 1) / 2

    angle = _sample_symmetric(rotation_key, _MAX_ROTATION_RADIANS)
    rotation = jnp.array([[jnp.cos(angle), -jnp.sin(angle)], [jnp.sin(angle), jnp.cos(angle)]])
    distortion = jnp.eye(2) + _sample_symmetric(distortion_key, _MAX_LINEAR_DISTORTION, (2, 2))
    grid = jnp.mgrid[:height, :width].reshape(2, -1)
    coordinates = exact_matmul(exact_matmul(rotation, distortion), grid - centre) + centre

    elastic = _sample_symmetric(elastic_key, _MAX_ELASTIC_DISPLACEMENT, (2, *_ELASTIC_GRID_SHAPE))
    elastic = jax.image.resize(elastic, (2, height, width), "cubic").reshape(2, -1)
    translation = _sample_symmetric(translation_key, _MAX_TRANSLATION, (2, 1))
    coordinates += size * (elastic + translation)

    values = jax.lax.platform_dependent(
        image, coordinates, tpu=interpolate_with_matmul, default=interpolate_with_gathers
    )
    return values.reshape(image.shape)


def augment_images(
    key: jax.Array, images: jax.Array, fraction: float = 1.0, mesh: Mesh | None = None
) -> jax.Array:
    """Augments a random `fraction` of the `[..., h, w, c]` images, each independently.

    With `mesh`, each device augments a shard of them. The result is the same.
    """
    flat_images = images.reshape(-1, *images.shape[-3:])
    selection_key, image_key = jax.random.split(key)
    count = round(fraction * len(flat_images))
    indices = jax.random.permutation(selection_key, len(flat_images))[:count]

    def augment_shard(shared: tuple[jax.Array, ...], positions: jax.Array) -> jax.Array:
        keys, selected = (array[positions] for array in shared)
        return jax.vmap(_augment_image)(keys, selected)

    shared = (jax.random.split(image_key, count), flat_images[indices])
    if mesh is None or not count:
        augmented = jax.vmap(_augment_image)(*shared)
    else:
        augmented = map_sharded(augment_shard, shared, jnp.arange(count), mesh)
    return flat_images.at[indices].set(augmented).reshape(images.shape)
