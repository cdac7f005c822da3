"""The data of one run."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.data.splits import Split
from iwml_jax.data.unlabelled import UnlabelledSet, sample_unlabelled_tasks
from iwml_jax.errors import UserError
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.inputs import InputKind, InputSpec
from iwml_jax.storage.formats import SPLIT_PARTS
from iwml_jax.training.class_source import ClassTaskSource
from iwml_jax.training.task_source import TaskShape, TaskSource

_FINGERPRINT_LENGTH = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """A source, an unlabelled target and a test set. Each may be absent.

    Attributes:
      input_spec: the kind and shape of the inputs.
      train: the source of training tasks.
      validation: the source of validation tasks; present whenever `train` is.
      target: the unlabelled target inputs.
      test: labelled tasks from the target, which only evaluation and the diagnosis may read.
      identity: JSON values that distinguish this data from any other.
      summary: one line that describes the data.
      target_class_count: the number of classes in `target`, if it is known.
    """

    input_spec: InputSpec
    train: TaskSource | None
    validation: TaskSource | None
    target: UnlabelledSet | None
    test: TaskSource | None
    identity: dict[str, Any]
    summary: str
    target_class_count: int | None = None

    @property
    def is_regression(self) -> bool:
        """Whether the labels are values instead of classes."""
        return self.input_spec.kind == "regression"

    @property
    def metric(self) -> str:
        """The key of the score in a result."""
        return "mse" if self.is_regression else "accuracy"

    def get_task_shape(self, config: RunConfig, shots: int, is_test: bool = False) -> TaskShape:
        """Returns the shape of a validation task, or of a test task."""
        ways = 1 if self.is_regression else config.task.ways
        queries = (config.evaluation.test_queries if is_test else None) or config.task.queries
        return TaskShape(ways, shots, queries)


@dataclasses.dataclass(frozen=True)
class ProblemFactory:
    """Loads the problem of a run at the resolution that its backbone needs.

    Attributes:
      input_kind: the kind of the inputs, which is known before they are decoded.
      create_problem: maps `(config, preprocessing, shots, seed)` to the problem.
      has_source: whether the problem has training data.
    """

    input_kind: InputKind
    create_problem: Callable[[RunConfig, Preprocessing, int, int], Problem]
    has_source: bool = True


def create_problem_keys(seed: int) -> tuple[jax.Array, jax.Array]:
    """Returns the keys of the target tasks and of the test tasks, which all methods share."""
    target_key, test_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), 2**31))
    return target_key, test_key


def describe_split(split: Split) -> dict[str, Any]:
    """Returns each part's class names, and a fingerprint of its inputs and frequencies."""
    parts = dict(zip(SPLIT_PARTS, split, strict=True))
    digest = hashlib.sha256(b"".join(part.fingerprint for part in parts.values()))
    names = {f"{name}_class_names": list(part.names) for name, part in parts.items()}
    return {"data_fingerprint": digest.hexdigest()[:_FINGERPRINT_LENGTH], **names}


def compute_fingerprint(*arrays: np.ndarray) -> str:
    """Returns a `data_fingerprint` of the shapes and contents of arrays."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:_FINGERPRINT_LENGTH]


def summarize_counts(unit: str, **counts: int) -> str:
    """Formats the sizes of the parts that are not empty, such as "Classes: 64 train, 20 test."."""
    return f"{unit}: {', '.join(f'{n} {part}' for part, n in counts.items() if n) or 'none'}."


def check_class_counts(
    part: str, dataset: ClassDataset, shape: TaskShape, queries_setting: str
) -> None:
    """Raises `UserError` unless every domain and class of `dataset` can fill a task of `shape`.

    Args:
      part: the name of the data set in the message.
      dataset: the classes.
      shape: the task shape.
      queries_setting: the name of the setting that gave `shape.queries`.
    """
    class_count = min(np.unique(dataset.domains, return_counts=True)[1], default=0)
    if class_count < shape.ways:
        raise UserError(
            f"A task needs {shape.ways} classes of one domain, but a domain of the {part} data has "
            f"{class_count}. Lower `ways`."
        )
    smallest = dataset.counts.argmin()
    if dataset.counts[smallest] < shape.items_per_class:
        raise UserError(
            f"A task needs {shape.items_per_class} items, but {dataset.names[smallest]} of the "
            f"{part} data has {dataset.counts[smallest]}. Lower `shots` or `{queries_setting}`."
        )


def create_split_problem(
    split: Split, config: RunConfig, shots: int, seed: int, *, uses_full_target: bool = False
) -> Problem:
    """Creates the problem of an image benchmark.

    The target is tasks sampled from `split.unlabelled`. With `uses_full_target`, it is all of
    those inputs, shuffled so that their order leaks no label.
    """
    classes = split.unlabelled
    if uses_full_target:
        rows = np.random.default_rng(seed).permutation(len(classes.inputs))
        target = UnlabelledSet(np.asarray(classes.inputs[rows]))
    else:
        shape = TaskShape(config.task.ways, shots, config.task.queries)
        check_class_counts("unlabelled", classes, shape, "queries")
        target_key, _ = create_problem_keys(seed)
        target = sample_unlabelled_tasks(
            target_key, classes, config.data.target_tasks, shape.ways, shape.items_per_class
        )
    counts = {name: len(part) for name, part in zip(SPLIT_PARTS, split, strict=True)}
    return Problem(
        input_spec=InputSpec("image", split.train.inputs.shape[1:]),
        train=ClassTaskSource(split.train),
        validation=ClassTaskSource(split.validation),
        target=target,
        test=ClassTaskSource(split.test),
        identity=describe_split(split),
        summary=summarize_counts("Classes", **counts),
        target_class_count=min(len(split.unlabelled), len(split.test)),
    )
