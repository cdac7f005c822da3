"""Writes small image files."""

import io

from PIL import Image

from iwml_jax.data.preprocessing import Preprocessing

GREY = Preprocessing(4, 1)


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_constant_image(value):
    """Returns a PNG file whose pixels all equal `value`, which identifies it after decoding."""
    return encode_image(Image.new("L", (4, 4), value))


def write_files(root, contents):
    """Writes `{relative path: content}`. An integer stands for a constant image."""
    for name, content in contents.items():
        if isinstance(content, int):
            content = encode_constant_image(content)
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def get_values(images):
    """Returns the value of each constant image."""
    return images[:][:, 0, 0, 0].tolist()


def get_values_by_class(classes):
    values = get_values(classes.inputs)
    bounds = zip(classes.names, classes.starts, classes.counts, strict=True)
    return {name: sorted(values[start : start + count]) for name, start, count in bounds}
