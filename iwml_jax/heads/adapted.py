"""The head that is fitted to the unlabelled target."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
import numpy as np
from threadpoolctl import threadpool_limits

from iwml_jax.data.feature_scaling import normalize_rows, sample_rows
from iwml_jax.heads import crops, graph, whitening
from iwml_jax.heads.base import HeadState
from iwml_jax.heads.gate import compute_graph_weight
from iwml_jax.heads.linear import LinearParams, RidgeHead, fit_ridge
from iwml_jax.ops.validation import get_array_module
from iwml_jax.options import option

logger = logging.getLogger(__name__)

# BLAS threads gain little on small matrices, and busy-wait for seconds if another process is
# using a core.
_MAX_SINGLE_THREAD_ITEMS = 4096


def _remove_duplicates(features: np.ndarray) -> np.ndarray:
    """Returns the distinct rows. Copies of an item would displace its real neighbours."""
    indices = {row.tobytes(): index for index, row in enumerate(features)}
    return features[list(indices.values())]


def _apply_whitening[Array: (np.ndarray, jax.Array)](
    state: HeadState, features: Array
) -> tuple[Array, Array]:
    """Centres unit vectors, and whitens them once for the regression and twice for the graph."""
    if "mean" in state:
        features = normalize_rows(features - state["mean"])
    if "whitening_axes" not in state:
        return features, features
    whitened = whitening.whiten_features(state, features)
    return whitened, whitening.whiten_features(state, whitened)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptedHead(RidgeHead):
    """Ridge regression on features that are adapted to the unlabelled target.

    Features are centred on the target, whitened by the scatter among its nearest neighbours, and
    extended with spectral features of its neighbour graph, whose weight is set for each task from
    the support set. A stage is skipped if the target has too few distinct items for it, so without
    a target this is `RidgeHead`.
    """

    head_centring: bool = option(True, "Subtract the mean of the unlabelled target.")
    head_whitening: bool = option(True, "Whiten by the scatter of unlabelled neighbours.")
    head_graph: bool = option(True, "Add features of the unlabelled target's neighbour graph.")
    head_crops: bool = option(
        True, "Replace the graph with crop whitening if crops leave its regions."
    )
    head_max_unlabelled: int = option(
        16384, "Size of the random sample of a larger target that the head is fitted to.", minimum=1
    )

    def prepare(self, unlabelled: np.ndarray | None) -> HeadState:
        """Fits the enabled stages to `[m, d]` unlabelled features.

        Memory is linear, and time quadratic, in min(m, `head_max_unlabelled`).
        """
        if unlabelled is None:
            return {}
        sample = sample_rows(unlabelled, self.head_max_unlabelled).astype(np.float32)
        features = _remove_duplicates(normalize_rows(sample))
        if len(features) < whitening.MIN_ITEM_COUNT:
            return {}
        max_threads = 1 if len(features) <= _MAX_SINGLE_THREAD_ITEMS else None
        with threadpool_limits(max_threads, user_api="blas"):
            return self._fit_stages(features)

    def prepare_with_crops(
        self, unlabelled: np.ndarray, embed_crops: crops.CropEmbedder
    ) -> HeadState:
        """Computes `prepare` for images, unless the graph's regions follow the images' framing.

        In that case there is no graph, and the features are first whitened by the differences
        between images and their crops. Elsewhere, that would remove the size of objects.
        """
        state = self.prepare(unlabelled)
        if not self.head_crops or "graph_keys" not in state:
            return state
        if len(state["graph_keys"]) < crops.MIN_ITEM_COUNT:
            return state
        features, crop_features = (
            _apply_whitening(state, normalize_rows(array))[1]
            for array in embed_crops(crops.TEST_CROP_COUNT)
        )
        agreement = graph.compute_graph_agreement(state, features, crop_features)
        logger.debug(f"Crops agree {agreement:.2f} with their images.")
        if agreement >= crops.MIN_AGREEMENT:
            return state
        logger.info("The target's features depend on framing, so the head is fitted to crops.")
        state = crops.fit_crop_whitening(*embed_crops(crops.WHITENING_CROP_COUNT))
        whitened = whitening.whiten_features(state, normalize_rows(unlabelled), "crop")
        return state | dataclasses.replace(self, head_graph=False).prepare(whitened)

    def _fit_stages(self, features: np.ndarray) -> HeadState:
        state: HeadState = {"mean": features.mean(0)} if self.head_centring else {}
        if self.head_whitening:
            centred, _ = _apply_whitening(state, features)
            state |= whitening.fit_whitening(centred)
        if self.head_graph and len(features) >= graph.MIN_ITEM_COUNT:
            _, search_features = _apply_whitening(state, features)
            state |= graph.fit_graph(search_features)
        return {name: array.astype(np.float32) for name, array in state.items()}

    def transform(self, state: HeadState, features: jax.Array) -> jax.Array:
        """Applies the fitted stages to each row of `[n, d]` features.

        Returns:
          `[n, d]` unit vectors. If the state has a graph, they are followed by g columns of graph
          features and one column of coverage, as `graph.compute_graph_features` defines them.
        """
        features = super().transform(state, features)
        if "crop_axes" in state:
            features = whitening.whiten_features(state, features, "crop")
        features, search_features = _apply_whitening(state, features)
        if "graph_keys" not in state:
            return features
        embeddings, coverage = graph.compute_graph_features(state, search_features)
        return jnp.concatenate([features, embeddings, coverage[:, None]], axis=1)

    def fit(
        self, state: HeadState, support: jax.Array, labels: jax.Array, class_count: int
    ) -> LinearParams:
        """Weights the graph features for this task, and fits ridge regression."""
        if "graph_keys" not in state:
            return super().fit(state, support, labels, class_count)
        xp = get_array_module(support, labels)
        width = len(state["graph_projection"])
        embeddings = support[:, width:-1]
        coverage = support[:, -1]
        graph_weight = compute_graph_weight(embeddings, coverage, labels, class_count)
        column_weights = xp.concatenate(
            [xp.ones(width), xp.full(embeddings.shape[1], graph_weight), xp.zeros(1)]
        )
        column_weights = (column_weights / xp.hypot(1, graph_weight)).astype(support.dtype)
        params = fit_ridge(support * column_weights, labels, class_count, self.ridge_penalty)
        return params._replace(weights=column_weights[:, None] * params.weights)
