"""Creates a run's problem from a user's paths or arrays."""

import dataclasses
import logging
import os
from typing import Any

import numpy as np

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.data.splits import Split, split_validation_classes
from iwml_jax.datasets.loading import (
    ManifestColumns,
    check_input_shape,
    load_classes,
    load_sources,
    load_target,
)
from iwml_jax.errors import UserError
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.inputs import InputSpec, infer_data_layout, infer_input_kind, pack_data
from iwml_jax.runs.overlap import remove_source_items
from iwml_jax.runs.problem import (
    Problem,
    ProblemFactory,
    describe_split,
    summarize_counts,
)
from iwml_jax.runs.registries import DATASETS
from iwml_jax.runs.regression_data import create_regression_problem
from iwml_jax.training.class_source import ClassTaskSource

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class UserData:
    """The data arguments of `iwml.run`.

    Attributes:
      source: labelled data, a list with one such element for each domain, or None.
      target: unlabelled data, or None.
      test: labelled data from the target, a list of domains, or None.
      columns: the columns of any CSV manifests.
      requires_validation: whether a source too small for validation classes is an error.
    """

    source: Any
    target: Any
    test: Any = None
    columns: ManifestColumns = dataclasses.field(default_factory=ManifestColumns)
    requires_validation: bool = True


def resolve_dataset(data: Any, config: RunConfig) -> Any:
    """Loads a registered data set's name or a loader function. Returns other data unchanged."""
    if isinstance(data, str | os.PathLike) and os.fspath(data) in DATASETS:
        if os.path.exists(data):
            raise UserError(f"{data} is both a path and a registered data set. Rename one.")
        data = os.fspath(data)
    elif not callable(data):
        return data
    return config.configure(DATASETS.resolve(data)).value()


def _list_domains(data: Any, config: RunConfig) -> list[Any]:
    domains = [] if data is None else data if isinstance(data, list) else [data]
    return [resolve_dataset(domain, config) for domain in domains]


def _get_first_example(data: UserData) -> Any:
    """Returns the data that determines the kind of the inputs."""
    return [*data.source, *data.test, data.target][0]


def load_test_classes(
    domains: list[Any],
    preprocessing: Preprocessing,
    ways: int,
    min_items: int,
    columns: ManifestColumns,
    name: str,
) -> ClassDataset:
    """Loads the classes that have `min_items` items, of the argument called `name`."""
    if len(domains) > 1:
        return load_sources(domains, preprocessing, ways, min_items, columns=columns)
    classes = load_classes(domains[0], preprocessing, columns=columns, name=name)
    is_large = classes.counts >= min_items
    if len(classes) < ways:
        raise UserError(
            f"`{name}` has {len(classes)} classes, and a task needs {ways}. Lower `ways`."
        )
    if is_large.sum() < ways:
        raise UserError(
            f"A task needs {ways} classes of {min_items} items, and `{name}` has {is_large.sum()}. "
            "Lower `shots` or `queries`."
        )
    if is_large.all():
        return classes
    small_names = ", ".join(np.array(classes.names)[~is_large])
    logger.warning(f"Excluded from `{name}`, with fewer than {min_items} items: {small_names}.")
    return classes.select(is_large)


def _split_source(
    source: ClassDataset, ways: int, seed: int, requires_validation: bool
) -> list[ClassDataset]:
    if not requires_validation and np.bincount(source.domains).max() < 2 * ways:
        return [source, source.select([])]
    return list(split_validation_classes(source, np.random.default_rng(seed), ways))


def _create_classification_problem(
    data: UserData, config: RunConfig, preprocessing: Preprocessing, shots: int, seed: int
) -> Problem:
    layout = infer_data_layout(_get_first_example(data))
    ways = config.task.ways
    source = target = test = None
    shapes = {}
    if data.source:
        domains = [pack_data(domain, layout, "source") for domain in data.source]
        min_items = shots + max(config.task.queries, config.batch.pool_queries)
        source = load_sources(domains, preprocessing, ways, min_items, columns=data.columns)
        shapes["source"] = source.inputs.shape
    if data.target is not None:
        packed = pack_data(data.target, layout, "target")
        target = load_target(packed, preprocessing, columns=data.columns)
        shapes["target"] = target.inputs.shape
    min_test_items = shots + (config.evaluation.test_queries or config.task.queries)
    if data.test:
        domains = [pack_data(domain, layout, "test") for domain in data.test]
        test = load_test_classes(domains, preprocessing, ways, min_test_items, data.columns, "test")
        shapes["test"] = test.inputs.shape
    expected_shape = next(iter(shapes.values()))
    for name, shape in shapes.items():
        check_input_shape(f"`{name}`", shape, expected_shape)

    empty = ClassDataset.from_counts(np.empty(0), [], np.empty(0, int))
    train = validation = unlabelled = empty
    if source is not None:
        train, validation = _split_source(source, ways, seed, data.requires_validation)
        if test is not None:
            test = remove_source_items(test, source, ways, min_test_items)
    if target is not None:
        unlabelled = ClassDataset.from_counts(target.inputs, ["target"], [len(target.inputs)])
    return Problem(
        input_spec=InputSpec(
            infer_input_kind(_get_first_example(data)), expected_shape[1:], layout
        ),
        train=None if source is None else ClassTaskSource(train),
        validation=None if source is None else ClassTaskSource(validation),
        target=target,
        test=None if test is None else ClassTaskSource(test),
        identity=describe_split(Split(train, validation, unlabelled, test or validation)),
        summary=summarize_counts(
            "Classes", train=len(train), validation=len(validation), test=len(test or empty)
        ),
    )


def create_problem_factory(data: UserData, config: RunConfig) -> ProblemFactory:
    """Creates the factory of problems on a user's data. No image is decoded yet."""
    data = dataclasses.replace(
        data,
        source=_list_domains(data.source, config),
        target=resolve_dataset(data.target, config),
        test=_list_domains(data.test, config),
    )
    example = _get_first_example(data)
    if example is None:
        raise UserError("Pass at least one of `source`, `target` and `test`.")
    input_kind = infer_input_kind(example)

    def create_problem(
        config: RunConfig, preprocessing: Preprocessing, shots: int, seed: int
    ) -> Problem:
        if input_kind == "regression":
            return create_regression_problem(data.source, data.target, data.test, seed)
        return _create_classification_problem(data, config, preprocessing, shots, seed)

    return ProblemFactory(input_kind, create_problem, has_source=bool(data.source))
