"""The uncertainty paper's classification, on miniImageNet's or tieredImageNet's standard split."""

from iwml_jax.cli.experiment import Experiment, ExperimentFlags, create_split_loader, main
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.data.splits import Split
from iwml_jax.datasets import imagenet
from iwml_jax.errors import UserError
from iwml_jax.runs.config import RunConfig

from .common import load_imagenet_subset


def _load_split(
    flags: ExperimentFlags, config: RunConfig, preprocessing: Preprocessing, seed: int
) -> Split:
    if config.data.split != "standard":
        raise UserError("This experiment has only the standard `split`.")
    return imagenet.create_published_split(load_imagenet_subset("mini", flags, preprocessing))


_QUICK_SETTINGS = {"split": "standard", "transductive": True, "steps": 800}
# The paper's settings, and MAML's where it gives none. MAML's α of 0.01 is for 5 × the mean loss.
_PAPER_SETTINGS = _QUICK_SETTINGS | {
    "queries": 15,
    "image_size": 84,
    "inner_steps": 5,
    "test_inner_steps": 10,
    "inner_learning_rate": 0.05,
    "steps": 60_000,
    "learning_rate": 1e-3,
    "schedule": "constant",
    "augment": 0.0,
    "batching": "separate",
    "validation_tasks": 600,
    "validate_every": 1000,
    "patience": 0,
    "test_tasks": 10_000,
}
EXPERIMENT = Experiment(
    name="uncertainty",
    description=__doc__,
    load_problem=create_split_loader(_load_split),
    quick=_QUICK_SETTINGS,
    paper=_PAPER_SETTINGS,
    methods=("maml", "maml-generator", "maml-uncertainty"),
)

if __name__ == "__main__":
    main(EXPERIMENT)
