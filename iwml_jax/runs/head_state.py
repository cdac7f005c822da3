"""Prepares a run's head on a model's embeddings of the target."""

import numpy as np
from jax.sharding import Mesh

from iwml_jax.data.views import create_random_crops
from iwml_jax.evaluation.embedding import compute_embeddings
from iwml_jax.heads.adapted import AdaptedHead
from iwml_jax.heads.base import HeadState
from iwml_jax.learners.base import Embed, Model
from iwml_jax.ops.lazy_arrays import InputArray
from iwml_jax.runs.backbones import PretrainedBackbone
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.features import PreparedProblem


def prepare_head(
    config: RunConfig, prepared: PreparedProblem, embed: Embed | None, model: Model, mesh: Mesh
) -> HeadState:
    """Returns the state of `config.head`, which is empty if the learner predicts by itself."""
    head = config.head.value
    if head is None:
        return {}
    if embed is None or prepared.problem.target is None:
        return head.prepare(None)

    def embed_inputs(inputs: InputArray) -> np.ndarray:
        return compute_embeddings(embed, model, inputs, np.arange(len(inputs)), mesh)

    embeddings = embed_inputs(prepared.problem.target.inputs)

    def embed_crops(count: int) -> tuple[np.ndarray, np.ndarray]:
        assert prepared.original.target is not None
        rows = np.random.default_rng(0).permutation(len(embeddings))[:count]
        crops = create_random_crops(prepared.original.target.inputs[rows])
        return embeddings[rows], embed_inputs(prepared.transform.apply(crops, mesh))

    if isinstance(head, AdaptedHead) and isinstance(config.backbone.value, PretrainedBackbone):
        return head.prepare_with_crops(embeddings, embed_crops)
    return head.prepare(embeddings)
