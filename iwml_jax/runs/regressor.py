"""A trained few-shot regressor."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from iwml_jax.errors import UserError
from iwml_jax.evaluation.prediction import predict
from iwml_jax.runs.model_file import decode_model, encode_model, read_model_file
from iwml_jax.runs.trained_model import TrainedModel
from iwml_jax.storage.atomic import open_atomic


def _convert_rows(name: str, rows: ArrayLike, row_shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(rows, np.float32)
    array = array[:, None] if array.ndim == 1 else array
    if array.shape[1:] != row_shape:
        raise UserError(f"`{name}` must have rows of shape {row_shape}, not {array.shape[1:]}.")
    return array


@dataclasses.dataclass(frozen=True)
class Regressor:
    """Predicts the values of a new task, given a few of its points."""

    trained: TrainedModel

    def predict(self, support: ArrayLike, values: ArrayLike, query: ArrayLike) -> np.ndarray:
        """Returns the `[q, outputs]` predictions for one task.

        Args:
          support: `[n, ...]` points.
          values: `[n, outputs]`, their values.
          query: `[q, ...]` points.
        """
        spec = self.trained.input_spec
        predictions = predict(
            self.trained.create_predictor().learner,
            self.trained.state.model,
            _convert_rows("support", support, spec.shape),
            _convert_rows("values", values, (spec.value_size or 1,)),
            _convert_rows("query", query, spec.shape),
        )
        return np.asarray(predictions)

    def export_module(self, inputs: Any = None) -> Any:
        """Returns the trained backbone in its original form. See `iwml.export_module`."""
        return self.trained.export_module(inputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the regressor atomically to one `.npz` file."""
        with open_atomic(Path(path)) as file:
            file.write(encode_model(self.trained))


def load_regressor(
    path: str | os.PathLike[str], *, backbone: Any = None, learner: Any = None
) -> Regressor:
    """Loads a regressor. The arguments are those of `load_classifier`."""
    trained = decode_model(*read_model_file(path), backbone=backbone, learner=learner)
    if trained.input_spec.kind != "regression":
        raise UserError(f"{path} is a classifier. Load it with iwml.load_classifier.")
    return Regressor(trained)
