"""Random views of images: crops, mirror images, rotations and colour changes."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from iwml_jax.data.augmentation import augment_images, compute_interpolation_weights

_CROP_SIDE_RANGE = (0.55, 1.0)  # as a fraction of the image's side
_MAX_TONE_CHANGE = 0.2  # relative, of the saturation, the contrast and the brightness
_MAX_CHANNEL_CHANGE = 0.05


@dataclasses.dataclass(frozen=True, kw_only=True)
class PhotoViews:
    """Crops with colour jitter.

    Attributes:
      size: the height and width of a view.
      side_range: the bounds on a crop's side, as a fraction of the image's.
      greyscale_probability: the probability that a view loses its colours.
      rotates: whether a view, which must be square, is rotated by a random multiple of 90°.
    """

    size: tuple[int, int]
    side_range: tuple[float, float] = _CROP_SIDE_RANGE
    greyscale_probability: float = 0.0
    rotates: bool = False


@dataclasses.dataclass(frozen=True)
class DrawingViews:
    """Warps of the whole image, because a part of a drawing may be blank or another drawing."""


type Views = PhotoViews | DrawingViews


def create_random_crops(images: np.ndarray) -> np.ndarray:
    """Crops and enlarges `[n, h, w, c]` uint8 images. A crop's box depends only on its index."""
    rng = np.random.default_rng(0)
    size = np.array(images.shape[2:0:-1])
    crops = np.empty_like(images)
    for index, image in enumerate(images):
        side = rng.uniform(*_CROP_SIDE_RANGE)
        corner = rng.uniform(0, 1 - side, 2)
        box = (*size * corner, *size * (corner + side))
        crop = Image.fromarray(image.squeeze()).resize(tuple(size), Image.Resampling.BICUBIC, box)
        crops[index] = np.asarray(crop).reshape(image.shape)
    return crops


def _create_crop_matrix(
    side: jax.Array, position: jax.Array, input_size: int, output_size: int
) -> jax.Array:
    """Returns the `[output_size, input_size]` linear interpolation of a crop along one axis.

    The crop starts at a whole pixel, so one of `output_size` pixels is an exact copy.
    """
    length = side * input_size
    start = jnp.floor(position * (input_size - length + 1))
    centres = start + (jnp.arange(output_size) + 0.5) * length / output_size - 0.5
    return compute_interpolation_weights(centres, input_size)


def _jitter_colours(
    image: jax.Array, samples: jax.Array, greyscale_probability: float
) -> jax.Array:
    """Changes the colours of an `[h, w, c]` image, given `[4 + c]` uniform `samples` in [0, 1)."""
    changes = 2 * samples[1:] - 1
    saturation, contrast, brightness = 1 + _MAX_TONE_CHANGE * changes[:3]
    saturation *= samples[0] >= greyscale_probability
    grey = image.mean(-1, keepdims=True)
    image = grey + saturation * (image - grey)
    image = grey.mean() + contrast * (image - grey.mean())
    return image * brightness * (1 + _MAX_CHANNEL_CHANGE * changes[3:])


def _create_photo_view(
    views: PhotoViews, image: jax.Array, can_mirror: jax.Array, samples: jax.Array
) -> jax.Array:
    side = views.side_range[0] + samples[0] * (views.side_range[1] - views.side_range[0])
    rows = _create_crop_matrix(side, samples[1], image.shape[0], views.size[0])
    columns = _create_crop_matrix(side, samples[2], image.shape[1], views.size[1])
    columns = jnp.where(can_mirror & (samples[3] < 0.5), columns[::-1], columns)
    crop = jnp.einsum("ah,hwc,bw->abc", rows, image.astype(jnp.float32), columns)
    if views.rotates:
        crop = jnp.where(samples[4] < 0.5, jnp.rot90(crop), crop)
        crop = jnp.where(samples[5] < 0.5, jnp.rot90(crop, 2), crop)
    view = _jitter_colours(crop, samples[6:], views.greyscale_probability)
    return view.round().clip(0, 255).astype(jnp.uint8)


def create_views(
    key: jax.Array, images: jax.Array, can_mirror: jax.Array, views: Views
) -> jax.Array:
    """Returns an independent random view of each image.

    Args:
      key: a PRNG key.
      images: `[n, height, width, channels]` uint8 images.
      can_mirror: `[n]`, true for each photo that is mirrored left to right with probability 1/2.
      views: the kind of view.
    """
    if isinstance(views, DrawingViews):
        return augment_images(key, images)
    samples = jax.random.uniform(key, (len(images), 10 + images.shape[-1]))
    return jax.vmap(partial(_create_photo_view, views))(images, can_mirror, samples)
