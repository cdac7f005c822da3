"""The experiments that train from scratch on miniImageNet, and test in another domain."""

import functools

from iwml_jax.cli.experiment import Experiment, ExperimentFlags, create_split_loader
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.data.splits import Split
from iwml_jax.datasets import imagenet
from iwml_jax.errors import UserError
from iwml_jax.runs.config import RunConfig

from .common import IWML_PAPER_SETTINGS
from .cross_domain_data import load_images


def _load_split(
    target_name: str, flags: ExperimentFlags, _: RunConfig, preprocessing: Preprocessing, _seed: int
) -> Split:
    if flags.data is None:
        raise UserError(f"This experiment needs `data`, with miniImageNet and {target_name} in it.")
    unlabelled = load_images(flags.data, f"{target_name}/unlabelled", preprocessing)
    test = load_images(flags.data, f"{target_name}/evaluation", preprocessing)
    photos = imagenet.load(flags.data / "miniImageNet", preprocessing)
    source = imagenet.create_published_split(photos)
    return Split(source.train, source.validation, unlabelled, test)


def create_transfer_experiment(name: str, description: str, target_name: str) -> Experiment:
    """Creates the experiment for a target of `cross_domain_data.IMAGE_SETS`."""
    load_split = functools.partial(_load_split, target_name)
    return Experiment(
        name=name,
        description=description,
        load_problem=create_split_loader(load_split, uses_full_target=True),
        quick={},
        paper=IWML_PAPER_SETTINGS | {"image_size": 84, "queries": 15},
        methods=("protonet", "iwml"),
    )
