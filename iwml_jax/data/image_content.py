"""Measures which transformations images tolerate, from the images themselves."""

import numpy as np

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.feature_scaling import sample_rows

# A pixel is background if it is within this fraction of the image's range from the median.
_BACKGROUND_TOLERANCE = 0.02
_MIN_DRAWING_BACKGROUND = 0.5  # as a fraction of the pixels
_MAX_IMAGE_COUNT = 256
_CLASS_SAMPLE_SIZE = 32
# Above this correlation, a class's images agree on what distinguishes their left from their right.
_MAX_MIRRORED_CORRELATION = 0.015


def _convert_to_grey(images: np.ndarray) -> np.ndarray:
    return images.mean(-1, dtype=np.float32)


def are_drawings(images: np.ndarray) -> bool:
    """Returns whether most of the `[n, h, w, c]` images are mostly one flat background."""
    images = sample_rows(images, _MAX_IMAGE_COUNT)
    pixels = _convert_to_grey(images).reshape(len(images), -1)
    deviations = np.abs(pixels - np.median(pixels, axis=1, keepdims=True))
    is_background = deviations <= _BACKGROUND_TOLERANCE * np.ptp(pixels, axis=1, keepdims=True)
    return bool(np.median(is_background.mean(1)) > _MIN_DRAWING_BACKGROUND)


def compute_asymmetry_correlation(images: np.ndarray) -> float:
    """Returns the mean correlation between different images' left-right asymmetries.

    It is zero in expectation if an image and its mirror image are equally likely. Asymmetry is that
    of the edge strength, so dark characters on a light background agree with the reverse.

    Args:
      images: `[n, h, w, c]`, with n >= 2.
    """
    edges = np.hypot(*np.gradient(_convert_to_grey(images), axis=(1, 2)))
    asymmetries = (edges - edges[:, :, ::-1]).reshape(len(images), -1)
    asymmetries /= np.maximum(np.linalg.norm(asymmetries, axis=1, keepdims=True), 1e-6)
    return float((asymmetries @ asymmetries.T)[np.triu_indices(len(images), 1)].mean())


def find_mirrorable_classes(classes: ClassDataset) -> np.ndarray:
    """Returns `[classes]`, true for photos of a class that faces left as often as right."""

    def is_mirrorable(images: np.ndarray) -> bool:
        if len(images) < 2 or are_drawings(images):
            return False
        return compute_asymmetry_correlation(images) < _MAX_MIRRORED_CORRELATION

    samples = zip(*classes.get_strided_rows(_CLASS_SAMPLE_SIZE), strict=True)
    return np.array([is_mirrorable(classes.inputs[rows[mask]]) for rows, mask in samples])
