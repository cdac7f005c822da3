"""The scikit-learn estimator. `iwml_jax` imports this module on first use."""

import os
from typing import Any, Self

import numpy as np
from PIL import Image
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from iwml_jax.errors import UserError
from iwml_jax.runs.classifier import Classifier, load_classifier
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.frozen_classifier import create_frozen_classifier

_UNLABELLED = (-1, "-1")  # NumPy converts -1 to a string in an array of strings.
# Fewer unlabelled rows estimate feature scales too poorly to be the target.
_MIN_TARGET_ROWS = 32


def _contains_images(inputs: Any) -> bool:
    """Returns whether `inputs` is an array of images, or a sequence of images or their paths."""
    if len(getattr(inputs, "shape", ())) > 1:
        return len(inputs.shape) > 2
    first = next(iter(inputs), 0) if hasattr(inputs, "__iter__") else 0
    return isinstance(first, str | os.PathLike | Image.Image) or np.ndim(first) > 1


def _select_rows(inputs: np.ndarray | list[Any], mask: np.ndarray) -> np.ndarray | list[Any]:
    if isinstance(inputs, np.ndarray):
        return inputs[mask]
    return [item for item, is_selected in zip(inputs, mask, strict=True) if is_selected]


def _find_unlabelled_rows(labels: np.ndarray) -> np.ndarray:
    """Returns where a label is -1, unless that is one of only two values, such as -1 and +1."""
    is_unlabelled = np.array([label in _UNLABELLED for label in labels.tolist()])
    has_one_other_class = len(set(labels[~is_unlabelled].tolist())) == 1
    return is_unlabelled & (not has_one_other_class)


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """A few-shot classifier of feature vectors or images, as a scikit-learn estimator.

    `X` is a matrix of features, an array of images, or a sequence of images or image paths. Rows
    with `y == -1` are the unlabelled target.

    Args:
      model: a trained `Classifier`, or its path. The default uses the features themselves, or a
        pretrained backbone's features of images, with a head that is adapted to the target.
      backbone: without `model`, the pretrained backbone. The default is dinov2-small for images.
      head: without `model`, a head or its name. The default is adapted with a target, else ridge.

    Attributes:
      classes_: the sorted labels.
      classifier_: the `FittedClassifier`, which can be saved and exported.
    """

    def __init__(self, model: Any = None, backbone: Any = None, head: Any = None) -> None:
        self.model = model
        self.backbone = backbone
        self.head = head

    def _validate_inputs(self, inputs: Any, reset: bool) -> np.ndarray | list[Any]:
        if isinstance(inputs, str | os.PathLike):
            raise UserError("`X` must have one element for each row. Pass a list of image paths.")
        if not _contains_images(inputs):
            return validate_data(self, inputs, reset=reset, dtype=np.float32)
        return inputs if isinstance(inputs, np.ndarray) else list(inputs)

    def _create_classifier(self, inputs: Any, target: Any) -> Classifier:
        settings = {"backbone": self.backbone, "head": self.head}
        settings = {name: value for name, value in settings.items() if value is not None}
        if self.model is None:
            has_target = target is not None and len(target) >= _MIN_TARGET_ROWS
            config = RunConfig(**settings)
            return create_frozen_classifier(target if has_target else None, inputs, config)
        if settings:
            raise UserError("`model` already determines `backbone` and `head`.")
        is_path = isinstance(self.model, str | os.PathLike)
        return Classifier((load_classifier(self.model) if is_path else self.model).trained)

    def fit(self, X: Any, y: Any) -> Self:
        """Fits the labelled rows of `X`, after adapting to those with `y == -1`."""
        inputs = self._validate_inputs(X, reset=True)
        labels = column_or_1d(y, warn=True)
        check_consistent_length(inputs, labels)
        is_unlabelled = _find_unlabelled_rows(labels)
        labels = labels[~is_unlabelled]
        check_classification_targets(labels)
        self.classes_ = np.unique(labels)
        if len(self.classes_) < 2:
            raise UserError("`y` labels no more than one class. Add examples of another.")
        target = _select_rows(inputs, is_unlabelled) if is_unlabelled.any() else None
        classifier = self._create_classifier(inputs, target)
        support = _select_rows(inputs, ~is_unlabelled)
        self.classifier_ = classifier.fit(support, labels, target=target)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns the `[n, classes]` calibrated probabilities."""
        check_is_fitted(self)
        return self.classifier_.predict_proba(self._validate_inputs(X, reset=False))

    def predict(self, X: Any) -> np.ndarray:
        """Returns the `[n]` most probable labels."""
        class_indices = self.predict_proba(X).argmax(1)
        return self.classes_[class_indices]

    def score_novelty(self, X: Any) -> np.ndarray:
        """Returns `[n]` scores, which are higher for rows that are less like every class."""
        check_is_fitted(self)
        return self.classifier_.score_novelty(self._validate_inputs(X, reset=False))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Returns the accuracy on the labelled rows, so that cross-validation ignores the rest."""
        labels = column_or_1d(y)
        predictions = self.predict(X).astype(object)
        unscored_labels = set(_UNLABELLED) - set(self.classes_.tolist())
        is_scored = np.array([label not in unscored_labels for label in labels.tolist()])
        weights = is_scored * (1.0 if sample_weight is None else np.asarray(sample_weight))
        return float(np.average(predictions == labels, weights=weights))
