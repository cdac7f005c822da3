"""Measures a fitted classifier's calibration, novelty scores, intervals and latency.

Example: python -m experiments.calibration --data DIR > results/calibration.json

DIR has the layout that `cross_domain_data` describes.
"""

import argparse
import dataclasses
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from sklearn.metrics import roc_auc_score

from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.datasets.loading import load_items
from iwml_jax.evaluation.calibration import compute_probabilities, compute_reliability
from iwml_jax.evaluation.frozen_features import extract_features
from iwml_jax.evaluation.intervals import estimate_accuracy
from iwml_jax.models.pretrained.loading import load_pretrained
from iwml_jax.models.pretrained.model import PretrainedModel
from iwml_jax.runs.backbones import DEFAULT_PRETRAINED
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.fitting import fit_encoded
from iwml_jax.runs.frozen_classifier import create_frozen_classifier
from iwml_jax.runs.item_encoder import EncodedItems, ItemEncoder

from .cross_domain_data import IMAGE_SETS, list_images, sample_classes

WAYS = 10
SHOTS = (1, 5)
FALSE_REJECTION_RATE = 0.05
# The first reported class of each data set. Earlier classes were used for tuning.
FIRST_CLASSES = {"EuroSAT": 0, "CropDisease": 0, "CUB": 100, "Flowers": 51}
_PROBLEM_COUNT = 10  # samples of classes
_DRAWS_PER_PROBLEM = 10  # samples of the support
_DRAWS_WITHOUT_TARGET = 4  # of those; each encodes all items again
_MAX_UNLABELLED_PER_CLASS = 100
_MAX_QUERIES_PER_CLASS = 50
_NOVEL_ITEM_COUNT = 100  # of each other data set, and of unseen classes
_LATENCY_REPEATS = {1: 100, 16: 15, 64: 5}  # by the number of images


@dataclasses.dataclass(frozen=True)
class ImageClass:
    """The disjoint unlabelled and labelled images of a class, and the latter's features."""

    unlabelled: np.ndarray
    labelled: np.ndarray
    features: np.ndarray


def _load_images(
    root: Path, name: str, max_items: int | None, first_class: int, preprocessing: Preprocessing
) -> list[np.ndarray]:
    classes = list(sample_classes(list_images(root, name), max_items).values())[first_class:]
    return [load_items(paths, preprocessing, labelled=False).inputs for paths in classes]


def load_classes(root: Path, name: str, model: PretrainedModel) -> list[ImageClass]:
    """Loads the reported classes. Without an official list, a third of each is unlabelled."""

    def load_images(key: str, max_items: int | None) -> list[np.ndarray]:
        return _load_images(root, key, max_items, FIRST_CLASSES[name], model.preprocessing)

    if name in IMAGE_SETS:
        classes = load_images(name, IMAGE_SETS[name])
        unlabelled = [images[: len(images) // 3] for images in classes]
        labelled = [images[len(images) // 3 :] for images in classes]
    else:
        unlabelled = load_images(f"{name}/unlabelled", _MAX_UNLABELLED_PER_CLASS)
        labelled = load_images(f"{name}/evaluation", IMAGE_SETS[f"{name}/evaluation"])
    return [
        ImageClass(unlabelled_images, images, extract_features(model, images))
        for unlabelled_images, images in zip(unlabelled, labelled, strict=True)
    ]


def _sample_features(rng: np.random.Generator, classes: list[ImageClass]) -> np.ndarray:
    features = np.concatenate([each.features for each in classes])
    return rng.choice(features, _NOVEL_ITEM_COUNT, replace=False)


def _compute_auroc(known_scores: np.ndarray, novel_scores: np.ndarray) -> float:
    is_novel = np.repeat([False, True], [len(known_scores), len(novel_scores)])
    return roc_auc_score(is_novel, np.concatenate([known_scores, novel_scores]))


def _select_items(encoded: EncodedItems, rows: np.ndarray) -> EncodedItems:
    return EncodedItems(*(array[rows] for array in encoded))


def _split_rows(
    rng: np.random.Generator, labels: np.ndarray, shots: int
) -> tuple[np.ndarray, np.ndarray]:
    """Samples the rows of the support and of the queries."""
    class_rows = [rng.permutation(np.flatnonzero(labels == label)) for label in range(WAYS)]
    support_rows = np.concatenate([rows[:shots] for rows in class_rows])
    query_rows = np.concatenate([rows[shots:][:_MAX_QUERIES_PER_CLASS] for rows in class_rows])
    return support_rows, query_rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncodedProblem:
    """The items of ten classes and of other data, as one classifier encodes them."""

    encoder: ItemEncoder
    labelled: EncodedItems
    other_sets: EncodedItems
    unseen_classes: EncodedItems | None
    target: EncodedItems | None


def measure_draw(
    problem: EncodedProblem, labels: np.ndarray, support_rows: np.ndarray, query_rows: np.ndarray
) -> dict[str, float]:
    """Fits one support set, and measures it on the queries."""

    def fit_rows(rows: np.ndarray) -> Any:
        support = _select_items(problem.labelled, rows)
        classes = np.unique(labels[rows])
        return fit_encoded(problem.encoder, support, classes, labels[rows], problem.target)

    fitted, validation = fit_rows(support_rows)
    queries = _select_items(problem.labelled, query_rows)
    probabilities, novelty = fitted.classify_encoded(queries, with_novelty=True)
    is_correct = probabilities.argmax(1) == labels[query_rows]
    confidences = probabilities.max(1)
    uncalibrated = compute_probabilities(np.log(probabilities), 1 / validation.logit_scale).max(1)
    other_novelty = fitted.classify_encoded(problem.other_sets, with_novelty=True).novelty
    values = {
        "accuracy": is_correct.mean(),
        "ece": compute_reliability(confidences, is_correct).calibration_error,
        "uncalibrated_ece": compute_reliability(uncalibrated, is_correct).calibration_error,
        "other_sets_auroc": _compute_auroc(novelty, other_novelty),
    }
    if problem.unseen_classes is not None:
        unseen_novelty = fitted.classify_encoded(problem.unseen_classes, with_novelty=True).novelty
        values["unseen_classes_auroc"] = _compute_auroc(novelty, unseen_novelty)
    else:  # The data set has no further class, so half of the classes are withheld.
        half_fitted, _ = fit_rows(support_rows[labels[support_rows] < WAYS // 2])
        scores = half_fitted.classify_encoded(queries, with_novelty=True).novelty
        is_known = labels[query_rows] < WAYS // 2
        values["unseen_classes_auroc"] = _compute_auroc(scores[is_known], scores[~is_known])
    if len(validation.logits):
        held_out_labels = labels[support_rows][validation.folds.scored_rows]
        is_held_out_correct = validation.logits.argmax(1) == held_out_labels
        _, low, high = estimate_accuracy(is_held_out_correct, validation.folds.training_fraction)
        values["interval_coverage"] = low <= is_correct.mean() <= high
        values["interval_width"] = high - low
    if len(validation.logits) or problem.target is not None:
        threshold = fitted.compute_novelty_threshold(FALSE_REJECTION_RATE)
        values["false_rejections"] = (novelty > threshold).mean()
        values["other_sets_rejected"] = (other_novelty > threshold).mean()
    return values


def measure_problem(
    rng: np.random.Generator, classes: list[ImageClass], other_features: np.ndarray
) -> list[tuple[str, dict[str, float]]]:
    """Samples ten classes, and returns the setting and the measures of each draw."""
    shuffled = [classes[index] for index in rng.permutation(len(classes))]
    selected = shuffled[:WAYS]
    unseen_features = _sample_features(rng, shuffled[WAYS:]) if len(classes) > WAYS else None
    images = np.concatenate([each.labelled for each in selected])
    features = np.concatenate([each.features for each in selected])
    labels = np.arange(WAYS).repeat([len(each.labelled) for each in selected])

    def encode_problem(target: np.ndarray | None, support: np.ndarray | None) -> EncodedProblem:
        encoder = ItemEncoder(create_frozen_classifier(target, support, RunConfig()).trained, WAYS)
        encode = encoder.encode_features
        return EncodedProblem(
            encoder=encoder,
            labelled=encode(features),
            other_sets=encode(other_features),
            unseen_classes=None if unseen_features is None else encode(unseen_features),
            target=None if target is None else encode(encoder.extract_features(target, True)),
        )

    adapted = encode_problem(np.concatenate([each.unlabelled for each in selected]), None)
    draws = []
    for shots in SHOTS:
        for index in range(_DRAWS_PER_PROBLEM):
            support_rows, query_rows = _split_rows(rng, labels, shots)
            problems = {"with target": adapted}
            if index < _DRAWS_WITHOUT_TARGET:
                problems["without target"] = encode_problem(None, images[support_rows])
            for name, problem in problems.items():
                values = measure_draw(problem, labels, support_rows, query_rows)
                draws.append((f"{shots}-shot, {name}", values))
    return draws


def measure_data_set(name: str, data_sets: dict[str, list[ImageClass]]) -> dict[str, Any]:
    """Returns the mean of each measure in each setting."""
    rng = np.random.default_rng(0)
    draws_by_setting = defaultdict(list)
    for _ in range(_PROBLEM_COUNT):
        other_features = [_sample_features(rng, data_sets[key]) for key in data_sets if key != name]
        for setting, values in measure_problem(rng, data_sets[name], np.vstack(other_features)):
            draws_by_setting[setting].append(values)
    return {
        setting: {"draws": len(draws)}
        | {key: round(float(np.mean([each[key] for each in draws])), 4) for key in draws[0]}
        for setting, draws in draws_by_setting.items()
    }


def _measure_cpu_seconds(function: Callable[[np.ndarray], Any], images: np.ndarray) -> float:
    start_time = time.process_time()
    np.asarray(function(images))
    return time.process_time() - start_time


def measure_latency(model: PretrainedModel, classes: list[ImageClass]) -> dict[str, Any]:
    """Returns the median CPU time of a warm prediction, and of the jitted backbone alone."""
    target = np.concatenate([each.unlabelled for each in classes])
    support = np.concatenate([each.labelled[:5] for each in classes])
    classifier = create_frozen_classifier(target, None, RunConfig())
    fitted = classifier.fit(support, np.arange(len(classes)).repeat(5))
    apply = jax.jit(model.apply)
    functions = {
        "backbone_ms": lambda images: apply(model.params, images),
        "predict_proba_ms": fitted.predict_proba,
    }
    latencies = {}
    for image_count, repeat_count in _LATENCY_REPEATS.items():
        images = classes[0].labelled[-image_count:]
        _, *rounds = [
            [_measure_cpu_seconds(function, images) for function in functions.values()]
            for _ in range(1 + repeat_count)
        ]
        medians = [round(1000 * statistics.median(times), 1) for times in zip(*rounds, strict=True)]
        latencies[str(image_count)] = dict(zip(functions, medians, strict=True))
    return latencies


def main() -> None:
    """Prints the measurements as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="The data directory.")
    root = parser.parse_args().data
    model = load_pretrained(DEFAULT_PRETRAINED)
    data_sets = {name: load_classes(root, name, model) for name in FIRST_CLASSES}
    results = {
        "data_sets": {name: measure_data_set(name, data_sets) for name in data_sets},
        "latency_by_image_count": measure_latency(model, data_sets["EuroSAT"]),
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
