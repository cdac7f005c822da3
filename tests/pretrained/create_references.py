"""Writes the tiny checkpoints and the reference features in `fixtures/`.

It needs torch, transformers and timm, and does not import iwml_jax:

    python -m tests.pretrained.create_references

The stored files came from torch 2.16.0, transformers 5.27.1 and timm 1.1.0.
"""

import json
import math

import numpy as np
import timm
import torch
import transformers
from safetensors.torch import save_file

from tests.pretrained.images import FIXTURES, TINY_IMAGE_SIZES, generate_images

MEAN = [0.485, 0.456, 0.406]
STD = [0.229, 0.224, 0.225]


@torch.no_grad()
def compute_reference_features(model, images, mean=MEAN, std=STD):
    inputs = torch.tensor((images / 255 - mean) / std, dtype=torch.float32).permute(0, 3, 1, 2)
    if isinstance(model, timm.models.ResNet):
        stages = model.forward_intermediates(inputs, intermediates_only=True)
        parts = [stage.mean((2, 3)) for stage in stages[-2:]]
    elif model.config.model_type == "resnet":
        stages = model(inputs, output_hidden_states=True).hidden_states
        parts = [stage.mean((2, 3)) for stage in stages[-2:]]
    else:
        options = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
        outputs = model(inputs, output_hidden_states=True, **options)
        depth = model.config.num_hidden_layers
        depths = sorted({math.ceil(depth * part / 4) for part in (1, 2, 3)} - {depth})
        tokens = [model.layernorm(outputs.hidden_states[index]) for index in depths]
        tokens.append(outputs.last_hidden_state)
        parts = [tokens[-1][:, 0], *(block[:, 1:].mean(1) for block in tokens)]
    return torch.cat(parts, -1).numpy()


def randomize_weights(model):
    """Replaces the initial zeros and ones, which would hide swapped or omitted tensors."""
    for name, tensor in model.state_dict().items():
        if "running_var" in name or (tensor.ndim == 1 and name.endswith("weight")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.ndim in (2, 4):
            tensor.normal_(0, tensor[0].numel() ** -0.5)
        elif tensor.is_floating_point():
            tensor.normal_(0.1, 0.3)
    return model.eval()


def save_transformers_model(name, config, model_class):
    model = randomize_weights(model_class.from_config(config))
    model.save_pretrained(FIXTURES / name)
    processor_config = json.dumps({"image_mean": MEAN, "image_std": STD})
    (FIXTURES / name / "preprocessor_config.json").write_text(processor_config)
    return model.base_model


def save_timm_model(name):
    arguments = {"layers": (1, 2, 1, 1), "channels": (4, 4, 6, 6), "num_classes": 2}
    model = timm.create_model("resnet18", **arguments)
    # The stem has 64 channels regardless of `channels`. Four keep the file small.
    model.conv1 = torch.nn.Conv2d(3, 4, 7, stride=2, padding=3, bias=False)
    model.bn1 = torch.nn.BatchNorm2d(4)
    model.layer1[0] = timm.models.resnet.BasicBlock(4, 4)
    randomize_weights(model)
    config = {"architecture": "resnet18", "pretrained_cfg": {"mean": MEAN, "std": STD}}
    (FIXTURES / name).mkdir(exist_ok=True)
    (FIXTURES / name / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), FIXTURES / name / "model.safetensors")
    return model


def main():
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "num_attention_heads": 2, "patch_size": 4, "image_size": 16}
    dinov2 = transformers.Dinov2Config(num_hidden_layers=5, mlp_ratio=2, **shape)
    vit = transformers.ViTConfig(num_hidden_layers=2, intermediate_size=16, **shape)
    resnet = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16, 16], depths=[1, 2, 1])
    classifier_class = transformers.AutoModelForImageClassification
    models = {
        "dinov2": save_transformers_model("dinov2", dinov2, transformers.AutoModel),
        "vit": save_transformers_model("vit", vit, classifier_class),
        "resnet": save_transformers_model("resnet", resnet, classifier_class),
        "timm_resnet": save_timm_model("timm_resnet"),
    }
    references = {
        f"{name}_{size}": compute_reference_features(model, generate_images(2, size))
        for name, model in models.items()
        for size in TINY_IMAGE_SIZES
    }
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    references["dinov2-small_112"] = compute_reference_features(model, generate_images(1, 112))
    np.savez(FIXTURES / "reference_features.npz", **references)


if __name__ == "__main__":
    main()
