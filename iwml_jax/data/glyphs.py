"""Renders the characters of matplotlib's fonts with random distortions."""

import dataclasses
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from iwml_jax.storage.cache import load_cached_array

_FONTS = (
    *("DejaVuSans.ttf", "DejaVuSans-Bold.ttf", "DejaVuSans-Oblique.ttf"),
    *("DejaVuSerif.ttf", "DejaVuSerif-Bold.ttf", "DejaVuSerif-Italic.ttf", "STIXGeneral.ttf"),
)
_SCRIPTS = {
    "braille": range(0x2801, 0x2900),
    "latin": range(0x41, 0x7B),
    "greek": range(0x391, 0x3CA),
    "cyrillic": range(0x410, 0x450),
    "armenian": range(0x531, 0x587),
    "georgian": range(0x10D0, 0x10F1),
}
_IMAGES_PER_CLASS = 20
_CANVAS_SIZE = 64


def _render_character(character: str, font: ImageFont.FreeTypeFont) -> Image.Image:
    """Renders the character with its bounding box centred."""
    left, top, right, bottom = font.getbbox(character)
    image = Image.new("L", (_CANVAS_SIZE, _CANVAS_SIZE))
    origin = ((_CANVAS_SIZE - left - right) // 2, (_CANVAS_SIZE - top - bottom) // 2)
    ImageDraw.Draw(image).text(origin, character, 255, font)
    return image


def _distort_image(image: Image.Image, size: int, rng: np.random.Generator) -> np.ndarray:
    """Applies a small random affine transform, and returns `[size, size, 1]` pixels."""
    angle = rng.uniform(-0.25, 0.25)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    matrix = rotation @ (np.eye(2) + rng.uniform(-0.15, 0.15, (2, 2)))
    centre = np.full(2, _CANVAS_SIZE / 2)
    affine = np.column_stack([matrix, centre - matrix @ centre + rng.uniform(-5, 5, 2)])
    image = image.transform(
        image.size, Image.Transform.AFFINE, affine.ravel().tolist(), Image.Resampling.BILINEAR
    )
    return np.asarray(image.resize((size, size), Image.Resampling.LANCZOS))[..., None]


def _render_characters() -> dict[str, list[Image.Image]]:
    """Renders each character in every font that has it, skipping homoglyphs such as Alpha."""
    import matplotlib
    from matplotlib.ft2font import FT2Font

    paths = [str(Path(matplotlib.get_data_path(), "fonts", "ttf", name)) for name in _FONTS]
    fonts = [(ImageFont.truetype(path, 44), FT2Font(path).get_charmap()) for path in paths]
    renderings = {}
    seen_bitmaps: set[bytes] = set()
    for script, codes in _SCRIPTS.items():
        for code in codes:
            if unicodedata.category(chr(code)) not in ("Lu", "Ll", "Lo", "So"):
                continue
            variants = [
                _render_character(chr(code), font) for font, charmap in fonts if code in charmap
            ]
            bitmaps = {image.crop(image.getbbox()).tobytes() for image in variants}
            if variants and not bitmaps & seen_bitmaps:
                renderings[f"{script}/U+{code:04X}"] = variants
                seen_bitmaps |= bitmaps
    return renderings


@dataclasses.dataclass(frozen=True)
class Glyphs:
    """Rendered `[items, size, size, 1]` uint8 images, with each class's name and item count."""

    images: np.ndarray
    names: tuple[str, ...]
    counts: np.ndarray


def load(size: int) -> Glyphs:
    """Loads Braille patterns and the letters of five scripts, named `script/code point`."""
    renderings = _render_characters()

    def generate_images() -> Iterator[np.ndarray]:
        rng = np.random.default_rng(0)
        for variants in renderings.values():
            for index in range(_IMAGES_PER_CLASS):
                yield _distort_image(variants[index % len(variants)], size, rng)

    shape = (len(renderings) * _IMAGES_PER_CLASS, size, size, 1)
    images = load_cached_array(("glyphs", *_FONTS, *renderings), shape, generate_images)
    return Glyphs(images, tuple(renderings), np.full(len(renderings), _IMAGES_PER_CLASS))
