"""Evaluates a trained classifier on random tasks."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.datasets.loading import ManifestColumns, check_input_shape
from iwml_jax.evaluation.calibration import compute_probabilities, compute_reliability
from iwml_jax.evaluation.cross_validation import create_folds, cross_validate
from iwml_jax.evaluation.intervals import TaskOutcomes
from iwml_jax.evaluation.metrics import compute_task_logits, find_correct_queries
from iwml_jax.parallel.sharding import create_mesh
from iwml_jax.runs.trained_model import TrainedModel
from iwml_jax.runs.user_data import load_test_classes
from iwml_jax.training.class_source import ClassTaskSource
from iwml_jax.training.task_source import TaskShape

_MAX_CALIBRATED_TASKS = 200
_MAX_CONFUSION_CLASSES = 40


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskPredictions:
    """A model's logits for tasks of a test set.

    Attributes:
      trained: the model.
      dataset: the test set, as network inputs.
      logits: `[tasks, ways, queries, ways]`.
      outcomes: the tasks, and whether each query is correct.
    """

    trained: TrainedModel
    dataset: ClassDataset
    logits: np.ndarray
    outcomes: TaskOutcomes


def predict_tasks(
    trained: TrainedModel, dataset: ClassDataset, task_rows: np.ndarray, shots: int, mesh: Mesh
) -> TaskPredictions:
    """Predicts `[tasks, ways, shots + queries]` rows of a data set of network inputs."""
    predictor = trained.create_predictor(task_rows.shape[1])
    logits = compute_task_logits(predictor, trained.state, dataset.inputs, task_rows, shots, mesh)
    classes = np.searchsorted(dataset.starts, task_rows[..., 0], "right") - 1
    outcomes = TaskOutcomes(rows=task_rows, classes=classes, values=find_correct_queries(logits))
    return TaskPredictions(trained=trained, dataset=dataset, logits=logits, outcomes=outcomes)


def _count_confusions(predictions: TaskPredictions) -> dict[str, np.ndarray]:
    """Returns the fraction of each class's queries that goes to each of the least accurate ones."""
    classes = predictions.outcomes.classes
    predicted = np.take_along_axis(classes[:, None], predictions.logits.argmax(3), axis=2)
    actual = np.broadcast_to(classes[..., None], predicted.shape)
    query_counts = np.bincount(actual.ravel())
    tested = np.flatnonzero(query_counts)
    correct_counts = np.bincount(actual.ravel(), predictions.outcomes.values.ravel())
    order = np.argsort(correct_counts[tested] / query_counts[tested])
    displayed = np.sort(tested[order[:_MAX_CONFUSION_CLASSES]])
    counts = [
        np.bincount(predicted[actual == label], minlength=len(query_counts))[displayed]
        for label in displayed
    ]
    return {
        "confusion": np.array(counts) / query_counts[displayed, None],
        "confusion_names": np.array(predictions.dataset.names)[displayed],
        "confusion_class_count": np.array(len(tested)),
    }


def _calibrate_tasks(predictions: TaskPredictions, mesh: Mesh) -> np.ndarray:
    """Returns the first tasks' probabilities, each calibrated on its support as `fit` does."""
    logits = predictions.logits[:_MAX_CALIBRATED_TASKS]
    _, ways, query_count, _ = logits.shape
    support_rows = predictions.outcomes.rows[: len(logits), :, :-query_count]
    labels = np.arange(ways).repeat(support_rows.shape[2])
    predictor = predictions.trained.create_predictor(ways)
    state = jax.device_get(predictions.trained.state)
    distinct_rows, indices = np.unique(support_rows, return_inverse=True)
    all_items = predictor.encode_items(state, predictions.dataset.inputs, distinct_rows, mesh)
    probabilities = []
    for task_indices, task_logits in zip(indices, logits, strict=True):
        items = all_items[task_indices.ravel()]
        validation = cross_validate(predictor, state, items, labels, create_folds(items, labels))
        probabilities.append(compute_probabilities(task_logits, validation.logit_scale))
    return np.stack(probabilities)


def create_prediction_arrays(predictions: TaskPredictions, mesh: Mesh) -> dict[str, np.ndarray]:
    """Returns the arrays of the report's confusion matrix and reliability plot."""
    confidences = _calibrate_tasks(predictions, mesh).max(3)
    is_correct = predictions.outcomes.values[: len(confidences)]
    reliability = compute_reliability(confidences.ravel(), is_correct.ravel())
    return _count_confusions(predictions) | {"reliability": np.stack(reliability)}


def evaluate_on_tasks(
    trained: TrainedModel,
    data: Any,
    shape: TaskShape,
    task_count: int,
    seed: int,
    columns: ManifestColumns,
) -> TaskOutcomes:
    """Samples `task_count` tasks from the labelled `data`, and returns their outcomes."""
    trained.create_predictor(shape.ways)  # An unsupported `ways` raises before any data is read.
    classes = load_test_classes(
        [data], trained.preprocessing, shape.ways, shape.items_per_class, columns, "data"
    )
    check_input_shape("`data`", classes.inputs.shape, (0, *trained.input_spec.shape))
    mesh = create_mesh()
    dataset = dataclasses.replace(classes, inputs=trained.transform.apply(classes.inputs, mesh))
    task_rows = ClassTaskSource(dataset).sample_task_rows(jax.random.key(seed), task_count, shape)
    return predict_tasks(trained, dataset, task_rows, shape.shots, mesh).outcomes
