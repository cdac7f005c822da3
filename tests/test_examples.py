import re
import runpy
import sys
from pathlib import Path

import pytest

import iwml_jax

ROOT = Path(__file__).parents[1]


def run_example(name, capsys):
    """Runs an example, and returns the decimal numbers that it prints."""
    runpy.run_path(str(ROOT / "examples" / name))
    return [float(number) for number in re.findall(r"\d+\.\d+", capsys.readouterr().out)]


def test_weights_lower_the_target_loss_in_a_custom_loop(capsys):
    unweighted_loss, weighted_loss = run_example("own_loop.py", capsys)
    assert weighted_loss < unweighted_loss / 5


@pytest.mark.slow
def test_custom_module_learns_in_the_training_step(capsys):
    _, initial_accuracy, _, final_accuracy = run_example("own_model.py", capsys)
    assert final_accuracy > initial_accuracy + 0.2


@pytest.mark.slow
def test_saved_model_classifies_unseen_classes(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["own_data.py", str(tmp_path)])
    assert run_example("own_data.py", capsys)[-1] > 0.35  # Chance is 1/7.


@pytest.mark.slow
def test_registered_components_are_compared_over_two_seeds(capsys):
    accuracies = run_example("own_components.py", capsys)
    protonet, iwml, nearest = accuracies[0:2], accuracies[2:4], accuracies[4:6]
    assert len(accuracies) == 6
    assert min(iwml) > max(protonet)
    assert min(nearest) > max(protonet)


def test_documentation_covers_every_public_name():
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    assert [name for name in iwml_jax.__all__ if not re.search(rf"`(iwml\.)?{name}\b", text)] == []
