"""The keys of every stored file. They are a compatibility contract, not Python identifiers.

A released key never changes. `tests/test_formats.py` opens files of each released format.
Parameter paths are the explicit `name=` arguments of the Flax modules.
"""

from importlib.metadata import version
from typing import Any, NamedTuple

from iwml_jax.errors import UserError

FORMAT_VERSION = 2

# The settings of format 1. Each is a key of `settings.json`, of `run.json`, and of `settings` in
# results and models, and is also a flag.
FORMAT_1_SETTINGS = (
    *("ways", "queries", "test_queries", "image_size", "split", "unlabelled_classes"),
    *("backbone", "filters", "widths", "precision", "scale_logits"),
    *("inner_steps", "test_inner_steps", "inner_learning_rate", "transductive"),
    *("steps", "learning_rate", "schedule", "augment", "batching", "tasks_per_step"),
    *("micro_batch", "pool_classes", "pool_queries", "pool_tasks"),
    *("target_tasks", "flat_target", "target_classes", "estimator", "spend", "temper"),
    *("self_supervised", "target_statistics", "weighted_validation"),
    *("encoder_share", "paper_encoder_share", "references", "wml_tasks", "wml_candidates"),
    *("atu_filters", "atu_pretraining_steps", "atu_cosine_gradient"),
    *("generator_threshold", "uncertainty", "initialisations"),
    *("validation_tasks", "validate_every", "patience", "test_tasks"),
)
# Settings that format 2 added, with the values that reproduce format 1.
FORMAT_1_IMPLIED_SETTINGS = {
    "atu_adapt": "all",
    "atu_decoder": "relu",
    "classification_share": 0.0,
    "global_pooling": "none",
    "head": "learner",
    "optimizer": None,
    "paper_bandwidth": "signed",
    "scale_features": False,
    "weight_decay": 0.0,
}

# Keys of `diagnosis` in a result, apart from `gained`, `lost` and `shifted_if_class_count`.
DIAGNOSIS_KEYS = (
    *("distance", "p_value", "chance", "residual", "test_distance"),
    *("shifted", "covered", "representative"),
)
# The parts of a split, in the order in which `data_fingerprint` hashes them. Each also has the key
# `PART_class_names`.
SPLIT_PARTS = ("train", "validation", "unlabelled", "test")
# Columns of `table.csv`, in order. New columns are appended.
TABLE_COLUMNS = ("method", "column", "mean", "standard_error", "best", "seeds", "train_seconds")


class StoredModel(NamedTuple):
    """A model in a checkpoint. The fields are also the path prefixes of arrays in `model.npz`."""

    params: Any
    statistics: Any
    kept: Any  # the state of the learner's hooks


class StoredTrainState(NamedTuple):
    """A training state in a checkpoint."""

    model: StoredModel
    optimizer: Any
    step: Any


class StoredLoopState(NamedTuple):
    """The `progress` tree of a checkpoint. Its `digest` hashes the leaves in this field order."""

    state: StoredTrainState
    best: StoredModel
    best_score: Any
    best_step: Any
    stale: Any
    seconds: Any
    history: Any


def get_package_versions() -> dict[str, str]:
    """Returns the versions of the packages that determine a result."""
    return {name: version(name) for name in ("iwml_jax", "jax", "flax", "optax")}


def check_format_version(path: object, stored_version: object) -> None:
    """Raises `UserError` unless the file at `path` has a format that this version can read."""
    if type(stored_version) is not int or stored_version < 1:
        raise UserError(f"iwml_jax did not write {path}. Move it, or choose another path.")
    if stored_version > FORMAT_VERSION:
        raise UserError(
            f"{path} was written by a newer version of iwml_jax (format {stored_version}). "
            "Upgrade iwml_jax."
        )
