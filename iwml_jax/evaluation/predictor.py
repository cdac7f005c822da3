"""A trained model together with the head that classifies its embeddings."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from iwml_jax.evaluation.embedding import compute_embeddings, map_batches, map_fixed_batches
from iwml_jax.evaluation.prediction import predict_task
from iwml_jax.evaluation.staging import StagedFunction, stage_function
from iwml_jax.heads.base import Head, HeadState
from iwml_jax.heads.linear import LinearHead
from iwml_jax.learners.base import Learner, Model
from iwml_jax.ops.inputs import scale_inputs
from iwml_jax.ops.lazy_arrays import InputArray

_STAGED_CACHE_SIZE = 16


class PredictorState(NamedTuple):
    """The arrays of a `Predictor`."""

    model: Model
    head_state: HeadState


@dataclasses.dataclass(frozen=True)
class Predictor:
    """The static part of prediction, which compiled functions are cached on.

    Attributes:
      learner: the learner that trained the model.
      head: classifies the learner's embeddings. None uses the learner's own `predict`.
    """

    learner: Learner
    head: Head | None = None

    def encode_items(
        self, state: PredictorState, inputs: InputArray, rows: np.ndarray, mesh: Mesh
    ) -> np.ndarray:
        """Applies the per-item part of prediction to `inputs[rows]`, for `[n]` rows.

        Returns:
          The items that `compute_logits` takes: embeddings after the head's transform, or the
          inputs themselves if the learner has no `embed`.
        """
        if self.learner.embed is None:
            return inputs[rows]
        if self.head is None:
            return compute_embeddings(self.learner.embed, state.model, inputs, rows, mesh)
        return map_batches(_HeadEncoder(self), state, inputs, rows, mesh)

    def compute_logits(
        self,
        state: PredictorState,
        support: jax.Array,
        labels: jax.Array,
        query: jax.Array,
        class_count: int,
    ) -> jax.Array:
        """Returns `[q, class_count]` logits, given outputs of `encode_items`. It is not jitted."""
        if self.head is None:
            support, query = scale_inputs((support, query))
            return predict_task(self.learner, state.model, support, labels, query)
        return self.head.predict(
            self.head.fit(state.head_state, support, labels, class_count), query
        )

    def embed_batch(self, state: PredictorState, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns a metric learner's embeddings of `inputs`, before and after the head's transform.

        It is not jitted.
        """
        embed = self.learner.embed
        assert embed is not None
        embeddings, _ = embed(state.model.params, state.model.statistics, scale_inputs(inputs))
        if self.head is None:
            return embeddings, embeddings
        return embeddings, self.head.transform(state.head_state, embeddings)

    def predict_logits(
        self,
        state: PredictorState,
        support: np.ndarray,
        labels: np.ndarray,
        query: np.ndarray,
        class_count: int,
    ) -> np.ndarray:
        """Evaluates `compute_logits`: in NumPy for a linear head, and otherwise compiled."""
        compute_logits: Any = _compute_logits
        if isinstance(self.head, LinearHead):
            compute_logits = Predictor.compute_logits
        return np.asarray(compute_logits(self, state, support, labels, query, class_count))

    def fit_support(
        self, state: PredictorState, support: Any, labels: Any, class_count: int
    ) -> Callable[[Any], Any]:
        """Does all work on the support, for a learner that is not transductive.

        Returns:
          A traceable function from `[q, ...]` outputs of `encode_items` to their logits.
        """
        if isinstance(self.head, LinearHead):
            head: Any = self.head
            params = head.fit(state.head_state, support, labels, class_count)
            return functools.partial(head.predict, params)
        known = (state, support, labels)
        leaves, structure = jax.tree.flatten(known)
        shapes = tuple(jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)) for x in leaves)
        staged = _stage_prediction(self, class_count, structure, shapes)
        apply = functools.partial(staged.apply, staged.prepare(known))
        return functools.partial(map_fixed_batches, apply)


_compute_logits = jax.jit(Predictor.compute_logits, static_argnums=(0, 5))


@functools.lru_cache(_STAGED_CACHE_SIZE)
def _stage_prediction(
    predictor: Predictor, class_count: int, structure: Any, shapes: tuple[jax.ShapeDtypeStruct, ...]
) -> StagedFunction:
    """Stages `compute_logits` for a flattened `(state, support, labels)` of these shapes."""

    def predict_query(known: Any, query: jax.Array) -> jax.Array:
        state, support, labels = known
        return predictor.compute_logits(state, support, labels, query[None], class_count)[0]

    state, support, labels = jax.tree.unflatten(structure, shapes)
    query = jax.ShapeDtypeStruct(support.shape[1:], support.dtype)
    return stage_function(predict_query, (state, support, labels), query)


@dataclasses.dataclass(frozen=True)
class _HeadEncoder:
    """Embeds a batch and applies the head's transform. Equal instances share compiled code."""

    predictor: Predictor

    def __call__(self, state: PredictorState, inputs: jax.Array) -> jax.Array:
        _, items = self.predictor.embed_batch(state, inputs)
        return items
