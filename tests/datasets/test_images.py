import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.datasets.loading import load_items
from iwml_jax.datasets.readers import decoding, entries, images
from iwml_jax.datasets.readers.images import decode_image
from iwml_jax.errors import UserError
from tests.support.image_files import GREY, encode_image, get_values, write_files

RGB = Preprocessing(8, 3)
PIXELS = np.uint8([[0, 80], [160, 255]]).repeat(4, 0).repeat(4, 1)
COLOUR_PIXELS = np.dstack([PIXELS, PIXELS.T, PIXELS[::-1]])


def encode_16_bit_rgb_png(pixels):
    """Pillow reads this format, but cannot write it."""

    def create_chunk(name, data):
        return (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = {b"IHDR": header, b"IDAT": zlib.compress(rows), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(create_chunk(*chunk) for chunk in chunks.items())


def encode_16_bit_rgb_tiff(pixels, is_compressed):
    data = pixels.astype("<u2").tobytes()
    data = zlib.compress(data) if is_compressed else data
    height, width, _ = pixels.shape
    compression = 8 if is_compressed else 1
    tags = {256: width, 257: height, 258: 16, 259: compression, 262: 2, 273: 8, 277: 3}
    tags |= {278: height, 279: len(data)}
    directory = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + len(data))
    return header + data + struct.pack("<H", len(tags)) + directory + bytes(4)


def test_ordinary_encodings_decode_to_the_same_pixels():
    image = Image.fromarray(PIXELS)
    is_white = PIXELS == 255
    transparent = np.uint8(np.dstack([np.where(is_white, 0, PIXELS), np.where(is_white, 0, 255)]))
    contents = {
        "grey": encode_image(image),
        "palette": encode_image(image.convert("RGB").quantize(4)),
        "transparent": encode_image(Image.fromarray(transparent).convert("RGBA")),
        "cmyk": encode_image(image.convert("CMYK"), "TIFF"),
        "unit float": encode_image(Image.fromarray(np.float32(PIXELS / 255)), "TIFF"),
        "signed": encode_image(Image.fromarray(np.int32(PIXELS) * 16 - 1024), "TIFF"),
    }
    for name, content in contents.items():
        actual = decode_image(name, content, RGB)
        np.testing.assert_array_equal(actual, np.dstack([PIXELS] * 3), name)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_contrast_is_kept_at_any_bit_depth(bit_depth):
    grey = np.uint16(PIXELS) << (bit_depth - 8)
    for content in (encode_image(Image.fromarray(grey), name) for name in ("PNG", "TIFF")):
        np.testing.assert_array_equal(decode_image("grey", content, RGB)[..., 0], PIXELS)
    colour = np.uint16(COLOUR_PIXELS) << (bit_depth - 8)
    tiff_files = [encode_16_bit_rgb_tiff(colour, is_compressed) for is_compressed in (False, True)]
    for content in (encode_16_bit_rgb_png(colour), *tiff_files):
        np.testing.assert_array_equal(decode_image("colour", content, RGB), COLOUR_PIXELS)


def test_pixels_of_an_image_do_not_depend_on_its_batch():
    batch = np.stack([np.uint16(COLOUR_PIXELS) << shift for shift in (0, 4, 8)])
    np.testing.assert_array_equal(load_items(batch, RGB, False).inputs, [COLOUR_PIXELS] * 3)


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(tmp_path, image_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode_image(Image.fromarray(COLOUR_PIXELS), image_format, exif=exif)
    path = write_files(tmp_path, {"image": content}) / "image"
    with Image.open(path) as reference, Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(reference))
        for source in (content, image, image):
            np.testing.assert_array_equal(decode_image("image", source, RGB), expected)


def test_orientation_is_applied_despite_a_tag_of_the_wrong_type():
    orientation = struct.pack("<HHII", 274, 3, 1, 3)
    resolution = struct.pack("<HHI4s", 283, 2, 4, b"300")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution + bytes(4)
    content = encode_image(Image.fromarray(PIXELS[::-1, ::-1]), "JPEG", quality=100, exif=exif)
    np.testing.assert_allclose(decode_image("image", content, RGB)[..., 0], PIXELS, atol=2)


def test_crop_and_filter_are_applied_and_are_in_the_cache_key(tmp_path, rng):
    pixels = rng.integers(0, 256, (16, 24, 3), np.uint8)
    image = Image.fromarray(pixels)
    image.save(tmp_path / "image.png")
    expected_pixels = {
        Preprocessing(8, 3): image.resize((8, 8), Image.Resampling.LANCZOS),
        Preprocessing(8, 3, resample="bilinear"): image.resize((8, 8), Image.Resampling.BILINEAR),
        Preprocessing(8, 3, crop_fraction=0.5): pixels[4:12, 8:16],
    }
    for preprocessing, expected in expected_pixels.items():
        np.testing.assert_array_equal(
            load_items(tmp_path, preprocessing, False).inputs[0], expected
        )


def test_images_are_decoded_once_and_again_after_a_change(tmp_path, monkeypatch):
    decoded_locations = []

    def record_decoding(location, *arguments):
        decoded_locations.append(location)
        return decode_image(location, *arguments)

    monkeypatch.setattr(decoding, "decode_image", record_decoding)
    write_files(tmp_path, {"1.png": 1, "2.png": 2})
    for _ in range(2):
        assert get_values(load_items(tmp_path, GREY, False).inputs) == [1, 2]
    assert len(decoded_locations) == 2
    write_files(tmp_path, {"2.png": 200})
    assert get_values(load_items(tmp_path, GREY, False).inputs) == [1, 200]


def test_every_pillow_format_and_files_without_a_suffix_are_read(tmp_path, caplog):
    for value, suffix in enumerate(("jp2", "pcx", "qoi", "sgi", "tga")):
        Image.new("RGB", (4, 4), (value,) * 3).save(tmp_path / f"{value}.{suffix}")
    write_files(tmp_path, {"5": 5, "6.jpg_large": 6, "LICENSE": "text", "scan.dcm": "DICM"})
    assert get_values(load_items(tmp_path, GREY, False).inputs) == list(range(7))
    assert "(2): LICENSE, scan.dcm" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jpg", "<html>", r"a\.jpg is not a readable image"),
        ("a.heic", "heic", "Convert it to PNG or JPEG"),
        ("a.png", encode_image(Image.fromarray(COLOUR_PIXELS))[:50], "not a readable image"),
        ("a.tif", encode_image(Image.new("F", (4, 4), -0.5), "TIFF"), "scale is unknown"),
        ("a.tif", encode_image(Image.new("F", (4, 4), np.nan), "TIFF"), "NaN"),
    ],
    ids=["html", "heic", "truncated", "negative float", "nan"],
)
def test_unreadable_image_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        load_items(write_files(tmp_path, {name: content}), GREY, False)


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [(images, "MAX_PIXELS", "exceeds 10 pixels"), (entries, "MAX_FILE_BYTES", "limit of 0 MB")],
)
def test_oversized_image_is_refused(tmp_path, monkeypatch, module, limit, message):
    monkeypatch.setattr(module, limit, 10)
    with pytest.raises(UserError, match=message):
        load_items(write_files(tmp_path, {"a.png": 1}), GREY, False)
