"""5-way classification on miniImageNet, under the IWML paper's task shift."""

from iwml_jax.cli.experiment import Experiment, ExperimentFlags, create_split_loader, main
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.data.splits import Split
from iwml_jax.datasets import imagenet
from iwml_jax.datasets.paper_shift import create_paper_split
from iwml_jax.runs.config import RunConfig

from .common import IWML_PAPER_SETTINGS, load_imagenet_subset


def _load_split(
    flags: ExperimentFlags, config: RunConfig, preprocessing: Preprocessing, seed: int
) -> Split:
    classes = load_imagenet_subset("mini", flags, preprocessing)
    if config.data.split == "standard":
        return imagenet.create_published_split(classes)
    split, _ = create_paper_split(classes, seed, config.task.ways, min_cluster_size=15)
    return split


EXPERIMENT = Experiment(
    name="mini_imagenet",
    description=__doc__,
    load_problem=create_split_loader(_load_split),
    quick={"steps": 2000},
    paper=IWML_PAPER_SETTINGS | {"image_size": 84, "queries": 15},
)

if __name__ == "__main__":
    main(EXPERIMENT)
