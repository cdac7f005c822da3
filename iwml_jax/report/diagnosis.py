"""Formats a run's shift diagnosis and class names for display."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from iwml_jax.report.records import Result

# "001.", "07_" or a WordNet id, before a word. "100_dollars" keeps its number.
_INDEX_PREFIX = re.compile(r"^(?:\d+\. ?|0\d+[-_ ]|n\d{8}[-_ ])(?=[^\W\d_])")


def _format_path_component(component: str) -> str:
    words = re.sub(r"_+", " ", _INDEX_PREFIX.sub("", component)).strip()
    return words or component


def format_class_names(names: Iterable[str]) -> dict[str, str]:
    """Maps class names to titles without index prefixes or underscores, unless titles collide.

    >>> list(format_class_names(["001.Sooty_Albatross", "n01532829", "01_a", "02_a"]).values())
    ['Sooty Albatross', 'n01532829', '01_a', '02_a']
    """
    titles = {name: "/".join(map(_format_path_component, name.split("/"))) for name in names}
    title_counts = Counter(titles.values())
    return {name: title if title_counts[title] == 1 else name for name, title in titles.items()}


def _format_shift_lines(diagnosis: dict[str, Any]) -> list[str]:
    """Formats the outcomes of the shift, coverage and representativeness tests."""
    shift = "yes" if diagnosis["shifted"] else "none beyond chance"
    lines = [f"Shift: {shift} (MMD² {diagnosis['distance']:.3f}, p = {diagnosis['p_value']:.3f})."]
    if class_count := diagnosis.get("shifted_if_class_count"):
        lines.append(f"That distance is a shift if the target has {class_count} classes or more.")
    if diagnosis["covered"]:
        lines.append("Coverage: the source covers the target.")
    else:
        lines.append(
            f"Coverage: the source does NOT cover the target (MMD² {diagnosis['residual']:.3f} at "
            "best). Weights can do little: add source classes that are like the target."
        )
    if diagnosis.get("representative") is False:
        lines.append(
            "The unlabelled data does NOT resemble the test data (MMD² "
            f"{diagnosis['test_distance']:.3f}), so the weights match the wrong distribution."
        )
    return lines


def _format_weight_lines(diagnosis: dict[str, Any]) -> list[str]:
    """Formats the classes with the largest and the smallest weights."""
    groups = {"Gained most": diagnosis.get("gained", {}), "Lost most": diagnosis.get("lost", {})}
    titles = format_class_names(name for weights in groups.values() for name in weights)
    lines = []
    for heading, weights in groups.items():
        if weights:
            items = [f"{titles[name]} ×{weight:.2f}" for name, weight in weights.items()]
            lines.append(f"{heading}: {', '.join(items)}.")
    return lines


def format_diagnosis_lines(result: Result) -> list[str]:
    """Formats a record's backbone selection, diagnosis and weights. Every key is optional."""
    diagnosis = result.get("diagnosis")
    lines = []
    if selection := result.get("selection"):
        lines.append(selection)
    if diagnosis:
        lines += _format_shift_lines(diagnosis)
    if result.get("ess") is not None:
        lines.append(f"Effective sample size: {result['ess']:.2f} of the {result['ess_over']}.")
    if fraction := result.get("self_supervised"):
        lines.append(f"{fraction:.0%} of the training was on unlabelled images.")
    if diagnosis:
        lines += _format_weight_lines(diagnosis)
    return lines
