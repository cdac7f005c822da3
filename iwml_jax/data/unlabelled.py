"""Target inputs without their labels."""

from typing import NamedTuple

import jax
import numpy as np

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.episodes import create_class_table, sample_task_blocks


class UnlabelledSet(NamedTuple):
    """Distinct inputs, optionally grouped into tasks."""

    inputs: np.ndarray
    tasks: np.ndarray | None = None  # [tasks, items] row indices, or None for ungrouped inputs


def sample_unlabelled_tasks(
    key: jax.Array, classes: ClassDataset, count: int, ways: int, items: int
) -> UnlabelledSet:
    """Samples tasks and drops their labels. Rows are shuffled, so their order leaks no label."""
    task_key, order_key = jax.random.split(key)
    rows = sample_task_blocks(task_key, create_class_table(classes), count, ways, items)
    unique_rows, unique_indices = np.unique(rows.ravel(), return_inverse=True)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(order_key)))
    order = rng.permutation(len(unique_rows))
    tasks = np.argsort(order)[unique_indices].reshape(count, -1)
    return UnlabelledSet(np.asarray(classes.inputs[unique_rows[order]]), np.sort(tasks, axis=1))
