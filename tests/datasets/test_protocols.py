import itertools

import numpy as np
import pytest

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.datasets.paper_shift import create_paper_split
from iwml_jax.datasets.shift_cases import CASES, build_case
from iwml_jax.errors import UserError


def create_classes(names, mean_values, channels=1):
    noise = np.random.default_rng(0).integers(0, 30, (len(names), 6, 2, 2, channels))
    images = np.uint8(noise + np.reshape(mean_values, (-1, 1, 1, 1, 1))).reshape(-1, 2, 2, channels)
    return ClassDataset.from_counts(images, names, np.full(len(names), 6))


def assert_disjoint(split):
    for first, second in itertools.combinations(split, 2):
        assert set(first.names).isdisjoint(second.names)


def test_paper_shift_follows_section_5_1():
    classes = create_classes([f"{i:03}" for i in range(100)], np.linspace(0, 220, 100))
    split, cluster = create_paper_split(classes, 0, 5, 15)
    assert_disjoint(split)
    assert sum(map(len, split)) == 100
    assert 15 <= len(cluster) <= 85
    assert (
        np.abs(np.diff(np.isin(classes.names, list(cluster)) * 1)).sum() <= 5
    )  # nearly contiguous
    assert {*split.unlabelled.names, *split.test.names} < cluster
    assert abs(len(split.unlabelled) - len(split.test)) <= 1
    source = {*split.train.names, *split.validation.names}
    assert len(source & cluster) == round(0.1 * len(cluster))
    assert len(split.train) == round(0.7 * len(source))
    first = int(split.test.names[0])
    np.testing.assert_array_equal(split.test.inputs[:6], classes.inputs[6 * first : 6 * first + 6])
    assert create_paper_split(classes, 0, 5, 15)[0].test.names == split.test.names
    assert create_paper_split(classes, 1, 5, 15)[0].test.names != split.test.names


def test_paper_shift_rejects_insufficient_class_count():
    with pytest.raises(UserError, match="at least 30 classes"):
        create_paper_split(create_classes("abc", [0, 1, 2]), 0, 5, 15)


def test_glyph_targets_are_letters_and_the_source_is_mostly_braille(split, glyph_classes):
    assert_disjoint(split)
    assert not any("braille" in name for name in (*split.test.names, *split.unlabelled.names))
    braille = ["braille" in name for name in split.train.names]
    assert split.train.frequencies[braille].sum() == pytest.approx(0.95)
    assert "latin/U+0041" in glyph_classes.names
    assert "greek/U+0391" not in glyph_classes.names  # Alpha is a homoglyph of A


@pytest.mark.parametrize("number", CASES)
def test_tuning_never_sees_a_class_that_reports_test_on(number):
    parts = {"train": (21, 43), "val": (5, 11), "test": (9, 11)}
    names = [
        f"{part}/n0{prefix}{offset}{i:05}"
        for offset, (part, sizes) in enumerate(parts.items())
        for prefix, size in zip((1, 3), sizes, strict=True)
        for i in range(size)
    ]
    photos = create_classes(names, np.linspace(0, 220, 100), channels=3)
    sizes = {"Latin": 300, "Hebrew": 172, "Tengwar": 40}
    names = [f"{alphabet}/{i}" for alphabet, size in sizes.items() for i in range(size)]
    characters = create_classes(names, np.random.default_rng(0).uniform(0, 220, len(names)))
    report, tuning = (build_case(number, photos, characters, 0, flag) for flag in (False, True))
    assert_disjoint(report.split)
    for part in tuning.split:
        assert set(part.names).isdisjoint(report.split.test.names)
    assert report.oracle.test is report.split.test
    if number in (1, 2):
        rare = report.split.train.domains == 1
        assert report.split.train.frequencies[rare].sum() == pytest.approx(0.05)
        assert report.oracle.train.frequencies[~rare].sum() == 0
