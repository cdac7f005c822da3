"""5-way classification on tieredImageNet, with 40 of its test classes as the unlabelled data."""

import numpy as np

from iwml_jax.cli.experiment import Experiment, ExperimentFlags, create_split_loader, main
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.data.splits import Split, reassign_test_classes
from iwml_jax.datasets import imagenet
from iwml_jax.runs.config import RunConfig

from .common import IWML_PAPER_SETTINGS, load_imagenet_subset


def _load_split(
    flags: ExperimentFlags, config: RunConfig, preprocessing: Preprocessing, seed: int
) -> Split:
    split = imagenet.create_published_split(load_imagenet_subset("tiered", flags, preprocessing))
    if config.data.split == "standard":
        return split
    return reassign_test_classes(split, np.random.default_rng(seed), config.data.unlabelled_classes)


EXPERIMENT = Experiment(
    name="tiered_imagenet",
    description=__doc__,
    load_problem=create_split_loader(_load_split),
    quick={"steps": 2000},
    paper=IWML_PAPER_SETTINGS | {"image_size": 84, "queries": 15},
)

if __name__ == "__main__":
    main(EXPERIMENT)
