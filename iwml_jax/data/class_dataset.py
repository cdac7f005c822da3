"""Labelled inputs, stored class by class."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from iwml_jax.ops.lazy_arrays import InputArray, gather_rows, iterate_blocks


@dataclasses.dataclass(frozen=True, eq=False)
class ClassDataset:
    """Inputs sorted by class.

    Attributes:
      inputs: `[items, height, width, channels]` uint8 images, or `[items, features]`.
      names: the name of each class.
      counts: `[classes]`, the number of items in each class.
      domains: `[classes]` integers. A task never mixes domains.
      frequencies: `[classes]`, the unnormalised sampling probability of each class.
    """

    inputs: InputArray
    names: tuple[str, ...]
    counts: np.ndarray
    domains: np.ndarray
    frequencies: np.ndarray

    @classmethod
    def from_counts(cls, inputs: InputArray, names: Sequence[str], counts: ArrayLike) -> Self:
        """Creates a data set of equally likely classes in one domain."""
        domains, frequencies = np.zeros(len(names), int), np.ones(len(names))
        return cls(inputs, tuple(names), np.asarray(counts), domains, frequencies)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def starts(self) -> np.ndarray:
        """`[classes]`, the row of each class's first item."""
        return np.cumsum(self.counts) - self.counts

    @property
    def probabilities(self) -> np.ndarray:
        """`[classes]`, the frequencies normalised to sum to one."""
        return self.frequencies / self.frequencies.sum()

    @functools.cached_property
    def fingerprint(self) -> bytes:
        """The SHA-256 of the inputs, counts, domains and frequencies."""
        digest = hashlib.sha256()
        metadata = (self.counts, self.domains, self.frequencies)
        for array in itertools.chain(iterate_blocks(self.inputs), metadata):
            digest.update(np.ascontiguousarray(array).data)
        return digest.digest()

    def reweight(self, weights: ArrayLike) -> Self:
        """Returns the data set with its frequencies multiplied by `[classes]` weights."""
        return dataclasses.replace(self, frequencies=self.frequencies * np.asarray(weights))

    def select(self, index: ArrayLike) -> Self:
        """Returns the classes at these indices, or where this boolean mask is true."""
        selected = np.arange(len(self))[np.asarray(index)] if np.size(index) else np.arange(0)
        counts = self.counts[selected]
        offsets = self.starts[selected] - (np.cumsum(counts) - counts)
        rows = np.arange(counts.sum()) + np.repeat(offsets, counts)
        return type(self)(
            inputs=gather_rows([self.inputs], rows),
            names=tuple(self.names[class_index] for class_index in selected),
            counts=counts,
            domains=self.domains[selected],
            frequencies=self.frequencies[selected],
        )

    def get_strided_rows(self, max_items: int) -> tuple[np.ndarray, np.ndarray]:
        """Selects up to `max_items` evenly spaced rows of each class.

        Returns:
          `(rows, mask)`, each `[classes, items]`. The mask is false where a small class repeats
          a row as padding.
        """
        item_counts = np.minimum(self.counts, max_items)[:, None]
        slots = np.arange(item_counts.max())
        rows = self.starts[:, None] + slots % item_counts * self.counts[:, None] // item_counts
        return rows, slots < item_counts


def join_domains(parts: Sequence[ClassDataset], fractions: Sequence[float]) -> ClassDataset:
    """Concatenates data sets. Each keeps its own domains and supplies its fraction of the tasks."""
    offsets = np.cumsum([0] + [part.domains.max() + 1 for part in parts])
    return ClassDataset(
        inputs=gather_rows([part.inputs for part in parts]),
        names=tuple(name for part in parts for name in part.names),
        counts=np.concatenate([part.counts for part in parts]),
        domains=np.concatenate([part.domains + offsets[i] for i, part in enumerate(parts)]),
        frequencies=np.concatenate(
            [part.probabilities * fractions[i] for i, part in enumerate(parts)]
        ),
    )
