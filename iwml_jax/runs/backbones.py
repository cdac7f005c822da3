"""The backbones that a run can use, and their registry."""

import abc
import dataclasses
import functools
import os
from typing import Any, ClassVar, Literal, TypeGuard

import flax.linen as nn

from iwml_jax.data.feature_scaling import normalize_rows
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.errors import UserError
from iwml_jax.models.adapter import Adapter
from iwml_jax.models.backbones import MLP, Conv4, ResNet12
from iwml_jax.models.linen import linen_network
from iwml_jax.models.network import Network, function_network
from iwml_jax.models.nnx import nnx_network
from iwml_jax.models.pretrained.finetuning import create_finetuning_network
from iwml_jax.models.pretrained.loading import REPOSITORIES, is_pretrained_name, load_pretrained
from iwml_jax.models.pretrained.model import PretrainedModel
from iwml_jax.options import Options, option
from iwml_jax.runs.components import Component, Registry

AUTO = "auto"
DEFAULT_PRETRAINED = "dinov2-small"
ADAPTER_SETTINGS = {
    "head": "adapted",
    "steps": 300,
    "learning_rate": 5e-4,
    "schedule": "constant",
    "weight_decay": 1.0,
    "pool_classes": 32,
    "pool_ways": 32,
    "pool_tasks": 1,
    "scale_logits": False,
    "encoder_share": 0.0,
    "validate_every": 300,
}
_FINETUNING_SETTINGS = ADAPTER_SETTINGS | {
    "steps": 100,
    "learning_rate": 1e-4,
    "schedule": "cosine",
    "weight_decay": 0.0,
    "pool_queries": 1,
    "augment": 0.0,
    "self_supervised": 0.5,
    "validate_every": 100,
}
_MIN_CONVOLUTION_IMAGE_SIZE = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backbone(Options, abc.ABC):
    """Base class of backbones. A subclass is a frozen dataclass whose fields are its options."""

    # Whether the network is useful without training on a source.
    is_pretrained: ClassVar[bool] = False
    # If the same parameters take images of any size, the smallest such size.
    min_image_size: ClassVar[int | None] = None

    @abc.abstractmethod
    def create_network(self) -> Network:
        """Creates the trainable network."""

    @property
    def is_trainable(self) -> bool:
        """Whether a run trains the network."""
        return True

    @property
    def scales_features(self) -> bool:
        """Whether feature vectors are robustly scaled before they reach the network."""
        return False

    def get_default_settings(self) -> dict[str, Any]:
        """Returns the settings whose defaults differ for this backbone."""
        return {}

    def get_preprocessing(self, image_size: int, channels: int) -> Preprocessing:
        """Returns how to decode images for this backbone."""
        return Preprocessing(image_size, channels)

    def load_extractor(self) -> PretrainedModel | None:
        """Returns the frozen model that converts images to the network's inputs, if any."""
        return None

    def validate(self, input_kind: str, image_size: int) -> None:
        """Raises `UserError` unless the backbone accepts inputs of this `InputSpec.kind`."""


def _require_images(input_kind: str) -> None:
    if input_kind != "image":
        raise UserError(f"This `backbone` takes images, not {input_kind} inputs. Try mlp.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ConvolutionalBackbone(Backbone):
    min_image_size = _MIN_CONVOLUTION_IMAGE_SIZE

    filters: int = option(
        32, "Filters in each block of conv4, or the first of resnet12.", minimum=1
    )
    precision: Literal["float32", "bfloat16"] = option(
        "float32", "Precision of convolutions. Parameters, statistics and losses are float32."
    )

    def validate(self, input_kind: str, image_size: int) -> None:
        _require_images(input_kind)
        if image_size < _MIN_CONVOLUTION_IMAGE_SIZE:
            raise UserError(
                f"This `backbone` needs an `image_size` of {_MIN_CONVOLUTION_IMAGE_SIZE} or more, "
                f"not {image_size}."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conv4Backbone(_ConvolutionalBackbone):
    """`Conv4`, trained from scratch."""

    global_pooling: Literal["none", "average"] = option(
        "none", "Whether conv4 averages its last block's output over the positions."
    )

    def create_network(self) -> Network:
        """See `Backbone`."""
        return linen_network(Conv4(self.filters, self.precision, self.global_pooling))


class ResNet12Backbone(_ConvolutionalBackbone):
    """`ResNet12`, trained from scratch."""

    def create_network(self) -> Network:
        """See `Backbone`."""
        return linen_network(ResNet12(self.filters, self.precision))


@dataclasses.dataclass(frozen=True, kw_only=True)
class MlpBackbone(Backbone):
    """`MLP`, trained from scratch."""

    widths: tuple[int, ...] = option((256, 128, 64), "Layer widths of mlp.", minimum=1)
    scale_features: bool = option(True, "Put feature columns on one scale before mlp.")

    def create_network(self) -> Network:
        """See `Backbone`."""
        return linen_network(MLP(self.widths))

    @property
    def scales_features(self) -> bool:
        """See `Backbone`."""
        return self.scale_features


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdapterBackbone(Backbone):
    """A linear adapter on feature vectors, which starts as the identity."""

    is_pretrained = True

    adapter: Literal["auto", "always", "never"] = option(
        "auto", "Train an adapter on frozen features. With auto, validation decides."
    )

    def create_network(self) -> Network:
        """See `Backbone`."""
        if self.is_trainable:
            return linen_network(Adapter())
        return function_network(lambda *_: {}, lambda _, features: normalize_rows(features))

    @property
    def is_trainable(self) -> bool:
        """See `Backbone`."""
        return self.adapter != "never"

    @property
    def scales_features(self) -> bool:
        """See `Backbone`."""
        return True

    def get_default_settings(self) -> dict[str, Any]:
        """See `Backbone`."""
        return ADAPTER_SETTINGS

    def validate(self, input_kind: str, image_size: int) -> None:
        """See `Backbone`."""
        if input_kind != "features":
            raise UserError(
                f"The `backbone` adapter takes feature vectors, not {input_kind} inputs."
            )


@functools.lru_cache(maxsize=2)
def _intern_model(model: PretrainedModel) -> PretrainedModel:
    """Returns an earlier equal instance if there is one, so that its weights are read once."""
    return model


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedBackbone(AdapterBackbone):
    """A pretrained model: frozen and followed by an adapter, or with its last blocks trained."""

    name: str
    max_source_images: int = option(
        8000, "Approximate number of source images that a pretrained backbone embeds.", minimum=1
    )
    finetune_blocks: int = option(
        0, "Train this many last blocks of a pretrained backbone, instead of an adapter.", minimum=0
    )

    def load_model(self) -> PretrainedModel:
        """Returns the pretrained model."""
        return _intern_model(load_pretrained(self.name))

    def create_network(self) -> Network:
        """See `Backbone`."""
        if not self.finetune_blocks:
            return super().create_network()
        model = self.load_model()
        if self.finetune_blocks > model.block_count:
            raise UserError(
                f"`finetune_blocks` is {self.finetune_blocks}, but {self.name} has "
                f"{model.block_count} blocks."
            )
        return create_finetuning_network(model, self.finetune_blocks)

    @property
    def is_trainable(self) -> bool:
        """See `Backbone`."""
        return self.finetune_blocks > 0 or super().is_trainable

    def get_default_settings(self) -> dict[str, Any]:
        """See `Backbone`."""
        settings = _FINETUNING_SETTINGS if self.finetune_blocks else ADAPTER_SETTINGS
        return settings | {"image_size": self.load_model().preprocessing.image_size}

    def get_preprocessing(self, image_size: int, channels: int) -> Preprocessing:
        """See `Backbone`."""
        preprocessing = load_pretrained(self.name, image_size).preprocessing
        return dataclasses.replace(preprocessing, channels=channels)

    def load_extractor(self) -> PretrainedModel | None:
        """See `Backbone`. In fine-tuning there is none, because the network takes the images."""
        return None if self.finetune_blocks else self.load_model()

    def validate(self, input_kind: str, image_size: int) -> None:
        """See `Backbone`."""
        _require_images(input_kind)


def is_finetuned(backbone: object) -> TypeGuard[PretrainedBackbone]:
    """Returns whether `backbone` is a pretrained model whose last blocks a run trains."""
    return isinstance(backbone, PretrainedBackbone) and backbone.finetune_blocks > 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModuleBackbone(Backbone):
    """A user's Linen module or `Network`, which receives its inputs unchanged."""

    is_pretrained = True

    module: nn.Module | Network

    def create_network(self) -> Network:
        """See `Backbone`."""
        return self.module if isinstance(self.module, Network) else linen_network(self.module)


type BackboneLike = Backbone | nn.Module | Network


def _convert_backbone(value: Any) -> BackboneLike:
    if isinstance(value, Backbone | nn.Module | Network):
        return value
    from flax import nnx

    if not isinstance(value, nnx.Module):
        raise UserError(
            "`backbone` must be a name, a Linen or NNX module instance, an iwml.Network or an "
            f"iwml.Backbone, not {value!r}."
        )
    return nnx_network(value)  # This copies the module's current state.


def convert_to_backbone(value: BackboneLike) -> Backbone:
    """Wraps a Linen module or a `Network`, and returns a `Backbone` unchanged."""
    return value if isinstance(value, Backbone) else ModuleBackbone(module=value)


BACKBONES = Registry("backbone", _convert_backbone)
BACKBONES.register("conv4", Conv4Backbone())
BACKBONES.register("resnet12", ResNet12Backbone())
BACKBONES.register("mlp", MlpBackbone())
BACKBONES.register("adapter", AdapterBackbone())
for _name in REPOSITORIES:
    BACKBONES.register(_name, PretrainedBackbone(name=_name))


def resolve_backbone(reference: Any) -> Component[BackboneLike]:
    """Resolves a registered name, `hf:ID`, a checkpoint directory or an object."""
    is_name = isinstance(reference, str | os.PathLike)
    if is_name and reference not in BACKBONES and is_pretrained_name(reference):
        name = os.fspath(reference)
        name = name if name.startswith("hf:") else os.path.abspath(os.path.expanduser(name))
        return Component(name, PretrainedBackbone(name=name))
    return BACKBONES.resolve(os.fspath(reference) if is_name else reference)


def register_backbone(name: str, backbone: Any) -> None:
    """Makes a backbone available as the setting `backbone=name`.

    Args:
      name: the name that flags and saved models use.
      backbone: a Linen or NNX module instance, a `Network`, or a `Backbone`. The fields of a Linen
        module or a `Backbone` become settings.
    """
    BACKBONES.register(name, backbone)
