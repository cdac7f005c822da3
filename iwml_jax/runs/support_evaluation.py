"""Evaluates a classifier on all classes of a user's own support set."""

import dataclasses
import logging
from typing import Self

import numpy as np

from iwml_jax.datasets.loading import Items
from iwml_jax.errors import UserError
from iwml_jax.evaluation.calibration import compute_probabilities
from iwml_jax.evaluation.cross_validation import find_distinct_rows
from iwml_jax.evaluation.intervals import Estimate, estimate_accuracy, estimate_difference
from iwml_jax.runs.fitting import fit_inputs
from iwml_jax.runs.trained_model import TrainedModel

logger = logging.getLogger(__name__)

# An item is likely mislabelled if its own label, and another one, have these probabilities.
_MAX_MISLABELLED_PROBABILITY = 0.01
_MIN_ALTERNATIVE_PROBABILITY = 0.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class ItemEvaluation:
    """The predictions for distinct labelled items, none of which was used to predict itself.

    Attributes:
      classes: the sorted class names.
      names: each item's name.
      labels: `[n]` class indices.
      probabilities: `[n, classes]` calibrated probabilities.
      training_fraction: that of the folds in cross-validation, and 1 for separate queries.
    """

    classes: list[str]
    names: list[str]
    labels: np.ndarray
    probabilities: np.ndarray
    training_fraction: float

    @property
    def is_cross_validated(self) -> bool:
        """Whether the items are those of the support."""
        return self.training_fraction < 1

    @property
    def predictions(self) -> np.ndarray:
        """`[n]` predicted class indices."""
        return self.probabilities.argmax(1)

    @property
    def is_correct(self) -> np.ndarray:
        """`[n]`, whether each prediction equals the label."""
        return self.predictions == self.labels

    @property
    def accuracy(self) -> Estimate:
        """The fraction of correct predictions."""
        return estimate_accuracy(self.is_correct, self.training_fraction)

    def compare_accuracy(self, baseline: Self) -> Estimate:
        """Returns the accuracy minus that of another classifier on the same items."""
        return estimate_difference(self.is_correct, baseline.is_correct, self.training_fraction)

    def count_confusions(self) -> np.ndarray:
        """Returns the `[classes, classes]` item counts by label and prediction."""
        counts = np.zeros((len(self.classes), len(self.classes)), int)
        np.add.at(counts, (self.labels, self.predictions), 1)
        return counts

    def find_mislabelled_rows(self) -> np.ndarray:
        """Returns the items whose label is improbable, starting with the least probable."""
        label_probabilities = self.probabilities[np.arange(len(self.labels)), self.labels]
        rows = np.flatnonzero(
            (label_probabilities < _MAX_MISLABELLED_PROBABILITY)
            & (self.probabilities.max(1) > _MIN_ALTERNATIVE_PROBABILITY)
        )
        return rows[np.argsort(label_probabilities[rows])]


def select_queries(support: Items, query: Items) -> Items:
    """Returns the distinct items of `query` that have a class of `support`, but are not in it."""
    classes = set(support.labels)
    if unknown_classes := sorted(set(query.labels) - classes):
        logger.warning(f"Excluded from `query`, as `support` lacks them: {unknown_classes}.")
    all_inputs = np.concatenate([support.inputs, query.inputs])
    distinct_rows = find_distinct_rows(all_inputs, np.zeros(len(all_inputs), int))
    new_rows = distinct_rows[distinct_rows >= len(support.inputs)] - len(support.inputs)
    if copy_count := len(query.inputs) - len(new_rows):
        logger.warning(f"Excluded from `query`: {copy_count} copies of support or query items.")
    rows = [row for row in new_rows if query.labels[row] in classes]
    if not rows:
        raise UserError("`query` has no new item of a class of `support`. Omit it, or add some.")
    labels = [query.labels[row] for row in rows]
    return Items(query.inputs[rows], labels, [query.names[row] for row in rows])


def evaluate_support(trained: TrainedModel, support: Items, query: Items | None) -> ItemEvaluation:
    """Predicts the result of `select_queries`, or else cross-validates the support."""
    fitted, validation = fit_inputs(trained, support.inputs, support.labels)
    if query is None:
        items = support
        rows = validation.folds.scored_rows
        if not len(rows):
            raise UserError(
                "Cross-validation needs two different examples of a class in `support`. Add some, "
                "or pass labelled items as `query`."
            )
        probabilities = compute_probabilities(validation.logits, validation.logit_scale)
    else:
        items = query
        rows = np.arange(len(query.inputs))
        predictions = fitted.classify(query.inputs, with_novelty=False, use_cache=True)
        probabilities = predictions.probabilities
    return ItemEvaluation(
        classes=fitted.classes_.tolist(),
        names=[items.names[row] for row in rows],
        labels=np.searchsorted(fitted.classes_, np.array(items.labels)[rows]),
        probabilities=probabilities,
        training_fraction=validation.folds.training_fraction if query is None else 1.0,
    )
