"""20-way classification on Omniglot, under the IWML paper's task shift."""

from iwml_jax.cli.experiment import Experiment, ExperimentFlags, create_split_loader, main
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.data.splits import Split
from iwml_jax.datasets import omniglot
from iwml_jax.datasets.paper_shift import create_paper_split
from iwml_jax.runs.config import RunConfig

from .common import IWML_PAPER_SETTINGS


def _load_split(
    flags: ExperimentFlags, config: RunConfig, preprocessing: Preprocessing, seed: int
) -> Split:
    classes = omniglot.load(flags.data, preprocessing.image_size)
    if config.data.split == "standard":
        return omniglot.create_published_split(classes)
    split, _ = create_paper_split(classes, seed, config.task.ways, min_cluster_size=50)
    return split


_TASKS = {"ways": 20, "image_size": 28}
_QUICK_SETTINGS = {
    "filters": 64,
    "tasks_per_step": 1,
    "pool_classes": 40,
    "pool_queries": 2,
    "inner_learning_rate": 2.0,  # the original MAML's 0.1, for a loss that is 20 × the mean
}
EXPERIMENT = Experiment(
    name="omniglot",
    description=__doc__,
    load_problem=create_split_loader(_load_split),
    quick=_QUICK_SETTINGS | _TASKS,
    paper=IWML_PAPER_SETTINGS | _TASKS,
)

if __name__ == "__main__":
    main(EXPERIMENT)
