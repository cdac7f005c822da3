"""A trained few-shot classifier."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from iwml_jax.datasets.readers.memory import split_pair
from iwml_jax.errors import UserError
from iwml_jax.evaluation.calibration import compute_probabilities
from iwml_jax.evaluation.predictor import Predictor
from iwml_jax.ops.lazy_arrays import InputArray, iterate_blocks
from iwml_jax.parallel.sharding import create_mesh
from iwml_jax.runs.fitted_classifier import FittedClassifier, decode_fitted_classifier
from iwml_jax.runs.fitting import fit_inputs
from iwml_jax.runs.model_file import decode_model, encode_model, read_model_file
from iwml_jax.runs.trained_model import TrainedModel
from iwml_jax.storage.atomic import open_atomic

_MIN_QUERY_BLOCK_SIZE = 256


@dataclasses.dataclass(frozen=True)
class Classifier:
    """Classifies queries, given a few labelled examples of any new classes.

    Inputs are arrays, paths, lists of image paths or PIL images, or dicts of arrays if the model
    was trained on those. The classifier applies the preprocessing of its training.
    """

    trained: TrainedModel

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input: `(size, size, channels)`, or `(features,)`."""
        return self.trained.input_spec.shape

    def fit(self, support: Any, labels: Any = None, *, target: Any = None) -> FittedClassifier:
        """Fits the classifier to labelled examples, and calibrates it by cross-validation on them.

        Args:
          support: the examples, with any number of each class.
          labels: one integer or string for each example. The default reads them from `support`: a
            directory of class directories, a manifest, an `.npz` file or `(inputs, labels)`.
          target: unlabelled inputs. They only set the novelty threshold, if `support` is too small
            for a requested false-rejection rate.
        """
        if labels is None:
            support, labels = split_pair(support)
        items = self.trained.load_items(support, "support", labelled=labels is None)
        if target is not None:
            target = self.trained.load_items(target, "target").inputs
        labels = items.labels if labels is None else labels
        fitted, _ = fit_inputs(self.trained, items.inputs, labels, target)
        return fitted

    def _encode_items(self, predictor: Predictor, inputs: InputArray) -> np.ndarray:
        mesh = create_mesh()
        inputs = self.trained.transform.apply(inputs, mesh)
        return predictor.encode_items(self.trained.state, inputs, np.arange(len(inputs)), mesh)

    def probabilities(self, support: Any, labels: ArrayLike, query: Any) -> np.ndarray:
        """Returns `[queries, classes]` uncalibrated probabilities, with the classes sorted.

        Each call processes the support again. `fit` does that once, and calibrates.

        Args:
          support: `n` inputs, with any number of examples of each class.
          labels: `[n]` numbers or strings.
          query: the inputs to classify.
        """
        support = self.trained.load_items(support, "support").inputs
        query = self.trained.load_items(query, "query").inputs
        classes, class_indices = np.unique(np.asarray(labels), return_inverse=True)
        if class_indices.shape != (len(support),) or len(classes) < 2:
            raise UserError(
                "`labels` must assign each item of `support` one of two or more classes."
            )
        predictor = self.trained.create_predictor(len(classes))
        support = self._encode_items(predictor, support)
        query = self._encode_items(predictor, query)
        # Each block repeats the work on the support, so a block is at least as large as that.
        block_size = max(_MIN_QUERY_BLOCK_SIZE, len(support))
        if predictor.learner.spec.is_transductive:
            block_size = len(query)
        logits = [
            predictor.predict_logits(
                self.trained.state, support, class_indices, block, len(classes)
            )
            for block in iterate_blocks(query, block_size)
        ]
        return compute_probabilities(np.concatenate(logits))

    def export_module(self, inputs: Any = None) -> Any:
        """Returns the trained backbone in its original form. See `iwml.export_module`."""
        return self.trained.export_module(inputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the classifier atomically to one `.npz` file."""
        with open_atomic(Path(path)) as file:
            file.write(encode_model(self.trained))


def load_classifier(
    path: str | os.PathLike[str], *, backbone: Any = None, learner: Any = None, head: Any = None
) -> Classifier | FittedClassifier:
    """Loads a classifier from a model file, or from the output directory of a run.

    Args:
      path: the file or directory, local or `gs://`.
      backbone: the backbone object that it was trained with, unless that is registered.
      learner: the learner factory, likewise.
      head: the head, likewise.

    Returns:
      A `FittedClassifier` if one wrote the file, and otherwise a `Classifier`.
    """
    description, arrays = read_model_file(path)
    trained = decode_model(description, arrays, backbone=backbone, learner=learner, head=head)
    if trained.input_spec.kind == "regression":
        raise UserError(f"{path} is a regression model. Load it with iwml.load_regressor.")
    return decode_fitted_classifier(trained, arrays) or Classifier(trained)
