"""Fits a trained model to a support set."""

from typing import Any

import numpy as np

from iwml_jax.data.feature_scaling import sample_rows
from iwml_jax.datasets.readers.arrays import convert_labels
from iwml_jax.errors import UserError
from iwml_jax.evaluation.cross_validation import CrossValidation, create_folds, cross_validate
from iwml_jax.evaluation.novelty import (
    compute_class_centroids,
    compute_held_out_scores,
    compute_novelty_scores,
)
from iwml_jax.runs.fitted_classifier import FittedClassifier, FittedState
from iwml_jax.runs.item_encoder import EncodedItems, ItemEncoder
from iwml_jax.runs.trained_model import TrainedModel

_MAX_TARGET_ITEMS = 1000


def index_labels(labels: Any, item_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Validates a support's labels, and returns the sorted classes and `[n]` class indices."""
    convert_labels("`support`", labels, item_count)
    values = np.array(np.asarray(labels).tolist())  # A stored array cannot have the object dtype.
    is_one_hot = values.size != item_count
    classes, indices = np.unique(
        values.argmax(1) if is_one_hot else values.ravel(), return_inverse=True
    )
    if len(classes) < 2:
        raise UserError(f"`support` has only one class, {classes[0]}. Add another.")
    return classes, indices


def fit_encoded(
    encoder: ItemEncoder,
    support: EncodedItems,
    classes: np.ndarray,
    labels: np.ndarray,
    target: EncodedItems | None = None,
) -> tuple[FittedClassifier, CrossValidation]:
    """Fits encoded support items, whose `[n]` labels are indices of `classes`."""
    folds = create_folds(support.features, labels)
    validation = cross_validate(encoder.predictor, encoder.host_state, support.items, labels, folds)
    statistics = encoder.compute_support_statistics(support.items)
    vectors = encoder.compute_novelty_vectors(support, statistics)
    centroids = compute_class_centroids(vectors, labels)
    target_scores = np.empty(0, np.float32)
    if target is not None:
        target_vectors = encoder.compute_novelty_vectors(target, statistics)
        target_scores = compute_novelty_scores(centroids, target_vectors)
    state = FittedState(
        classes=classes,
        items=np.array(support.items),
        labels=labels,
        logit_scale=np.asarray(validation.logit_scale),
        centroid_means=centroids.means,
        centroid_counts=centroids.counts,
        support_scores=compute_held_out_scores(vectors, labels, folds),
        target_scores=target_scores,
    )
    return FittedClassifier(encoder, state), validation


def fit_inputs(
    trained: TrainedModel, support: np.ndarray, labels: Any, target: np.ndarray | None = None
) -> tuple[FittedClassifier, CrossValidation]:
    """Fits `[n, ...]` inputs from `trained.load_items`. `Classifier.fit` has the arguments."""
    classes, class_indices = index_labels(labels, len(support))
    encoder = ItemEncoder(trained, len(classes))

    def encode_inputs(inputs: np.ndarray) -> EncodedItems:
        return encoder.encode_features(encoder.extract_features(inputs, use_cache=True))

    encoded_target = None
    if target is not None:
        encoded_target = encode_inputs(sample_rows(target, _MAX_TARGET_ITEMS))
    return fit_encoded(encoder, encode_inputs(support), classes, class_indices, encoded_target)
