"""The result of a run, and its files."""

import dataclasses
import functools
import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from iwml_jax.errors import UserError
from iwml_jax.parallel.hosts import on_first_host
from iwml_jax.runs.classifier import Classifier
from iwml_jax.runs.directory import write_outputs
from iwml_jax.runs.model_file import MODEL_FILE, read_model_file
from iwml_jax.runs.regressor import Regressor
from iwml_jax.runs.trained_model import TrainedModel
from iwml_jax.storage.atomic import open_atomic
from iwml_jax.storage.records import Record, encode_record, read_record, write_record

TEST_CLASSES = "test classes"
VALIDATION_CLASSES = "held-out source classes"
_RESULT_FILE = "result.json"
_WEIGHTS_FILE = "weights.json"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class RunResult:
    """The result of one run.

    Attributes:
      record: the JSON values of `result.json`.
      scores: the score on each task that `record["tested_on"]` names.
      history: `[steps, 2]`, the loss and the validation metric at each step, or NaN.
      weights: the weight of each source class; empty for an unweighted method.
      load_model: returns the trained model.
    """

    record: Record
    scores: np.ndarray
    history: np.ndarray
    weights: dict[str, float]
    load_model: Callable[[], TrainedModel]

    def __repr__(self) -> str:
        fields = {key: self.record[key] for key in ("method", "shots", "seed")}
        metrics = {"accuracy": self.accuracy, "mse": self.mse, "ci95": self.ci95}
        fields |= {name: round(value, 4) for name, value in metrics.items() if value is not None}
        return f"RunResult({', '.join(f'{name}={value!r}' for name, value in fields.items())})"

    def _get_test_metric(self, key: str) -> float | None:
        return self.record.get(key) if self.record.get("tested_on") == TEST_CLASSES else None

    @property
    def accuracy(self) -> float | None:
        """The mean accuracy on test tasks, or None without a test set."""
        return self._get_test_metric("accuracy")

    @property
    def mse(self) -> float | None:
        """In regression, the mean squared error on test tasks, or None without a test set."""
        return self._get_test_metric("mse")

    @property
    def ci95(self) -> float | None:
        """The half-width of the 95% interval of that score over test tasks."""
        return self._get_test_metric("ci95")

    @property
    def diagnosis(self) -> dict[str, Any] | None:
        """The fields and verdicts of `Diagnosis`, or None without a source or a target."""
        return self.record.get("diagnosis")

    @functools.cached_property
    def classifier(self) -> Classifier:
        """The trained classifier."""
        if "mse" in self.record:
            raise UserError("This is a regression run. Use `regressor`.")
        return Classifier(self.load_model())

    @functools.cached_property
    def regressor(self) -> Regressor:
        """The trained regressor."""
        if "mse" not in self.record:
            raise UserError("This is a classification run. Use `classifier`.")
        return Regressor(self.load_model())


def encode_array(array: np.ndarray) -> bytes:
    """Returns the contents of an `.npy` file."""
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def encode_arrays(arrays: Mapping[str, Any]) -> bytes:
    """Returns the contents of a compressed `.npz` file."""
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


@on_first_host
def save_result(directory: Path, result: RunResult, files: Mapping[str, bytes]) -> None:
    """Saves a result and any further `files`. `result.json` is last, as it marks completion."""
    (directory / _RESULT_FILE).unlink(missing_ok=True)
    arrays = {"scores.npy": result.scores, "history.npy": result.history}
    contents = {**files, **{name: encode_array(array) for name, array in arrays.items()}}
    if result.weights:
        contents[_WEIGHTS_FILE] = encode_record({"weights": result.weights})
    for name, content in contents.items():
        with open_atomic(directory / name) as file:
            file.write(content)
    write_record(directory / _RESULT_FILE, result.record)


def _matches_evaluation(record: Record, evaluation: Record) -> bool:
    if "evaluation" in record:
        return record["evaluation"] == evaluation
    stored = {key: record["settings"][key] for key in ("test_tasks", "test_queries")}
    return evaluation | stored | {"head": None} == evaluation


def _has_valid_model(directory: Path) -> bool:
    try:
        read_model_file(directory / MODEL_FILE)
    except UserError:
        return False
    return True


def _load_weights(directory: Path) -> dict[str, float]:
    if (directory / _WEIGHTS_FILE).exists():
        return read_record(directory / _WEIGHTS_FILE)["weights"]
    if not (directory / "exhibit.npz").exists():
        return {}
    with np.load(directory / "exhibit.npz") as arrays:  # Format 1 has no other copy.
        weights = arrays.get("class_weights", np.empty(0)).tolist()
    names = read_record(directory / "run.json").get("train_class_names", [])
    return dict(zip(names, weights, strict=False))


@on_first_host
def load_result_fields(
    directory: Path, evaluation: Record, requires_model: bool
) -> dict[str, Any] | None:
    """Returns the fields of a stored `RunResult`, apart from `load_model`.

    Returns None if the run is unfinished, has other `evaluation` settings, or lacks a valid model
    that it requires. It is then completed from its checkpoints.
    """
    if not (directory / _RESULT_FILE).exists():
        return None
    record = read_record(directory / _RESULT_FILE)
    if not _matches_evaluation(record, evaluation):
        return None
    if requires_model and not _has_valid_model(directory):
        return None
    del record["format"]
    return {
        "record": {"tested_on": TEST_CLASSES} | record,
        "scores": np.load(directory / "scores.npy"),
        "history": np.load(directory / "history.npy"),
        "weights": _load_weights(directory),
    }


@on_first_host
def collect_records(directory: Path) -> list[Record]:
    """Returns the record of every scored run in an output directory, with its `scores` path."""
    paths = sorted(directory.glob(f"*/{_RESULT_FILE}"))
    records = [
        read_record(path) | {"scores": f"{path.parent.name}/scores.npy"}
        for path in paths
        if (path.parent / "run.json").exists()
    ]
    return [
        {key: record[key] for key in record if key != "format"}
        for record in records
        if "ci95" in record
    ]


def update_results_file(directory: Path) -> list[Record]:
    """Writes `collect_records` to `results.json`, so that no command loses another's runs."""
    records = collect_records(directory)
    write_outputs(directory, {"results.json": encode_record({"runs": records})})
    return records
