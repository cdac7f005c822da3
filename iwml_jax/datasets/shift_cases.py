"""Builds the real-image cases of the shift benchmark, each with its oracle."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from iwml_jax.data.class_dataset import ClassDataset, join_domains
from iwml_jax.data.splits import (
    Split,
    create_rare_domain_split,
    create_standard_split,
    partition_classes,
)
from iwml_jax.datasets import imagenet, omniglot
from iwml_jax.datasets.paper_shift import create_paper_split

CASES = {
    1: "Omniglot among photos",
    2: "Photos among Omniglot",
    3: "Animals among photos",
    4: "The paper's split of Omniglot",
    5: "No shift",
    7: "Omniglot, from photos alone",
}
CASE_WAYS = {4: 20}  # the cases that fix the number of classes in a task
_MAX_ANIMAL_WNID = "n02655020"  # every animal class of ImageNet sorts before every other class


@dataclasses.dataclass(frozen=True)
class Case:
    """One case of the benchmark.

    Attributes:
      split: the data.
      oracle: the same data, with its source reweighted by the true domain labels.
    """

    split: Split
    oracle: Split


def _repartition_split(
    published: Split,
    rng: np.random.Generator,
    tuning: bool,
    validation_count: int,
    unlabelled_count: int,
) -> Split:
    """Takes the validation and the unlabelled classes from the published training classes."""
    validation, unlabelled, train = partition_classes(
        published.train, rng, validation_count, unlabelled_count
    )
    return Split(train, validation, unlabelled, published.validation if tuning else published.test)


def _create_oracle(split: Split, relevant_names: Sequence[str], min_fraction: float) -> Split:
    """Gives the relevant classes at least `min_fraction` of the training and validation tasks."""

    def reweight_classes(classes: ClassDataset) -> ClassDataset:
        is_relevant = np.isin(classes.names, relevant_names)
        fraction = classes.probabilities[is_relevant].sum()
        if not 0 < fraction < min_fraction:
            return classes
        relevant_weight = min_fraction / fraction
        other_weight = (1 - min_fraction) / (1 - fraction)
        return classes.reweight(np.where(is_relevant, relevant_weight, other_weight))

    return split._replace(
        train=reweight_classes(split.train), validation=reweight_classes(split.validation)
    )


def _get_source_names(split: Split) -> tuple[str, ...]:
    return split.train.names + split.validation.names


def _is_animal(classes: ClassDataset) -> np.ndarray:
    return np.array([name.rsplit("/")[-1] <= _MAX_ANIMAL_WNID for name in classes.names])


def _merge_into_one_domain(*parts: ClassDataset) -> ClassDataset:
    joined = join_domains(parts, [1] * len(parts))
    return ClassDataset.from_counts(joined.inputs, joined.names, joined.counts)


def _build_animal_case(photos: Split, rng: np.random.Generator, tuning: bool) -> Case:
    animals = Split(*(part.select(_is_animal(part)) for part in photos))
    animals = _repartition_split(animals, rng, tuning, validation_count=2, unlabelled_count=14)
    validation, train = partition_classes(photos.train.select(~_is_animal(photos.train)), rng, 8)
    split = animals._replace(
        train=_merge_into_one_domain(train, animals.train),
        validation=_merge_into_one_domain(validation, animals.validation),
    )
    return Case(split, _create_oracle(split, _get_source_names(animals), 0.5))


def build_case(
    number: int, photos: ClassDataset, characters: ClassDataset, seed: int, tuning: bool
) -> Case:
    """Builds one of `CASES`.

    Args:
      number: a key of `CASES`.
      photos: miniImageNet.
      characters: Omniglot, at the same image size.
      seed: selects the validation and the unlabelled classes.
      tuning: whether to test on the published validation classes and exclude the published test
        classes. Otherwise, the reverse.
    """
    rng = np.random.default_rng(seed)
    characters = dataclasses.replace(characters, inputs=characters.inputs[:].repeat(3, axis=-1))
    split_names = omniglot.get_split_names(characters)
    if number == 4:
        characters = characters.select(np.equal(split_names, "val") == tuning)
        split, target_cluster = create_paper_split(
            characters, seed, CASE_WAYS[4], min_cluster_size=50
        )
        return Case(split, _create_oracle(split, list(target_cluster), 0.5))
    published = imagenet.create_published_split(photos)
    if number == 3:
        return _build_animal_case(published, rng, tuning)
    photo_split = _repartition_split(published, rng, tuning, 10, 14)
    if number == 5:
        return Case(photo_split, photo_split)
    character_split = create_standard_split(characters, split_names)
    character_split = _repartition_split(character_split, rng, tuning, 100, 100)
    common = character_split if number == 2 else photo_split
    rare = photo_split if number == 2 else character_split
    if number == 7:
        uncovered = rare._replace(train=common.train, validation=common.validation)
        return Case(uncovered, uncovered)
    split = create_rare_domain_split(common, rare)
    return Case(split, _create_oracle(split, _get_source_names(rare), 1.0))
