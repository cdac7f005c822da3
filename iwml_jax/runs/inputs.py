"""The description of a model's inputs, and their conversion to network inputs."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh

from iwml_jax.data.feature_scaling import ScalerState, fit_feature_scaler, scale_features
from iwml_jax.data.packing import PackedLayout, infer_layout, pack_inputs
from iwml_jax.data.regression import RegressionTasks
from iwml_jax.datasets.loading import contains_features
from iwml_jax.evaluation.frozen_features import extract_features
from iwml_jax.models.pretrained.model import PretrainedModel
from iwml_jax.ops.lazy_arrays import InputArray

type InputKind = Literal["image", "features", "dict", "regression"]


@dataclasses.dataclass(frozen=True)
class InputSpec:
    """The kind and shape of one input.

    Attributes:
      kind: uint8 images, float32 feature vectors, dicts of arrays, or points of a regression.
      shape: `(size, size, channels)` for an image, and `(features,)` for a vector or a packed dict.
      layout: how a dict is packed into a vector; otherwise None.
      value_size: the size of a regression target; otherwise None.
    """

    kind: InputKind
    shape: tuple[int, ...]
    layout: PackedLayout | None = None
    value_size: int | None = None


def get_inputs(data: Any) -> Any:
    """Returns the inputs of a pair `(inputs, labels)`, and any other data unchanged."""
    return data[0] if isinstance(data, tuple) and len(data) == 2 else data


def infer_input_kind(data: Any) -> InputKind:
    """Returns the kind of the inputs of a source, target or test set, without decoding them."""
    if isinstance(data, RegressionTasks):
        return "regression"
    if isinstance(get_inputs(data), Mapping):
        return "dict"
    return "features" if contains_features(data) else "image"


def infer_data_layout(data: Any) -> PackedLayout | None:
    """Returns the layout of data whose inputs are a dict of arrays, and otherwise None."""
    return infer_layout(get_inputs(data)) if isinstance(get_inputs(data), Mapping) else None


def pack_data(data: Any, layout: PackedLayout | None, name: str) -> Any:
    """Converts the dict inputs of `data`, the argument called `name`, to feature vectors."""
    if layout is None:
        return data
    packed = pack_inputs(get_inputs(data), layout, name)
    return (packed, data[1]) if isinstance(data, tuple) else packed


@dataclasses.dataclass(frozen=True)
class FeatureTransform:
    """The frozen steps between the inputs and the trainable network.

    Attributes:
      extractor: converts images to features, or None.
      scaler: the state of `scale_features`, or None.
    """

    extractor: PretrainedModel | None = None
    scaler: ScalerState | None = None

    def scale[Array: (np.ndarray, jax.Array)](self, features: Array) -> Array:
        """Applies any scaler to `[n, d]` features. Scaled columns have unit mean square."""
        if self.scaler is None:
            return features
        unit_vectors = scale_features(self.scaler, features)
        return unit_vectors * np.float32(math.sqrt(unit_vectors.shape[1]))

    def encode_rows(self, inputs: InputArray, rows: np.ndarray, mesh: Mesh) -> np.ndarray:
        """Returns the `[*rows.shape, d]` feature vectors of `inputs[rows]`."""
        return np.reshape(self.apply(inputs[rows.ravel()], mesh), (*rows.shape, -1))

    def apply(self, inputs: InputArray, mesh: Mesh) -> InputArray:
        """Converts `[n, ...]` inputs to network inputs."""
        if self.extractor is not None:
            inputs = extract_features(self.extractor, inputs, mesh)
        return inputs if self.scaler is None else self.scale(np.asarray(inputs))


def fit_pretrained_transform(
    extractor: PretrainedModel, target_images: np.ndarray | None, mesh: Mesh
) -> FeatureTransform:
    """Fits the scaling of pretrained features to a target. Without one, nothing is centred."""
    if target_images is None:
        features = np.zeros((1, sum(extractor.part_sizes)), np.float32)
    else:
        features = extract_features(extractor, target_images, mesh)
    return FeatureTransform(extractor, fit_feature_scaler(features, extractor.part_sizes))
