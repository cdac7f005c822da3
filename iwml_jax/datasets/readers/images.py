"""Recognises and decodes one image."""

import functools
import io
import os
import re
import sys

import numpy as np
from PIL import ExifTags, Image, ImageFile

from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.datasets.readers.entries import Entry, ImageContent
from iwml_jax.datasets.readers.pixels import convert_to_uint8
from iwml_jax.errors import UserError

MAX_PIXELS = 80_000_000

# Pillow registers these, but they are not still images or need an external program.
_EXCLUDED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "ICO", "MPEG", "WMF"}
# Pillow cannot decode these photos. They count as images so that they raise an error.
_UNSUPPORTED_SUFFIXES = {".heic", ".heif"}
_FORMATS_WITH_SIGNATURE = ("JPEG", "PNG", "GIF", "TIFF", "WEBP")
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


@functools.cache
def _get_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in Image.ID if name not in _EXCLUDED_FORMATS)


@functools.cache
def _get_suffixes() -> set[str]:
    formats = {*_get_formats(), "MPO"}  # the JPEG plugin opens MPO files
    registered = Image.registered_extensions()
    return {
        suffix for suffix in registered if registered[suffix] in formats
    } | _UNSUPPORTED_SUFFIXES


def has_image_suffix(name: str) -> bool:
    """Returns whether `name` ends with the suffix of an image format."""
    return os.path.splitext(name)[1].lower() in _get_suffixes()


def is_image_file(entry: Entry) -> bool:
    """Recognises an image by its suffix, or by its content if it has no ordinary suffix."""
    if has_image_suffix(entry.name):
        return True
    if re.search(r"\.[A-Za-z][A-Za-z0-9]{0,4}$", entry.name):
        return False
    try:
        Image.open(io.BytesIO(entry.read_bytes()), formats=_FORMATS_WITH_SIGNATURE)
    except (OSError, UserError, Image.DecompressionBombError) as _:
        return False
    return True


def _get_raw_mode(tile: ImageFile._Tile) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _decode_16_bit_colour(location: str, content: bytes, high_bytes: Image.Image) -> Image.Image:
    """Restores the low bytes that Pillow discards, by decoding in the opposite byte order."""

    def swap_byte_order(tile: ImageFile._Tile) -> ImageFile._Tile:
        raw_mode = _get_raw_mode(tile)
        swapped = raw_mode[:-1] + _OPPOSITE_BYTE_ORDER[raw_mode[-1]]
        args = (swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
        return tile._replace(args=args)

    low_bytes = Image.open(io.BytesIO(content), formats=_get_formats())
    low_bytes.tile = [swap_byte_order(tile) for tile in low_bytes.tile]
    pixels = np.array(high_bytes)
    values = 256 * pixels[..., :3].astype(np.uint16) + np.asarray(low_bytes)[..., :3]
    pixels[..., :3] = convert_to_uint8(location, values[None])[0]
    image = Image.fromarray(pixels)
    image.info = high_bytes.info
    return image


def _open_image(location: str, content: ImageContent, image_size: int) -> Image.Image:
    if isinstance(content, Image.Image):
        return content
    if isinstance(content, np.ndarray):
        return Image.fromarray(content[..., 0] if content.shape[2:] == (1,) else content)
    image = Image.open(io.BytesIO(content), formats=_get_formats())
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    image.draft(None, (4 * image_size, 4 * image_size))  # decodes a large JPEG at a reduced scale
    if image.tile and re.fullmatch(r"RGB[AX]?;16[BLN]", _get_raw_mode(image.tile[0])):
        return _decode_16_bit_colour(location, content, image)
    return image


def _apply_orientation(image: Image.Image) -> Image.Image:
    """Applies the EXIF orientation. `exif_transpose` also rewrites the tags, which can fail."""
    image.load()  # loading a TIFF applies its orientation and removes the tag
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    method = _TRANSPOSE_BY_ORIENTATION.get(orientation)
    return image if method is None else image.transpose(method)


def _convert_mode(location: str, image: Image.Image, channels: int) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to 255
        image = Image.fromarray(convert_to_uint8(location, np.asarray(image)[None])[0])
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")


def _resize_image(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    box = None
    if preprocessing.crop_fraction is not None:
        side_length = preprocessing.crop_fraction * min(image.size)
        left = (image.width - side_length) / 2
        top = (image.height - side_length) / 2
        box = (left, top, image.width - left, image.height - top)
    size = (preprocessing.image_size, preprocessing.image_size)
    return image.resize(size, Image.Resampling[preprocessing.resample.upper()], box)


def decode_image(location: str, content: ImageContent, preprocessing: Preprocessing) -> np.ndarray:
    """Decodes an image, applies its EXIF orientation and composites it over white.

    Args:
      location: names the image in error messages.
      content: a file's bytes, uint8 pixels or a PIL image, which is not modified.
      preprocessing: the output size, channels, crop and filter.

    Returns:
      `[image_size, image_size, channels]` uint8 pixels.
    """
    try:
        image = _open_image(location, content, preprocessing.image_size)
        image = _apply_orientation(image)
        image = _convert_mode(location, image, preprocessing.channels)
    except Image.DecompressionBombError as error:
        raise UserError(f"{location} exceeds {MAX_PIXELS:,} pixels. Downscale it.") from error
    except UserError:
        raise
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(
            f"{location} is not a readable image. Convert it to PNG or JPEG, or remove it."
        ) from error
    return np.atleast_3d(np.asarray(_resize_image(image, preprocessing)))
