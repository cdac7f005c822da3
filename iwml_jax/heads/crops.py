"""Whitening for features that depend more on an image's framing than on its content."""

from collections.abc import Callable

import numpy as np

from iwml_jax.data.feature_scaling import normalize_rows
from iwml_jax.heads.base import HeadState

# Maps a count to the `[n, d]` features of up to that many target images, and of a crop of each.
type CropEmbedder = Callable[[int], tuple[np.ndarray, np.ndarray]]

# The graph of a smaller target is too coarse for a crop to leave its region.
MIN_ITEM_COUNT = 500
TEST_CROP_COUNT = 128
WHITENING_CROP_COUNT = 512
# The graph is discarded if crops agree less than this with their images.
MIN_AGREEMENT = 0.5
# The regulariser, as a fraction of the scatter's trace.
_REGULARIZATION = 5e-4


def fit_crop_whitening(features: np.ndarray, crop_features: np.ndarray) -> HeadState:
    """Finds the directions in which images differ from their crops, and how much to shrink each."""
    differences = normalize_rows(crop_features) - normalize_rows(features)
    _, singular_values, axes = np.linalg.svd(differences, full_matrices=False)
    fractions = np.square(singular_values) / np.square(singular_values).sum()
    gains = (1 + fractions / _REGULARIZATION) ** -0.5
    return {"crop_axes": axes.T.astype(np.float32), "crop_gains": gains.astype(np.float32)}
