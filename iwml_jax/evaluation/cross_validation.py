"""Stratified cross-validation of a support set."""

import dataclasses
import hashlib
from collections.abc import Callable

import numpy as np

from iwml_jax.evaluation.calibration import fit_logit_scale
from iwml_jax.evaluation.predictor import Predictor, PredictorState

_MAX_FOLD_COUNT = 5
_NO_FOLD = -1


def _compute_keys(items: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns `[n, 2]` keys, which are equal for copies of an item that have the same label."""
    digests = b"".join(hashlib.sha256(item.tobytes()).digest()[:8] for item in items)
    return np.stack([labels, np.frombuffer(digests, np.int64)], axis=1)


def find_distinct_rows(items: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the index of the first copy of each pair of an item and its label, in order."""
    _, first_rows = np.unique(_compute_keys(items, labels), axis=0, return_index=True)
    return np.sort(first_rows)


@dataclasses.dataclass(frozen=True)
class Folds:
    """A partition of the support.

    Attributes:
      indices: `[n]`, the fold that holds out each item, or -1 for the only item of a class.
      distinct_rows: the first copy of each distinct item.
    """

    indices: np.ndarray
    distinct_rows: np.ndarray

    @property
    def scored_rows(self) -> np.ndarray:
        """The distinct rows that a fold holds out."""
        return self.distinct_rows[self.indices[self.distinct_rows] != _NO_FOLD]

    @property
    def training_fraction(self) -> float:
        """The fraction of `scored_rows` that a training set contains. It requires a fold."""
        return 1 - 1 / len(np.unique(self.indices[self.scored_rows]))

    def predict_held_out(
        self, predict: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Returns the outputs of `predict(training_rows, held_out_rows)` for `scored_rows`."""
        rows = self.scored_rows
        fold_indices = self.indices[rows]
        outputs = [
            predict(np.flatnonzero(self.indices != fold), rows[fold_indices == fold])
            for fold in np.unique(fold_indices)
        ]
        if not outputs:
            return np.empty(0, np.float32)
        return np.concatenate(outputs)[np.argsort(np.argsort(fold_indices, kind="stable"))]


def create_folds(items: np.ndarray, labels: np.ndarray) -> Folds:
    """Assigns `[n, ...]` items with `[n]` class indices to at most five folds.

    The assignment depends on the items' contents, not their order. Copies of an item share a fold,
    so that none is predicted from itself, and every training set contains every class.
    """
    keys, first_rows, key_indices = np.unique(
        _compute_keys(items, labels), axis=0, return_index=True, return_inverse=True
    )
    key_labels = keys[:, 0]
    class_sizes = np.bincount(key_labels)
    is_held_out = class_sizes[key_labels] > 1
    fold_count = min(class_sizes.max(), _MAX_FOLD_COUNT)
    # The keys are sorted by class, so consecutive folds split each class evenly.
    key_folds = np.where(is_held_out, np.cumsum(is_held_out) % fold_count, _NO_FOLD)
    return Folds(key_folds[key_indices], np.sort(first_rows))


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossValidation:
    """The held-out predictions of a support set.

    Attributes:
      folds: the partition.
      logits: `[rows, classes]`, the held-out logits of `folds.scored_rows`.
      logit_scale: the factor that calibrates logits.
    """

    folds: Folds
    logits: np.ndarray
    logit_scale: float


def cross_validate(
    predictor: Predictor, state: PredictorState, items: np.ndarray, labels: np.ndarray, folds: Folds
) -> CrossValidation:
    """Predicts each fold of `[n, ...]` encoded items from the others, and calibrates the logits."""
    class_count = int(labels.max()) + 1

    def predict_fold(training_rows: np.ndarray, held_out_rows: np.ndarray) -> np.ndarray:
        return predictor.predict_logits(
            state, items[training_rows], labels[training_rows], items[held_out_rows], class_count
        )

    logits = folds.predict_held_out(predict_fold).reshape(-1, class_count)
    logit_scale = fit_logit_scale(
        logits, labels[folds.scored_rows], predictor.head, class_count, len(folds.distinct_rows)
    )
    return CrossValidation(folds=folds, logits=logits, logit_scale=logit_scale)
