"""Decodes many entries in parallel, into memory or into the cache."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.datasets.readers.entries import Entry, sort_entries
from iwml_jax.datasets.readers.images import decode_image
from iwml_jax.storage.cache import load_cached_array

_IMAGES_PER_BLOCK = 64
_MAX_PENDING_BLOCKS = 64  # bounds the memory of decoded blocks that are not yet written


def _decode_blocks(entries: Sequence[Entry], preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    def decode_block(block: Sequence[Entry]) -> np.ndarray:
        images = [decode_image(entry.location, entry.read(), preprocessing) for entry in block]
        return np.stack(images)

    blocks = itertools.batched(entries, _IMAGES_PER_BLOCK)  # noqa: B911
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for pending_blocks in itertools.batched(blocks, _MAX_PENDING_BLOCKS):  # noqa: B911
            yield from pool.map(decode_block, pending_blocks)


def decode_entries(entries: Sequence[Entry], preprocessing: Preprocessing) -> np.ndarray:
    """Decodes `entries` to `[n, image_size, image_size, channels]` uint8, without the cache."""
    return np.concatenate(list(_decode_blocks(entries, preprocessing)))


def load_cached_images(entries: Sequence[Entry], preprocessing: Preprocessing) -> np.ndarray:
    """Returns the array of `decode_entries`, memory-mapped from the cache."""
    key = itertools.chain([preprocessing], ((entry.location, entry.stamp) for entry in entries))
    shape = (len(entries), *preprocessing.image_shape)
    return load_cached_array(key, shape, lambda: _decode_blocks(entries, preprocessing))


def load_image_classes(entries: Iterable[Entry], preprocessing: Preprocessing) -> ClassDataset:
    """Decodes labelled entries through the cache, with classes and images sorted by name."""
    sorted_entries = sort_entries(entries)
    counts = Counter(entry.label for entry in sorted_entries)
    images = load_cached_images(sorted_entries, preprocessing)
    return ClassDataset.from_counts(images, list(counts), list(counts.values()))
