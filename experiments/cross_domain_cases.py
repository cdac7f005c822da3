"""The cases of the cross-domain benchmark: a source, an unlabelled target and a test set each."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.data.splits import partition_classes
from iwml_jax.runs.inputs import InputKind

from .cross_domain_data import load_images, load_text_features

WAYS = 5
BENCHMARKS = ("EuroSAT", "CropDisease", "ISIC")
MIXED_SETS = ("miniImageNet", "CUB", "Flowers", "Omniglot", *BENCHMARKS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CaseData:
    """The data of one case.

    Attributes:
      sources: the source's domains, by name.
      unlabelled: the target. No method receives its labels.
      test: the labelled items that test tasks are sampled from.
    """

    sources: dict[str, ClassDataset]
    unlabelled: ClassDataset
    test: ClassDataset


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    """A column or row of a table.

    Attributes:
      table: the table that it belongs to.
      target_name: the data set of the target.
      load_data: maps `(data_directory, preprocessing)` to the data.
      input_kind: the kind of the inputs.
      test_queries: the queries of each class in a test task.
    """

    table: str
    target_name: str
    load_data: Callable[[Path, Preprocessing], CaseData]
    input_kind: InputKind = "image"
    test_queries: int = 15

    @property
    def name(self) -> str:
        """The name in flags and in the output directory."""
        return f"{self.table}-{self.target_name}"


def _split_items(classes: ClassDataset) -> tuple[ClassDataset, ClassDataset]:
    """Returns the even and the odd items of each class, whose order is random."""
    positions = np.arange(len(classes.inputs)) - np.repeat(classes.starts, classes.counts)
    is_even = positions % 2 == 0
    odd_counts = classes.counts // 2
    return (
        dataclasses.replace(
            classes, inputs=classes.inputs[is_even], counts=classes.counts - odd_counts
        ),
        dataclasses.replace(classes, inputs=classes.inputs[~is_even], counts=odd_counts),
    )


def _split_classes(classes: ClassDataset) -> list[ClassDataset]:
    """Returns a random half of the classes, and at least `WAYS`, and then the others."""
    count = max(WAYS, math.ceil(len(classes) / 2))
    return partition_classes(classes, np.random.default_rng(0), count)


def _make_disjoint(data: CaseData) -> CaseData:
    """Keeps half of the classes for testing, and only the others as unlabelled data."""
    test, _ = _split_classes(data.test)
    unlabelled = data.unlabelled.select(~np.isin(data.unlabelled.names, test.names))
    return dataclasses.replace(data, unlabelled=unlabelled, test=test)


def _load_official(name: str, root: Path, preprocessing: Preprocessing) -> CaseData:
    return CaseData(
        sources={"miniImageNet": load_images(root, "miniImageNet/train", preprocessing)},
        unlabelled=load_images(root, f"{name}/unlabelled", preprocessing),
        test=load_images(root, f"{name}/evaluation", preprocessing),
    )


def _load_disjoint(name: str, root: Path, preprocessing: Preprocessing) -> CaseData:
    return _make_disjoint(_load_official(name, root, preprocessing))


def _load_mixed_source(name: str, root: Path, preprocessing: Preprocessing) -> ClassDataset:
    """Returns the source classes of a set: half of them, or all if half is under `WAYS`."""
    if name == "miniImageNet":
        return load_images(root, "miniImageNet/train", preprocessing)
    classes = load_images(root, f"{name}/unlabelled" if name in BENCHMARKS else name, preprocessing)
    if len(classes) >= 2 * WAYS:
        _, classes = _split_classes(classes)
    return classes


def _load_mixed(name: str, root: Path, preprocessing: Preprocessing) -> CaseData:
    """Returns the classes of `name` that the source lacks. A small set leaves the source."""
    sources = {each: _load_mixed_source(each, root, preprocessing) for each in MIXED_SETS}
    if name in BENCHMARKS:
        unlabelled = load_images(root, f"{name}/unlabelled", preprocessing)
        test = load_images(root, f"{name}/evaluation", preprocessing)
    else:
        set_name = "miniImageNet/val" if name == "miniImageNet" else name
        unlabelled, test = _split_items(load_images(root, set_name, preprocessing))
    if sources[name].names == test.names:
        del sources[name]
        return CaseData(sources=sources, unlabelled=unlabelled, test=test)
    source_names = sources[name].names
    return CaseData(
        sources=sources,
        unlabelled=unlabelled.select(~np.isin(unlabelled.names, source_names)),
        test=test.select(~np.isin(test.names, source_names)),
    )


def _load_text(root: Path, _: Preprocessing) -> CaseData:
    unlabelled, test = _split_items(load_text_features(root, "BANKING77"))
    sources = {"CLINC150": load_text_features(root, "CLINC150")}
    return CaseData(sources=sources, unlabelled=unlabelled, test=test)


def _load_disjoint_text(root: Path, preprocessing: Preprocessing) -> CaseData:
    return _make_disjoint(_load_text(root, preprocessing))


def _list_cases() -> list[Case]:
    cases = [
        Case(table=table, target_name=name, load_data=functools.partial(load, name))
        for table, load in {"official": _load_official, "disjoint": _load_disjoint}.items()
        for name in BENCHMARKS
    ]
    cases += [
        Case(
            table="mixed",
            target_name=name,
            load_data=functools.partial(_load_mixed, name),
            test_queries=5,
        )
        for name in MIXED_SETS
    ]
    cases += [
        Case(table="text", target_name=name, load_data=load, input_kind="features", test_queries=5)
        for name, load in {
            "BANKING77": _load_text,
            "BANKING77-disjoint": _load_disjoint_text,
        }.items()
    ]
    return cases


CASES = {case.name: case for case in _list_cases()}
