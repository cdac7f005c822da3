"""Loads a pretrained backbone by name."""

import functools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.errors import UserError
from iwml_jax.models.pretrained import checkpoint
from iwml_jax.models.pretrained.model import Architecture, Encoder, PretrainedModel
from iwml_jax.models.pretrained.resnet import ResNet
from iwml_jax.models.pretrained.vision_transformer import VisionTransformer

REPOSITORIES = {"dinov2-small": "facebook/dinov2-small", "resnet18": "timm/resnet18.a1_in1k"}
_HUB_PREFIX = "hf:"
# DINOv2 was trained on small crops too, and costs a quarter as much at 112 pixels as at 224.
_DINOV2_IMAGE_SIZE = 112
_RESNET_IMAGE_SIZE = 224
_TIMM_RESNET_PATTERN = r"resnet\d+|wide_resnet\d+_2"
# By model type, the configuration options that are implemented for one value only.
_REQUIRED_OPTIONS: dict[str, dict[str, Any]] = {
    "dinov2": {"num_channels": 3, "hidden_act": "gelu", "use_swiglu_ffn": False},
    "vit": {"num_channels": 3, "hidden_act": "gelu"},
    "resnet": {
        "num_channels": 3,
        "hidden_act": "relu",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    },
    "timm_resnet": {"model_args": {}},
}


def is_pretrained_name(name: str | os.PathLike[str]) -> bool:
    """Returns whether `name` is a key of `REPOSITORIES`, `hf:ID` or a checkpoint directory.

    >>> is_pretrained_name("hf:microsoft/resnet-50"), is_pretrained_name("conv4")
    (True, False)
    """
    config_path = os.path.join(os.path.expanduser(name), checkpoint.CONFIG_FILE)
    return _get_repository(name) is not None or os.path.isfile(config_path)


def load_pretrained(name: str | os.PathLike[str], image_size: int | None = None) -> PretrainedModel:
    """Loads a DINOv2, ViT or ResNet backbone. Its parameters are read on first use.

    Args:
      name: "dinov2-small", "resnet18", "hf:" and a Hugging Face repository ID, or a directory with
        the files of such a repository.
      image_size: the input height and width, rounded to a multiple of a transformer's patch size.
        The default is 112 for DINOv2, the training size for ViT, and 224 for ResNet.

    Raises:
      WeightsUnavailableError: if the files are not cached and cannot be downloaded.
      UserError: if there is no such checkpoint, or its architecture is unsupported.
    """
    if image_size is not None and image_size < 1:
        raise UserError(f"`image_size` must be positive, but is {image_size}.")
    name, get_file = _resolve_name(name)
    config = _read_json(get_file(checkpoint.CONFIG_FILE))
    model_type = _get_model_type(name, config)
    weights_path = get_file(checkpoint.WEIGHTS_FILE)
    shapes = checkpoint.read_tensor_shapes(weights_path)  # This also detects a truncated file.
    architecture: Architecture
    if model_type in ("dinov2", "vit"):
        architecture = VisionTransformer.from_config(config)
        default_size = _DINOV2_IMAGE_SIZE if model_type == "dinov2" else config["image_size"]
        patch_count = max(1, round((image_size or default_size) / architecture.patch_size))
        image_size = patch_count * architecture.patch_size
    else:
        layout = "timm" if model_type == "timm_resnet" else "transformers"
        architecture = ResNet.from_shapes(layout, shapes)
        image_size = image_size or _RESNET_IMAGE_SIZE
    if model_type == "timm_resnet":
        mean = config["pretrained_cfg"]["mean"]
        std = config["pretrained_cfg"]["std"]
    else:
        processor_config = _read_json(get_file(checkpoint.PROCESSOR_FILE))
        is_normalized = processor_config.get("do_normalize", True)
        mean = processor_config["image_mean"] if is_normalized else [0.0] * 3
        std = processor_config["image_std"] if is_normalized else [1.0] * 3
    return PretrainedModel(
        name=name,
        weights_path=weights_path,
        weights_hash=checkpoint.compute_weights_hash(weights_path),
        preprocessing=Preprocessing(image_size=image_size, resample="bicubic"),
        apply=Encoder(architecture, tuple(mean), tuple(std)),
    )


def _get_repository(name: str | os.PathLike[str]) -> str | None:
    if not isinstance(name, str):
        return None
    if name.startswith(_HUB_PREFIX):
        return name.removeprefix(_HUB_PREFIX)
    return REPOSITORIES.get(name)


def _resolve_name(name: str | os.PathLike[str]) -> tuple[str, Callable[[str], Path]]:
    """Returns a name valid in any working directory, and a function from filename to path."""
    repository = _get_repository(name)
    if repository is not None:
        return os.fspath(name), functools.partial(checkpoint.fetch_hub_file, repository)
    directory = Path(name).expanduser().resolve()
    if not directory.is_dir():
        raise UserError(
            f"A pretrained `backbone` must be {', '.join(REPOSITORIES)}, {_HUB_PREFIX}ID or a "
            f"checkpoint directory, but is {os.fspath(name)!r}."
        )
    return str(directory), functools.partial(checkpoint.get_local_file, directory)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error


def _get_model_type(name: str, config: dict[str, Any]) -> str:
    """Returns a key of `_REQUIRED_OPTIONS`, or raises `UserError` for an unsupported `config`."""
    model_type = config.get("architecture") or config.get("model_type")
    if re.fullmatch(_TIMM_RESNET_PATTERN, str(model_type)):
        model_type = "timm_resnet"
    if model_type not in _REQUIRED_OPTIONS:
        raise UserError(
            f"`backbone` {name} has the unsupported architecture {model_type!r}. Use a DINOv2, ViT "
            "or ResNet checkpoint from transformers, or a plain or wide ResNet from timm."
        )
    for option, required_value in _REQUIRED_OPTIONS[model_type].items():
        if config.get(option, required_value) != required_value:
            raise UserError(
                f"`backbone` {name} has {option}={config[option]!r}, but only "
                f"{option}={required_value!r} is supported."
            )
    return model_type
