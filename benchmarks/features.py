"""Pretrained features against transformers, at the same size and in float32."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.flags import BenchmarkFlags
from benchmarks.timing import Row, measure_medians
from iwml_jax.evaluation.frozen_features import extract_features
from iwml_jax.models.pretrained.loading import load_pretrained

_IMAGE_COUNT = 32
_PEER_BATCH_SIZES = (4, 16)


def _create_resnet18() -> torch.nn.Module:
    """Creates the architecture with random weights, because ours are in timm's layout."""
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512]
    )
    return transformers.ResNetModel(config)


def _compare_features(name: str, peer: Any) -> Row:
    model = load_pretrained(name)
    size = model.preprocessing.image_size
    images = np.random.default_rng(0).integers(0, 256, (_IMAGE_COUNT, size, size, 3), np.uint8)
    peer = peer.eval().to(memory_format=torch.channels_last)

    @torch.inference_mode()
    def run_peer(batch_size: int) -> object:
        pixels = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
        return [peer(batch).pooler_output for batch in pixels.split(batch_size)]

    times = measure_medians(
        {"iwml_jax": lambda: extract_features(model, images, use_cache=False)}
        | {f"batches of {n}": functools.partial(run_peer, n) for n in _PEER_BATCH_SIZES},
        round_count=3,
    )
    seconds = times.pop("iwml_jax")
    fastest = min(times, key=times.__getitem__)
    workload = f"Features of {_IMAGE_COUNT} images, `{name}` at {size}×{size}"
    return Row(workload, seconds, times[fastest], f"transformers ({fastest})")


def measure_rows(_: BenchmarkFlags) -> Iterator[Row]:
    """Both sides are timed after a warm-up call."""
    load_peer = transformers.AutoModel.from_pretrained
    yield _compare_features("dinov2-small", load_peer("facebook/dinov2-small"))
    yield _compare_features("resnet18", _create_resnet18())
    yield _compare_features("hf:microsoft/resnet-50", load_peer("microsoft/resnet-50"))
