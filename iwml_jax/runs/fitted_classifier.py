"""A classifier that is fitted to one support set."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from iwml_jax.evaluation.calibration import compute_probabilities
from iwml_jax.evaluation.embedding import map_fixed_batches
from iwml_jax.evaluation.novelty import ClassCentroids, compute_novelty_scores, compute_threshold
from iwml_jax.runs.item_encoder import EncodedItems, ItemEncoder
from iwml_jax.runs.model_file import encode_model, select_prefix
from iwml_jax.runs.trained_model import TrainedModel
from iwml_jax.storage.atomic import open_atomic

_ARRAY_PREFIX = "fitted/"
_MAX_CHUNK_SIZE = 1024


class FittedState(NamedTuple):
    """What a fitted classifier keeps of its support. The field names are stored keys.

    Attributes:
      classes: `[classes]` sorted labels.
      items: `[n, ...]` support embeddings, or the support inputs if the learner has no `embed`.
      labels: `[n]` class indices.
      logit_scale: the scalar factor that calibrates the logits.
      centroid_means: `ClassCentroids.means`.
      centroid_counts: `ClassCentroids.counts`.
      support_scores: the held-out novelty scores of the support.
      target_scores: the novelty scores of any unlabelled items.
    """

    classes: np.ndarray
    items: np.ndarray
    labels: np.ndarray
    logit_scale: np.ndarray
    centroid_means: np.ndarray
    centroid_counts: np.ndarray
    support_scores: np.ndarray
    target_scores: np.ndarray


class Predictions(NamedTuple):
    """The `[n, classes]` probabilities of n inputs, and their `[n]` novelty scores or None."""

    probabilities: Any
    novelty: Any


class FittedClassifier:
    """Classifies each input, independently of the others, as one of the classes of a support set.

    `Classifier.fit` creates it. Inputs are a path, an array, a list of image paths or PIL images,
    or a dict of arrays if the model was trained on those. The first prediction compiles the code
    for every number of inputs.

    Attributes:
      classes_: the sorted labels, in the order of the columns of `predict_proba`.
    """

    def __init__(self, encoder: ItemEncoder, state: FittedState) -> None:
        self.encoder = encoder
        self.state = state
        self.classes_ = state.classes
        self._compute_logits = encoder.predictor.fit_support(
            encoder.host_state, state.items, state.labels, len(state.classes)
        )
        self._statistics = encoder.compute_support_statistics(state.items)
        self._is_compiled = False

    def __repr__(self) -> str:
        return f"FittedClassifier({len(self.classes_)} classes, {len(self.state.labels)} examples)"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_classifier, (self.trained, self.state)

    @property
    def trained(self) -> TrainedModel:
        """The model that was fitted."""
        return self.encoder.trained

    def classify_encoded(self, encoded: EncodedItems, with_novelty: bool) -> Predictions:
        """Classifies outputs of `encoder.encode_features`. It is traceable."""
        logits = self._compute_logits(encoded.items)
        probabilities = compute_probabilities(logits, float(self.state.logit_scale))
        if not with_novelty:
            return Predictions(probabilities, None)
        centroids = ClassCentroids(self.state.centroid_means, self.state.centroid_counts)
        vectors = self.encoder.compute_novelty_vectors(encoded, self._statistics)
        return Predictions(probabilities, compute_novelty_scores(centroids, vectors))

    def _classify_chunk(
        self, inputs: np.ndarray, with_novelty: bool, use_cache: bool
    ) -> Predictions:
        features = self.encoder.extract_features(inputs, use_cache)
        return self.classify_encoded(self.encoder.encode_features(features), with_novelty)

    def _compile_batch_sizes(self, example: np.ndarray) -> None:
        """Classifies copies of one input in every batch size that is ever compiled."""
        for count in self.encoder.list_batch_sizes():
            inputs = np.repeat(example[None], count, axis=0)
            self._classify_chunk(inputs, with_novelty=True, use_cache=False)
        self._is_compiled = True

    def classify(
        self, inputs: Any, *, with_novelty: bool = True, use_cache: bool = False
    ) -> Predictions:
        """Computes the results of `predict_proba` and `score_novelty` in one pass.

        Args:
          inputs: the inputs.
          with_novelty: whether to compute the novelty scores.
          use_cache: whether to keep pretrained features on disk, for repeated batch jobs. Code is
            then compiled only when it is needed.
        """
        array = self.trained.load_items(inputs, "inputs").inputs
        if not use_cache and not self._is_compiled:
            self._compile_batch_sizes(array[0])
        chunks = np.array_split(array, math.ceil(len(array) / _MAX_CHUNK_SIZE))
        outputs = [self._classify_chunk(chunk, with_novelty, use_cache) for chunk in chunks]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *outputs)

    def predict_proba(self, inputs: Any) -> np.ndarray:
        """Returns the `[n, classes]` calibrated probabilities."""
        return self.classify(inputs, with_novelty=False).probabilities

    def score_novelty(self, inputs: Any) -> np.ndarray:
        """Returns `[n]` scores, which are higher for inputs that are less like every class."""
        return self.classify(inputs).novelty

    def compute_novelty_threshold(self, false_rejection_rate: float) -> float:
        """Returns the score that at most this fraction of the classes' items exceeds, on average.

        It is a quantile of the support's held-out scores or, if those are too few for the rate, of
        the scores of the `target` that `fit` received.
        """
        scores = self.state.support_scores
        if false_rejection_rate * (len(scores) + 1) < 1:
            scores = max(scores, self.state.target_scores, key=len)
        return compute_threshold(scores, false_rejection_rate)

    def predict(self, inputs: Any, false_rejection_rate: float | None = None) -> np.ndarray:
        """Returns the `[n]` most probable labels.

        Args:
          inputs: the inputs.
          false_rejection_rate: if given, the result is an object array, with None for each input
            whose novelty exceeds `compute_novelty_threshold(false_rejection_rate)`.
        """
        if false_rejection_rate is None:
            return self.classes_[self.predict_proba(inputs).argmax(1)]
        threshold = self.compute_novelty_threshold(false_rejection_rate)
        probabilities, novelty = self.classify(inputs)
        labels = self.classes_[probabilities.argmax(1)].astype(object)
        labels[novelty > threshold] = None
        return labels

    def export(self, platforms: Sequence[str] | None = None) -> jax.export.Exported:
        """Exports the classifier, with its weights, as a function that needs only JAX.

        Args:
          platforms: any of "cpu", "cuda" and "tpu". The default is the current platform.

        Returns:
          A function from `[n, size, size, channels]` uint8 pixels or `[n, d]` float32 features, for
          any n, to a dict of `probabilities` and `novelty`. Its `serialize` method returns bytes.
        """
        extractor = self.trained.transform.extractor

        def classify_inputs(inputs: jax.Array) -> dict[str, jax.Array]:
            features = inputs
            if extractor is not None:
                with jax.default_matmul_precision("highest"):
                    extract = functools.partial(extractor.apply, extractor.params)
                    features = map_fixed_batches(extract, inputs)
            encoded = self.encoder.encode_features(features)
            return self.classify_encoded(encoded, with_novelty=True)._asdict()

        spec = self.trained.input_spec
        shape = (*jax.export.symbolic_shape("n"), *spec.shape)
        inputs = jax.ShapeDtypeStruct(shape, np.uint8 if spec.kind == "image" else np.float32)
        return jax.export.export(jax.jit(classify_inputs), platforms=platforms)(inputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the classifier atomically to one `.npz` file, which `load_classifier` opens."""
        arrays = {_ARRAY_PREFIX + name: array for name, array in self.state._asdict().items()}
        with open_atomic(Path(path)) as file:
            file.write(encode_model(self.trained, extra_arrays=arrays))


def _restore_classifier(trained: TrainedModel, state: FittedState) -> FittedClassifier:
    return FittedClassifier(ItemEncoder(trained, len(state.classes)), state)


def decode_fitted_classifier(
    trained: TrainedModel, arrays: Mapping[str, np.ndarray]
) -> FittedClassifier | None:
    """Returns the fitted classifier among the arrays of a model file, or None if it has none."""
    fitted_arrays = select_prefix(_ARRAY_PREFIX, arrays)
    return _restore_classifier(trained, FittedState(**fitted_arrays)) if fitted_arrays else None
