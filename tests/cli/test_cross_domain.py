import csv
import json

import numpy as np
import pytest
from PIL import Image

from experiments import cross_domain, cross_domain_cases
from experiments.cross_domain_cases import CASES, MIXED_SETS
from experiments.cross_domain_tables import create_rows
from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.models.pretrained.loading import load_pretrained
from tests.support.tiny_vit import TINY_VIT

_CLASS_COUNTS = {"EuroSAT": 10, "ISIC": 7}


def load_item_ids(_, name, *__):
    """Returns a data set whose inputs are distinct strings. The two lists share their classes."""
    set_name, _, part = name.partition("/")
    prefix = name if set_name == "miniImageNet" else set_name
    names = [f"{prefix}{index}" for index in range(_CLASS_COUNTS.get(set_name, 12))]
    inputs = np.array([f"{label}/{part}{index}" for label in names for index in range(5)])
    return ClassDataset.from_counts(inputs, names, np.full(len(names), 5))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_case_keeps_test_items_and_classes_unseen(monkeypatch, case):
    monkeypatch.setattr(cross_domain_cases, "load_images", load_item_ids)
    monkeypatch.setattr(cross_domain_cases, "load_text_features", load_item_ids)
    data = case.load_data(None, None)
    test_names = set(data.test.names)
    assert len(test_names) >= 5
    assert not set(data.test.inputs) & set(data.unlabelled.inputs)
    assert not any(test_names & set(source.names) for source in data.sources.values())
    shared_names = test_names & set(data.unlabelled.names)
    assert shared_names == (set() if "disjoint" in case.name else test_names)
    for part in (data.unlabelled, data.test):
        labels = [item.rpartition("/")[0] for item in part.inputs]
        assert labels == list(np.repeat(part.names, part.counts))
    if case.table == "mixed":
        absent_sets = set(MIXED_SETS) - set(data.sources)
        assert absent_sets == ({"ISIC"} if case.target_name == "ISIC" else set())


def write_images(directory, class_count, item_count, rng):
    """Writes classes of one noisy colour each, and returns each class's relative paths."""
    all_paths = []
    for class_index in range(class_count):
        colour = rng.uniform(0, 255, 3)
        (directory / str(class_index)).mkdir(parents=True)
        paths = [f"{class_index}/{index}.jpg" for index in range(item_count)]
        for path in paths:
            pixels = colour + rng.normal(0, 10, (16, 16, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / path)
        all_paths.append(paths)
    return all_paths


def write_eurosat(root, unlabelled_count, labelled_count, rng):
    """Writes five classes of these sizes with their split files, and returns the image paths."""
    paths = np.array(write_images(root / "EuroSAT", 5, unlabelled_count + labelled_count, rng))
    (root / "splits").mkdir()
    parts = np.hsplit(paths, [unlabelled_count])
    for suffix, part in zip(("unlabeled_20", "labeled_80"), parts, strict=True):
        with (root / "splits" / f"EuroSAT_{suffix}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["img_path"], *part.reshape(-1, 1)])
    return paths


@pytest.mark.slow
def test_experiment_measures_generated_data_and_resumes(tmp_path, rng, monkeypatch, capsys):
    root = tmp_path / "data"
    write_images(root / "miniImageNet" / "train", 12, 4, rng)
    paths = write_eurosat(root, 8, 20, rng)
    arguments = (
        f"--data {root} --workdir {tmp_path / 'out'} --backbone {TINY_VIT} --test-tasks 400 "
        "--steps 5 --cases official-EuroSAT --variants baseline default"
    ).split()
    cross_domain.main(arguments)
    records = json.loads((tmp_path / "out" / "results.json").read_text())["runs"]
    accuracies = {(record["variant"], record["shots"]): record["accuracy"] for record in records}
    assert list(accuracies) == [("baseline", 1), ("baseline", 5), ("default", 1), ("default", 5)]
    assert accuracies["default", 5] > 0.9

    # The baseline is the nearest neighbour of the raw class token, over all 1-shot tasks.
    model = load_pretrained(TINY_VIT)
    images = np.stack([Image.open(root / "EuroSAT" / path) for path in paths[:, 8:].ravel()])
    tokens = np.asarray(model.apply(model.params, images))[:, :8].reshape(5, 20, 8)
    tokens = tokens / np.linalg.norm(tokens, axis=-1, keepdims=True)
    predictions = np.einsum("cqd,ksd->cqsk", tokens, tokens).argmax(-1)
    is_correct = predictions == np.arange(5)[:, None, None]
    expected = is_correct[:, ~np.eye(20, dtype=bool)].mean()
    assert accuracies["baseline", 1] == pytest.approx(expected, abs=0.02)

    tables = (tmp_path / "out" / "tables.md").read_text("utf-8")
    capsys.readouterr()
    monkeypatch.delattr(cross_domain, "measure_variant")
    cross_domain.main(arguments)
    assert capsys.readouterr().out == tables + "\n"
    with pytest.raises(SystemExit, match="different run"):
        cross_domain.main([*arguments, "--seed", "1"])


def test_mixed_table_averages_only_complete_rows():
    accuracies = {"A": (0.5, 0.6), "B": (0.7, 0.9), "C": (0.1,)}
    records = [
        {"table": "mixed", "target": target, "variant": variant, "shots": shots}
        | {"accuracy": accuracy, "ci95": 0.004}
        for target, values in accuracies.items()
        for variant, accuracy in zip(("frozen", "oracle"), values, strict=False)
        for shots in (1, 5)
    ]
    rows = create_rows(records, "mixed")
    assert rows[3] == ["C", "10.0 ± 0.4 / 10.0 ± 0.4", "", ""]
    assert rows[4] == ["Mean of complete rows", "60.0 / 60.0", "75.0 / 75.0", ""]
