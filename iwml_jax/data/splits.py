"""Splits classes into training, validation, unlabelled and test parts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from iwml_jax.data.class_dataset import ClassDataset, join_domains
from iwml_jax.errors import UserError

_RARE_DOMAIN_FRACTION = 0.05  # of the source's tasks


class Split(NamedTuple):
    """An experiment's data. Training sees no label of `unlabelled`, and nothing of `test`."""

    train: ClassDataset
    validation: ClassDataset
    unlabelled: ClassDataset
    test: ClassDataset


def create_standard_split(classes: ClassDataset, parts: Sequence[str]) -> Split:
    """Splits by each class's published part: `"train"`, `"val"` or `"test"`.

    Validation classes supply the unlabelled data too, so that the test classes stay as published.
    """
    train, validation, test = (
        classes.select(np.equal(parts, part)) for part in ("train", "val", "test")
    )
    return Split(train, validation, validation, test)


def partition_classes(
    classes: ClassDataset, rng: np.random.Generator, *sizes: int
) -> list[ClassDataset]:
    """Returns one random part for each of `sizes`, followed by the remaining classes."""
    parts = np.split(rng.permutation(len(classes)), np.cumsum(sizes))
    return [classes.select(np.sort(part)) for part in parts]


def split_validation_classes(
    classes: ClassDataset, rng: np.random.Generator, ways: int
) -> list[ClassDataset]:
    """Returns the training and the validation classes.

    Each domain with at least `2 * ways` classes holds out a tenth of them, and at least `ways`.
    """
    is_validation = np.zeros(len(classes), bool)
    for domain in np.unique(classes.domains):
        members = np.flatnonzero(classes.domains == domain)
        if len(members) >= 2 * ways:
            validation_count = max(ways, len(members) // 10)
            is_validation[rng.choice(members, validation_count, replace=False)] = True
    if not is_validation.any():
        raise UserError(
            f"{ways}-way training needs a source of {2 * ways} classes, so that {ways} can be held "
            f"out; the largest has {np.bincount(classes.domains).max()}. Add classes, or lower "
            "`ways`."
        )
    return [classes.select(~is_validation), classes.select(is_validation)]


def reassign_test_classes(split: Split, rng: np.random.Generator, count: int) -> Split:
    """Replaces the unlabelled classes with `count` random classes, which leave the test part."""
    if count >= len(split.test):
        raise UserError(
            f"`unlabelled_classes` is {count}, but there are only {len(split.test)} test classes."
        )
    unlabelled, test = partition_classes(split.test, rng, count)
    return split._replace(unlabelled=unlabelled, test=test)


def create_random_split(classes: ClassDataset, rng: np.random.Generator) -> Split:
    """Assigns half of the classes to training, and a sixth to each other part."""
    size = len(classes) // 6
    validation, unlabelled, test, train = partition_classes(classes, rng, size, size, size)
    return Split(train, validation, unlabelled, test)


def create_rare_domain_split(common: Split, rare: Split) -> Split:
    """Creates a split whose target is `rare`, which supplies 5% of the source's tasks."""
    fractions = [1 - _RARE_DOMAIN_FRACTION, _RARE_DOMAIN_FRACTION]
    return rare._replace(
        train=join_domains([common.train, rare.train], fractions),
        validation=join_domains([common.validation, rare.validation], fractions),
    )
