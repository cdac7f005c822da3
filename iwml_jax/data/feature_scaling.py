"""Maps feature vectors to the unit sphere, on which adapters and heads operate."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

type ScalerState = dict[str, np.ndarray]

_MAX_FIT_ROWS = 8192
_HOST_BLOCK_ROWS = 4096
_EPSILON = 1e-12

# Vectors with at least this many columns are treated as embeddings, whose direction carries the
# class. Narrower vectors are treated as tabular data, whose norm matters too.
_MIN_EMBEDDING_WIDTH = 64
# Columns of an embedding share one scale, unless their deviation differs by this factor.
_EMBEDDING_DEVIATION_TOLERANCE = 2.5
# A column's typical deviation is this quantile of its nonzero absolute deviations from the median.
_DEVIATION_QUANTILE = 0.9
# Values are clipped at this many typical deviations from the median.
_CLIP_DEVIATIONS = 5.0

# The auxiliary parts have weight 1 where the primary part's dispersion is at most the first value,
# weight 0 where it is at least the second, and a linearly interpolated weight in between.
_DISPERSION_RANGE = (0.44, 0.47)
_DISPERSION_SAMPLE_SIZE = 256
_DISPERSION_NEIGHBOUR_COUNT = 5


def normalize_rows[Array: (np.ndarray, jax.Array)](vectors: Array) -> Array:
    """Scales the last axis to unit L2 norm. A zero vector stays zero, with a finite gradient."""
    squared_norms = (vectors * vectors).sum(-1, keepdims=True)
    return vectors * (squared_norms + _EPSILON) ** -0.5


def sample_rows(features: np.ndarray, max_rows: int) -> np.ndarray:
    """Returns a fixed random sample of at most `max_rows` rows, in their original order."""
    if len(features) <= max_rows:
        return np.asarray(features)
    indices = np.random.default_rng(0).choice(len(features), max_rows, replace=False)
    return np.asarray(features[np.sort(indices)])


def _compute_typical_deviations(deviations: np.ndarray) -> np.ndarray:
    """Returns the `[d]` quantiles of `[n, d]` absolute deviations, or 0 for a constant column."""
    row_count, width = deviations.shape
    nonzero_counts = np.count_nonzero(deviations, axis=0)
    ranks = row_count - 1 - np.floor((1 - _DEVIATION_QUANTILE) * nonzero_counts).astype(int)
    return np.sort(deviations, axis=0)[ranks, np.arange(width)]


def _standardize_columns(state: ScalerState, features: Any) -> Any:
    deviations = features - state["median"]
    return deviations.clip(-state["limit"], state["limit"]) / state["scale"]


def _fit_column_scaler(features: np.ndarray) -> ScalerState:
    row_count, width = features.shape
    median = np.median(features, axis=0)
    typical_deviations = _compute_typical_deviations(np.abs(features - median))
    is_constant = typical_deviations == 0
    common_deviation = 1.0 if is_constant.all() else np.median(typical_deviations[~is_constant])
    typical_deviations = np.where(is_constant, common_deviation, typical_deviations)

    # Deviations that differ by no more than their sampling error are pooled.
    log_tolerance = 4 / np.sqrt(row_count)
    if width >= _MIN_EMBEDDING_WIDTH:
        log_tolerance += np.log(_EMBEDDING_DEVIATION_TOLERANCE)
    is_pooled = np.abs(np.log(typical_deviations / common_deviation)) <= log_tolerance
    scale = np.where(is_pooled, common_deviation, typical_deviations)

    state = {
        "median": median,
        "scale": scale,
        "limit": _CLIP_DEVIATIONS * np.maximum(scale, typical_deviations),
    }
    state["mean"] = _standardize_columns(state, features).mean(0)
    if width < _MIN_EMBEDDING_WIDTH:
        state["homogeneous_coordinate"] = np.sqrt([width])
    return state


def _compute_dispersion(features: np.ndarray) -> float:
    """Averages the cosine distance between all pairs of rows and that between nearest rows."""
    directions = normalize_rows(sample_rows(features, _DISPERSION_SAMPLE_SIZE))
    # The first column is each row's distance to itself.
    distances = np.sort(1 - directions @ directions.T, axis=1)[:, 1:]
    return float(distances.mean() + distances[:, :_DISPERSION_NEIGHBOUR_COUNT].mean()) / 2


def _fit_part_scaler(features: np.ndarray, part_sizes: Sequence[int]) -> ScalerState:
    """Fits each part's mean and weight.

    On images like its training data, a backbone's final output is dispersed, and earlier layers
    add only colour and texture that are unrelated to the class. On other images the final output
    collapses to a narrow cone, and earlier layers carry information that it lacks.
    """
    if sum(part_sizes) != features.shape[1]:
        raise ValueError(f"`part_sizes` {part_sizes} must sum to d = {features.shape[1]}.")
    parts = np.split(features, np.cumsum(part_sizes)[:-1], axis=1)
    primary_index = np.argmax(part_sizes)
    weights = np.zeros(len(parts))
    # Rectified outputs lie in a narrow cone for any images, so their dispersion is uninformative.
    is_rectified = parts[primary_index].min() >= 0
    if len(features) > _DISPERSION_NEIGHBOUR_COUNT and not is_rectified:
        dispersion = _compute_dispersion(parts[primary_index])
        weights[:] = np.interp(dispersion, _DISPERSION_RANGE, (1, 0))
    weights[primary_index] = 1
    weights = np.trim_zeros(weights, "b")
    means = {f"part_mean_{index}": parts[index].mean(0) for index in range(len(weights))}
    return means | {"part_weights": weights}


def fit_feature_scaler(
    features: np.ndarray, part_sizes: Sequence[int] | None = None
) -> ScalerState:
    """Fits the statistics that `scale_features` applies.

    Args:
      features: `[n, d]` finite features, with n >= 1.
      part_sizes: the widths of the concatenated parts of a pretrained backbone's output, each of
        which is centred and normalised separately. The primary part is the widest one, or the
        first among equals: a ResNet's last stage, or a transformer's class token. The others are
        auxiliary. None means vectors of unknown origin, whose columns may have any scale and
        contain outliers.

    Returns:
      Named float32 arrays, which are saved with the model.
    """
    sample = sample_rows(features, _MAX_FIT_ROWS).astype(np.float32)
    if part_sizes is None:
        state = _fit_column_scaler(sample)
    else:
        state = _fit_part_scaler(sample, part_sizes)
    return {name: np.asarray(array, np.float32) for name, array in state.items()}


def _scale_parts(state: ScalerState, features: Any) -> Any:
    parts = []
    start = 0
    for index, weight in enumerate(state["part_weights"]):
        mean = state[f"part_mean_{index}"]
        parts.append(weight * normalize_rows(features[..., start : start + len(mean)] - mean))
        start += len(mean)
    return features.__array_namespace__().concat(parts, axis=-1)


def _scale_columns(state: ScalerState, features: Any) -> Any:
    xp = features.__array_namespace__()
    centred = _standardize_columns(state, features) - state["mean"]
    if "homogeneous_coordinate" not in state:
        return centred
    constant = xp.broadcast_to(state["homogeneous_coordinate"], (*centred.shape[:-1], 1))
    return xp.concat([centred, constant], axis=-1)


def _scale_block(state: ScalerState, features: Any) -> Any:
    scale = _scale_parts if "part_weights" in state else _scale_columns
    return normalize_rows(scale(state, features.astype(np.float32)))


def _scale_in_blocks(state: ScalerState, features: np.ndarray) -> Any:
    """Scales a block of rows at a time, which bounds the size of NumPy's temporary arrays."""
    width = _scale_block(state, features[:1]).shape[-1]
    scaled = np.empty((*features.shape[:-1], width), np.float32)
    for start in range(0, len(features), _HOST_BLOCK_ROWS):
        rows = slice(start, start + _HOST_BLOCK_ROWS)
        scaled[rows] = _scale_block(state, features[rows])
    return scaled


def scale_features[Array: (np.ndarray, jax.Array)](state: ScalerState, features: Array) -> Array:
    """Maps each of the `[..., d]` vectors, independently of the others, to a unit vector.

    NumPy input is processed by NumPy, and JAX input by JAX, also under `jit`.

    Returns:
      `[..., e]` float32 features. Usually e = d. Trailing parts of weight zero are omitted. For
      tabular data (no `part_sizes` and d < 64), e = d + 1: a constant coordinate is appended before
      normalising, so that vectors that differ only in norm stay distinct.

    >>> features = np.array([[1.0, 1000.0], [2.0, 3000.0], [3.0, 2000.0]])
    >>> scale_features(fit_feature_scaler(features), features).shape
    (3, 3)
    """
    if isinstance(features, np.ndarray) and features.ndim > 1 and len(features) > _HOST_BLOCK_ROWS:
        return _scale_in_blocks(state, features)
    return _scale_block(state, features)
