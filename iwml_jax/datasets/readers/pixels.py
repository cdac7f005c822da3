"""Converts pixel values of any bit depth to uint8."""

import numpy as np

from iwml_jax.errors import UserError

_BIT_DEPTHS = (8, 10, 12, 14, 16, 24, 32, 64)
# Non-integer pixels are on a scale of 0 to 255 only if their maximum is at least this. A smaller
# maximum suggests standardised values, which would become a black image.
_MIN_8_BIT_MAXIMUM = 32


def _reduce_bit_depth(image: np.ndarray) -> np.ndarray:
    """Keeps the top 8 bits of the smallest usual bit depth that holds one integer-valued image."""
    values = image.astype(np.int64)
    values -= min(int(values.min()), 0)
    bit_count = int(values.max()).bit_length()
    bit_depth = next(depth for depth in _BIT_DEPTHS if depth >= bit_count)
    return (values >> (bit_depth - 8)).astype(np.uint8)


def convert_to_uint8(source: str, images: np.ndarray) -> np.ndarray:
    """Converts `[n, ...]` images to uint8 with their contrast.

    Files seldom record how many of their bits a sensor filled, so the bit depth is inferred from
    the values. It is inferred for each image, which then has the same pixels in any batch.

    Args:
      source: names the images in error messages.
      images: integers, or floats from 0 to 1 or from 0 to 255.
    """
    if images.dtype == np.uint8:
        return images
    minimum = float(images.min())
    maximum = float(images.max())
    if not np.isfinite([minimum, maximum]).all():
        raise UserError(f"{source} has NaN or infinite pixels. Replace them.")
    if minimum >= 0 and maximum <= 1:
        return np.stack([np.rint(255.0 * image).astype(np.uint8) for image in images])
    if images.dtype.kind != "f" or all((image == np.rint(image)).all() for image in images):
        return np.stack([_reduce_bit_depth(image) for image in images])
    if minimum >= 0 and _MIN_8_BIT_MAXIMUM <= maximum <= 255:
        return np.rint(images).astype(np.uint8)
    raise UserError(
        f"{source} has floating-point pixels from {minimum:g} to {maximum:g}, whose scale is "
        "unknown. Convert them to uint8, or scale them from 0 to 1."
    )
