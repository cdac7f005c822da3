"""Splits the rendered glyphs by script."""

import numpy as np

from iwml_jax.data import glyphs
from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.splits import Split, create_random_split, create_rare_domain_split


def load_glyph_classes(image_size: int) -> ClassDataset:
    """Renders the glyphs, or loads them from the cache."""
    rendered = glyphs.load(image_size)
    return ClassDataset.from_counts(rendered.images, rendered.names, rendered.counts)


def create_script_split(classes: ClassDataset, seed: int) -> Split:
    """Creates a split whose target is letters, which are rare in a source of Braille patterns."""
    rng = np.random.default_rng(seed)
    is_braille = np.array([name.startswith("braille/") for name in classes.names])
    return create_rare_domain_split(
        *(create_random_split(classes.select(mask), rng) for mask in (is_braille, ~is_braille))
    )


def create_unshifted_split(classes: ClassDataset, seed: int) -> Split:
    """Creates a split with every script in every part."""
    return create_random_split(classes, np.random.default_rng(seed))
