"""Inputs of one shared shape, so that each program is compiled once for all test modules."""

import numpy as np

from tests.support.equations import sample_clusters

CLASS_COUNT = 60
RARE_COUNT = 12
CLASS_SIZE = 8
TARGET_SIZE = 200


def sample_source(rng, rare_shift=0.0):
    """Samples source classes, of which the first `RARE_COUNT` are translated by `rare_shift`."""
    source = sample_clusters(rng, CLASS_COUNT, CLASS_SIZE)
    source[:RARE_COUNT] += np.float32(rare_shift)
    return source


def sample_target(rng, shift=0.0, class_count=25):
    """Samples `TARGET_SIZE` ungrouped items in random order."""
    classes = sample_clusters(rng, class_count, TARGET_SIZE // class_count, shift)
    return rng.permutation(classes.reshape(TARGET_SIZE, -1))
