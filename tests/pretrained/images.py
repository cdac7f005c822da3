"""The inputs that the tests and `create_references.py` share."""

from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).parent / "fixtures"
TINY_IMAGE_SIZES = (12, 28)  # Below and above the 16 pixels of the tiny position embeddings.


def generate_images(count, size):
    """Returns `count` distinct uint8 images of sinusoidal patterns, `[count, size, size, 3]`."""
    index, row, column, channel = np.indices((count, size, size, 3))
    phases = (3 + index) * row / size + (7 + 4 * channel) * (column / size) ** 2 + index
    return np.round(127.3 + 127 * np.sin(phases)).astype(np.uint8)
