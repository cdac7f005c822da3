"""Formats the output of `iwml evaluate`."""

from typing import Any

import numpy as np

from iwml_jax.evaluation.intervals import Estimate
from iwml_jax.report.formats import format_count, format_text
from iwml_jax.report.verdict import VERDICT_OPENINGS
from iwml_jax.runs.support_evaluation import ItemEvaluation

_MAX_MATRIX_CLASSES = 20
_MAX_LISTED_ITEMS = 10


def _get_outcome(effect: Estimate) -> str:
    if effect.low > 0:
        return "helped"
    return "hurt" if effect.high < 0 else "cannot tell"


def describe_target_effect(effect: Estimate) -> dict[str, Any]:
    """Returns the JSON values of the accuracy with the target minus the accuracy without it."""
    return {
        "difference": effect.value,
        "interval": [effect.low, effect.high],
        "outcome": _get_outcome(effect),
    }


def format_target_effect(effect: Estimate) -> str:
    """Formats one sentence on whether the unlabelled target helped."""
    return (
        f"{VERDICT_OPENINGS[_get_outcome(effect)]}: it changes the accuracy by "
        f"{100 * effect.value:+.1f} points (95% interval {100 * effect.low:+.1f} to "
        f"{100 * effect.high:+.1f})."
    )


def _list_mislabelled_items(evaluation: ItemEvaluation) -> list[dict[str, Any]]:
    return [
        {
            "path": evaluation.names[row],
            "label": evaluation.classes[evaluation.labels[row]],
            "prediction": evaluation.classes[evaluation.probabilities[row].argmax()],
            "probability": float(evaluation.probabilities[row].max()),
        }
        for row in evaluation.find_mislabelled_rows()
    ]


def describe_evaluation(evaluation: ItemEvaluation) -> dict[str, Any]:
    """Returns the JSON values of an evaluation. `ci95` is the longer side of the interval."""
    accuracy, low, high = evaluation.accuracy
    confusion = evaluation.count_confusions()
    return {
        "accuracy": accuracy,
        "ci95": max(accuracy - low, high - accuracy),
        "interval": [low, high],
        "items": len(evaluation.labels),
        "cross_validated": evaluation.is_cross_validated,
        "classes": evaluation.classes,
        "class_accuracy": [
            float(row[index] / row.sum()) if row.any() else None
            for index, row in enumerate(confusion)
        ],
        "confusion": confusion.tolist(),
        "likely_mislabelled": _list_mislabelled_items(evaluation),
    }


def _format_class_table(evaluation: ItemEvaluation) -> str:
    """Formats each class's accuracy, with the confusion matrix if it fits a terminal."""
    classes = evaluation.classes
    has_matrix = len(classes) <= _MAX_MATRIX_CLASSES
    numbers = [str(index + 1) for index in range(len(classes))]
    rows = [["class", "items", "accuracy", *(numbers if has_matrix else ["most confused with"])]]
    for index, counts in enumerate(evaluation.count_confusions()):
        accuracy = f"{counts[index] / counts.sum():.0%}" if counts.any() else "untested"
        if has_matrix:
            label = f"{numbers[index]:>2} {classes[index]}"
            cells = [str(count or ".") for count in counts]
        else:
            label = classes[index]
            errors = counts * (np.arange(len(classes)) != index)
            cells = [f"{classes[errors.argmax()]} ({errors.max()})" if errors.any() else ""]
        rows.append([label, str(counts.sum()), accuracy, *cells])
    caption = "Numbered columns count the items that were predicted as that class."
    return format_text(rows, caption if has_matrix else "")


def format_evaluation(evaluation: ItemEvaluation) -> str:
    """Formats the table of classes, any likely mislabelled items, and the accuracy."""
    sections = [_format_class_table(evaluation)]
    if mislabelled := _list_mislabelled_items(evaluation):
        lines = [
            f"  {item['path']}: labelled {item['label']}, predicted {item['prediction']} "
            f"({item['probability']:.0%})\n"
            for item in mislabelled[:_MAX_LISTED_ITEMS]
        ]
        heading = f"Likely mislabelled ({len(lines)} of {len(mislabelled)}):\n"
        sections.append(heading + "".join(lines))
    accuracy, low, high = evaluation.accuracy
    name = "Cross-validated accuracy" if evaluation.is_cross_validated else "Query accuracy"
    sections.append(
        f"{name} on {len(evaluation.classes)} classes: {accuracy:.1%} (95% interval {low:.1%} to "
        f"{high:.1%}, over {format_count(len(evaluation.labels), 'item')})."
    )
    return "\n".join(sections)
