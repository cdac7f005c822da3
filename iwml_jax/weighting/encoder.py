"""The deep kernel's encoder g, which maps inputs to the features that kernels compare."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.evaluation.embedding import compute_batch_statistics, compute_embeddings
from iwml_jax.importance.tasks import TaskSet
from iwml_jax.learners.base import Model
from iwml_jax.models.network import Network, Params
from iwml_jax.ops.lazy_arrays import InputArray
from iwml_jax.parallel.sharding import replicate

STATISTICS_SAMPLE_SIZE = 256  # inputs for one estimate of batch-norm statistics
_CLASS_SAMPLE_VALUES = 2**23  # feature values that represent all classes, for raw inputs
_CLASS_SAMPLE_SIZE = 4096  # inputs that represent all classes, for a network
_ITEMS_PER_CLASS_RANGE = (4, 64)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoder:
    """Maps inputs to features.

    Attributes:
      encode_rows: maps `(inputs, rows)` to `[*rows.shape, d]` features.
      standardize: whether the feature columns may have unrelated scales.
      sample_size: the approximate number of inputs that `embed_classes` embeds.
    """

    encode_rows: Callable[[InputArray, np.ndarray], np.ndarray]
    standardize: bool = False
    sample_size: int = _CLASS_SAMPLE_SIZE

    def embed_rows(self, inputs: InputArray, rows: np.ndarray | None = None) -> np.ndarray:
        """Returns the features of `inputs[rows]`, or of all inputs."""
        return self.encode_rows(inputs, np.arange(len(inputs)) if rows is None else rows)

    def embed_classes(self, *datasets: ClassDataset) -> TaskSet:
        """Embeds a sample of each class of each data set, as padded `[classes, items, d]`."""
        class_count = sum(map(len, datasets))
        max_items = int(np.clip(self.sample_size // class_count, *_ITEMS_PER_CLASS_RANGE))
        features, masks = [], []
        for dataset in filter(len, datasets):
            rows, mask = dataset.get_strided_rows(max_items)
            padding = ((0, 0), (0, max_items - rows.shape[1]))
            features.append(np.pad(self.embed_rows(dataset.inputs, rows), (*padding, (0, 0))))
            masks.append(np.pad(mask, padding))
        return TaskSet(jnp.asarray(np.concatenate(features)), jnp.asarray(np.concatenate(masks)))


def _flatten_rows(inputs: InputArray, rows: np.ndarray) -> np.ndarray:
    return inputs[rows].reshape(*rows.shape, -1)


def create_identity_encoder(source: ClassDataset, standardize: bool) -> Encoder:
    """Creates the encoder whose features are the flattened inputs."""
    sample_size = min(_CLASS_SAMPLE_VALUES // source.inputs[:1].size, len(source.inputs))
    return Encoder(encode_rows=_flatten_rows, standardize=standardize, sample_size=sample_size)


def create_network_encoder(
    network: Network, params: Params, source: ClassDataset, mesh: Mesh
) -> Encoder:
    """Creates the encoder of a network's `params`, with batch-norm statistics of the source."""
    probabilities = np.repeat(source.probabilities / source.counts, source.counts)
    params = replicate(params, mesh)  # Equal placement lets encoders share compiled code.
    rng = np.random.default_rng(0)
    rows = rng.choice(len(probabilities), STATISTICS_SAMPLE_SIZE, p=probabilities)
    model = Model(params, compute_batch_statistics(network, params, source.inputs[rows]))
    return Encoder(encode_rows=partial(compute_embeddings, network.apply, model, mesh=mesh))
