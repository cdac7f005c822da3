"""Saves and loads `model.npz`: named arrays and a JSON description, with no pickle."""

import dataclasses
import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from iwml_jax.data.packing import PackedLeaf
from iwml_jax.errors import UserError
from iwml_jax.evaluation.predictor import PredictorState
from iwml_jax.learners.base import Model
from iwml_jax.models.pretrained.model import PretrainedModel
from iwml_jax.runs.backbones import convert_to_backbone, is_finetuned
from iwml_jax.runs.compilation import build_learner
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.inputs import FeatureTransform, InputSpec
from iwml_jax.runs.learners import LEARNERS
from iwml_jax.runs.trained_model import TrainedModel
from iwml_jax.storage.formats import (
    FORMAT_1_IMPLIED_SETTINGS,
    FORMAT_VERSION,
    StoredModel,
    check_format_version,
    get_package_versions,
)
from iwml_jax.storage.gcs import get_local_path, is_gcs_path
from iwml_jax.storage.npz import load_arrays
from iwml_jax.training.step import init_state

MODEL_FILE = "model.npz"
_SCALER_PREFIX = "scaler/"
_HEAD_PREFIX = "head_state/"
_NO_OPTIMIZER = optax.identity()


def _format_key_path(key_path: Any) -> str:
    return jax.tree_util.keystr(key_path, simple=True, separator="/")


def _add_prefix(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: array for name, array in arrays.items()}


def select_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the arrays whose names start with `prefix`, without it."""
    return {k.removeprefix(prefix): array for k, array in arrays.items() if k.startswith(prefix)}


def _load_pretrained_model(config: RunConfig) -> PretrainedModel | None:
    """Returns the model whose weights the backbone uses, whether frozen or fine-tuned."""
    backbone = convert_to_backbone(config.backbone.value)
    return backbone.load_model() if is_finetuned(backbone) else backbone.load_extractor()


def encode_model(
    trained: TrainedModel,
    metadata: Mapping[str, Any] | None = None,
    extra_arrays: Mapping[str, Any] | None = None,
) -> bytes:
    """Serialises a model, with any JSON `metadata` in its description and any further arrays."""
    config = trained.config
    spec = trained.input_spec
    pretrained = trained.transform.extractor or _load_pretrained_model(config)
    settings = config.get_settings([config.backbone, trained.learner, config.head])
    description = {
        **(metadata or {}),
        "format": FORMAT_VERSION,
        "versions": get_package_versions(),
        "learner": trained.learner.name,
        "settings": settings | {"optimizer": None},
        "shape": spec.shape,
        "input_kind": spec.kind,
        "layout": spec.layout and [dataclasses.astuple(leaf) for leaf in spec.layout],
        "value_size": spec.value_size,
        "network_input_shape": trained.network_input_shape,
        "weights_hash": pretrained and pretrained.weights_hash,
    }
    leaves = jax.tree.leaves_with_path(StoredModel(*trained.state.model))
    arrays: dict[str, Any] = {
        **{_format_key_path(path): leaf for path, leaf in leaves},
        **_add_prefix(_SCALER_PREFIX, trained.transform.scaler or {}),
        **_add_prefix(_HEAD_PREFIX, trained.state.head_state),
        **(extra_arrays or {}),
        "description": json.dumps(description),
    }
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def _migrate_description(description: dict[str, Any]) -> dict[str, Any]:
    """Converts a description of format 1 to the current format."""
    if description["format"] > 1:
        return description
    return description | {
        "settings": FORMAT_1_IMPLIED_SETTINGS | description["settings"],
        "input_kind": "features" if len(description["shape"]) == 1 else "image",
        "layout": None,
        "value_size": None,
        "network_input_shape": description["shape"],
        "weights_hash": None,
    }


def read_model_file(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the description and the arrays of a model file, or of a directory's `model.npz`."""
    path = Path(path)
    is_directory = path.suffix != ".npz" if is_gcs_path(path) else path.is_dir()
    path = get_local_path(path / MODEL_FILE if is_directory else path)
    if not path.exists():
        raise UserError(f"{path} does not exist. Pass the output directory of a finished run.")
    arrays = load_arrays(path)
    try:
        description = json.loads(str(arrays.pop("description")))
        stored_version = description["format"]
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a model that iwml_jax saved.") from error
    check_format_version(path, stored_version)
    return _migrate_description(description), arrays


def _decode_input_spec(description: Mapping[str, Any]) -> InputSpec:
    layout = description["layout"] and tuple(
        PackedLeaf(tuple(path), tuple(shape), dtype) for path, shape, dtype in description["layout"]
    )
    shape = tuple(description["shape"])
    return InputSpec(description["input_kind"], shape, layout, description["value_size"])


def _decode_arrays(template: Model, arrays: Mapping[str, np.ndarray]) -> Model:
    def get_array(key_path: Any, expected: jax.ShapeDtypeStruct) -> np.ndarray:
        name = _format_key_path(key_path)
        if name not in arrays or arrays[name].shape != expected.shape:
            raise UserError(
                f"The model has no array {name} of shape {expected.shape}. Load it with the "
                "backbone and learner that it was trained with."
            )
        return arrays[name]

    return Model(*jax.tree.map_with_path(get_array, StoredModel(*template)))


def decode_model(
    description: Mapping[str, Any], arrays: Mapping[str, np.ndarray], **components: Any
) -> TrainedModel:
    """Rebuilds a model from the outputs of `read_model_file`.

    Args:
      description: the description.
      arrays: the arrays.
      **components: any `backbone`, `learner` or `head` that is not registered.
    """
    components = {kind: value for kind, value in components.items() if value is not None}
    learner = LEARNERS.resolve(components.pop("learner", description["learner"]))
    config = RunConfig(**description["settings"] | components)
    try:
        config.validate_names([learner])
    except UserError as error:
        raise UserError(f"The model was written by a newer version of iwml_jax. {error}") from error
    learner = config.configure(learner)
    extractor = convert_to_backbone(config.backbone.value).load_extractor()
    pretrained = _load_pretrained_model(config)
    if pretrained and pretrained.weights_hash != description["weights_hash"]:
        raise UserError(
            f"The weights of {pretrained.name} have the SHA-256 {pretrained.weights_hash}, but the "
            f"model was trained with {description['weights_hash']}. Restore those weights, or "
            "train again."
        )
    input_spec = _decode_input_spec(description)
    network_input_shape = tuple(description["network_input_shape"])
    built_learner = build_learner(learner.value, config, input_spec)
    example_inputs = np.zeros((2, *network_input_shape), np.float32)
    template = jax.eval_shape(
        lambda: init_state(jax.random.key(0), built_learner, _NO_OPTIMIZER, example_inputs).model
    )
    return TrainedModel(
        config=config,
        learner=learner,
        input_spec=input_spec,
        transform=FeatureTransform(extractor, select_prefix(_SCALER_PREFIX, arrays) or None),
        network_input_shape=network_input_shape,
        state=PredictorState(_decode_arrays(template, arrays), select_prefix(_HEAD_PREFIX, arrays)),
    )
