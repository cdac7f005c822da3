"""The settings and the data loading that several experiments share."""

from iwml_jax.cli.experiment import ExperimentFlags
from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.datasets import imagenet

# Section 5.3 of the IWML paper. docs/methods.md lists what it leaves unspecified.
IWML_PAPER_SETTINGS = {
    "filters": 64,
    "scale_logits": False,
    "inner_learning_rate": 0.05,
    "steps": 5000,
    "learning_rate": 1e-4,
    "schedule": "constant",
    "augment": 0.0,
    "batching": "separate",
    "tasks_per_step": 50,
    "paper_encoder_share": 0.5,
    "wml_tasks": 30,
    "atu_filters": 32,
    "atu_pretraining_steps": 500,
    "validation_tasks": 30,
}


def load_imagenet_subset(
    name: str, flags: ExperimentFlags, preprocessing: Preprocessing
) -> ClassDataset:
    """Loads the `"mini"` or `"tiered"` subset from the location that the flags give."""
    root = imagenet.download_pickles(name, flags.data) if flags.download else flags.data
    return imagenet.load(root, preprocessing, flags.split_files)
