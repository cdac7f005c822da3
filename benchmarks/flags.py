"""The flags of the benchmarks."""

import dataclasses
from pathlib import Path
from typing import Literal, get_args

from iwml_jax.options import Options, option

Part = Literal["steps", "accuracy", "features", "predict", "weights", "commands", "sinusoid", "gpu"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchmarkFlags(Options):
    """Times iwml_jax and its references in turn. Run nothing else meanwhile."""

    parts: tuple[Part, ...] = option(get_args(Part)[:-1], "The parts to run.")
    data: Path | None = option(None, "The miniImageNet directory, which some rows need.")
    omniglot: Path | None = option(None, "The Omniglot directory, which some rows need.")
    images: Path | None = option(None, "Class directories of images, which predict needs.")
    high_accuracy: bool = option(False, "Add the higher thresholds, which take hours on a CPU.")
