"""Batches for pretraining: labelled source inputs, and pairs of views of unlabelled images."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import Mesh

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.task import Task
from iwml_jax.data.views import PhotoViews, Views, create_views
from iwml_jax.ops.lazy_arrays import InputArray
from iwml_jax.parallel.sharding import replicate
from iwml_jax.training.loop import BatchLoader, get_block_size
from iwml_jax.training.state import Batch

# A larger batch is split into groups, which the step can process as micro-batches.
_MAX_GROUP_SIZE = 256


class Group(NamedTuple):
    """Rows that pass through the network together, and their one task."""

    rows: np.ndarray
    can_mirror: np.ndarray  # for each row
    support: np.ndarray  # indices into `rows`
    query: np.ndarray
    labels: np.ndarray  # of both the support and the query


def _stack_groups(groups: list[Group]) -> Group:
    return Group(*map(np.stack, zip(*groups, strict=True)))


class GroupSampler(Protocol):
    """Samples groups of rows, each with one task."""

    @property
    def inputs(self) -> InputArray:
        """The inputs that the rows index."""

    def sample_group(self, rng: np.random.Generator, size: int) -> Group:
        """Returns a group of at most `size` rows."""


@dataclasses.dataclass(frozen=True)
class ClassificationSampler:
    """Samples queries with their classes as labels, in proportion to the class frequencies.

    Attributes:
      dataset: the classes.
      can_mirror: `[classes]`, whether a class's images may be mirrored.
    """

    dataset: ClassDataset
    can_mirror: np.ndarray

    @property
    def inputs(self) -> InputArray:
        """See `GroupSampler`."""
        return self.dataset.inputs

    def sample_group(self, rng: np.random.Generator, size: int) -> Group:
        """See `GroupSampler`."""
        labels = rng.choice(len(self.dataset), size, p=self.dataset.probabilities)
        rows = self.dataset.starts[labels] + rng.integers(self.dataset.counts[labels])
        indices = np.arange(size)
        return Group(rows, self.can_mirror[labels], indices, indices, labels)


@dataclasses.dataclass(frozen=True)
class PairSampler:
    """Samples distinct images, each once in the support and once in the query. None is mirrored."""

    inputs: InputArray

    def sample_group(self, rng: np.random.Generator, size: int) -> Group:
        """See `GroupSampler`."""
        indices = np.arange(min(size // 2, len(self.inputs)))
        rows = np.tile(rng.choice(len(self.inputs), len(indices), replace=False), 2)
        return Group(rows, np.zeros(len(rows), bool), indices, len(indices) + indices, indices)


@partial(jax.jit, static_argnames="views")
def _create_block_views(
    key: jax.Array, steps: jax.Array, images: jax.Array, can_mirror: jax.Array, views: Views
) -> jax.Array:
    """Applies `create_views` to `[steps, groups, n, h, w, c]` images, with a key for each step."""

    def create_step_views(arguments: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        step, images, can_mirror = arguments
        flat_images = images.reshape(-1, *images.shape[2:])
        outputs = create_views(
            jax.random.fold_in(key, step), flat_images, can_mirror.ravel(), views
        )
        return outputs.reshape(*images.shape[:2], *outputs.shape[1:])

    return jax.lax.map(create_step_views, (steps, images, can_mirror))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainingBatches:
    """The batches of a pretraining stage.

    Attributes:
      sampler: samples each group.
      views: the views that replace images, or None to keep the inputs as they are.
      max_input_count: the maximum number of inputs in a batch.
    """

    sampler: GroupSampler
    views: Views | None
    max_input_count: int

    def _sample_step(self, rng: np.random.Generator) -> Group:
        """Returns one step's groups, stacked."""
        group_count = math.ceil(self.max_input_count / _MAX_GROUP_SIZE)
        size = self.max_input_count // group_count
        return _stack_groups([self.sampler.sample_group(rng, size) for _ in range(group_count)])

    @property
    def input_count(self) -> int:
        """The number of inputs in a batch."""
        return self._sample_step(np.random.default_rng(0)).rows.size

    def create_example_inputs(self) -> np.ndarray:
        """Returns two inputs with the shape and the dtype of those in a batch."""
        inputs = self.sampler.inputs[:2]
        if not isinstance(self.views, PhotoViews):
            return inputs
        return inputs[:, : self.views.size[0], : self.views.size[1]]

    def create_loader(self, key: jax.Array, mesh: Mesh) -> BatchLoader:
        """Creates the loader. Its batches depend only on `key` and their step numbers."""
        seed = np.asarray(jax.random.key_data(key)).tolist()
        inputs = self.sampler.inputs

        def load_batches(steps: np.ndarray) -> Batch:
            samples = [self._sample_step(np.random.default_rng([*seed, step])) for step in steps]
            groups = _stack_groups(samples)
            fields = (groups.support, groups.labels, groups.query, groups.labels)
            tasks = Task(*jax.tree.map(lambda field: np.int32(field[:, :, None]), fields))
            batches = replicate(Batch(np.asarray(inputs[groups.rows]), tasks), mesh)
            if self.views is None:
                return batches
            views = _create_block_views(key, steps, batches.inputs, groups.can_mirror, self.views)
            return batches._replace(inputs=views)

        def prefetch(steps: np.ndarray) -> Callable[[], Batch]:
            return partial(load_batches, steps)

        values_per_step = self.input_count * math.prod(inputs.shape[1:])
        return BatchLoader(prefetch, get_block_size(values_per_step, mesh))
