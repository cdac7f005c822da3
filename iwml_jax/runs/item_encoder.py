"""The per-item steps of a fitted classifier. All of them but `extract_features` are traceable."""

import dataclasses
import functools
import sys
from typing import Any, NamedTuple

import jax
import numpy as np

from iwml_jax.data.feature_scaling import normalize_rows
from iwml_jax.errors import UserError
from iwml_jax.evaluation.embedding import (
    FIXED_BATCH_SIZES,
    compute_batch_statistics,
    map_fixed_batches,
)
from iwml_jax.evaluation.frozen_features import choose_batch_size, extract_features
from iwml_jax.evaluation.novelty import normalize_parts
from iwml_jax.evaluation.predictor import Predictor
from iwml_jax.models.network import Network, Params, Statistics
from iwml_jax.ops.inputs import scale_inputs
from iwml_jax.ops.validation import is_traced
from iwml_jax.parallel.sharding import FULL_OPTIMIZATION, create_mesh
from iwml_jax.runs.compilation import build_network
from iwml_jax.runs.trained_model import TrainedModel

_embed_batch = jax.jit(Predictor.embed_batch, static_argnums=0, compiler_options=FULL_OPTIMIZATION)


@functools.partial(jax.jit, static_argnums=0)
def _apply_network(
    network: Network, params: Params, statistics: Statistics, inputs: jax.Array
) -> jax.Array:
    features, _ = network.apply(params, statistics, scale_inputs(inputs))
    return features


class EncodedItems(NamedTuple):
    """Three `[n, ...]` representations of the same inputs.

    Attributes:
      features: the outputs of a pretrained extractor, or else the inputs.
      embeddings: the outputs of a metric learner's network, or None for another learner.
      items: the inputs of `Predictor.compute_logits`.
    """

    features: Any
    embeddings: Any
    items: Any


class ItemEncoder:
    """Converts inputs to what a predictor classifies, and to vectors whose novelty is scored."""

    def __init__(self, trained: TrainedModel, class_count: int) -> None:
        """A transductive inner loop is replaced by one that uses the support's statistics."""
        self.trained = trained
        config = trained.config.replace(transductive=False)
        self.predictor = dataclasses.replace(trained, config=config).create_predictor(class_count)
        if self.predictor.learner.spec.is_transductive:
            raise UserError(
                f"{trained.learner.name} is transductive, and a fitted classifier classifies each "
                "query alone. Use `probabilities`."
            )
        self._network = build_network(trained.config, trained.input_spec)
        self.host_state = jax.device_get(trained.state)
        self._device_state = jax.device_put(self.host_state)

    def list_batch_sizes(self) -> list[int]:
        """Returns input counts that, between them, make the steps compile all of their shapes."""
        if self.trained.transform.extractor is None:
            return list(FIXED_BATCH_SIZES)
        shape = (sys.maxsize, *self.trained.input_spec.shape)
        return sorted({*FIXED_BATCH_SIZES, choose_batch_size(shape, create_mesh())})

    def extract_features(self, inputs: np.ndarray, use_cache: bool) -> np.ndarray:
        """Applies the pretrained extractor, if there is one."""
        extractor = self.trained.transform.extractor
        if extractor is None:
            return np.asarray(inputs)
        return extract_features(extractor, inputs, use_cache=use_cache)

    def encode_features(self, features: Any) -> EncodedItems:
        """Applies the remaining per-item steps to outputs of `extract_features`."""
        network_inputs = self.trained.transform.scale(features)
        if self.predictor.learner.embed is None:
            return EncodedItems(features, None, network_inputs)
        embed = functools.partial(
            Predictor.embed_batch if is_traced(features) else _embed_batch,
            self.predictor,
            self._device_state,
        )
        return EncodedItems(features, *map_fixed_batches(embed, network_inputs))

    def compute_support_statistics(self, support_items: np.ndarray) -> Statistics:
        """Returns the batch-norm statistics that `compute_novelty_vectors` needs, if any."""
        if self.predictor.learner.embed is not None or self.trained.transform.scaler is not None:
            return {}
        params = self._device_state.model.params["backbone"]
        return compute_batch_statistics(self._network, params, support_items)

    def compute_novelty_vectors(self, encoded: EncodedItems, statistics: Statistics) -> Any:
        """Returns `[n, d]` vectors in whose space distances measure novelty.

        Fixed features are used where there are any, because the scaler, the adapter and the head
        discard what sets other data apart from the target.

        Args:
          encoded: the inputs.
          statistics: the result of `compute_support_statistics`.
        """
        transform = self.trained.transform
        if transform.extractor is not None:
            return normalize_parts(encoded.features, transform.extractor.part_sizes)
        if transform.scaler is not None:
            vectors = encoded.features / transform.scaler["scale"]
            is_tabular = "homogeneous_coordinate" in transform.scaler
            return vectors if is_tabular else normalize_rows(vectors)
        if encoded.embeddings is not None:
            return normalize_rows(encoded.embeddings)
        params = self._device_state.model.params["backbone"]
        apply = functools.partial(_apply_network, self._network, params, statistics)
        return normalize_rows(map_fixed_batches(apply, encoded.items))
