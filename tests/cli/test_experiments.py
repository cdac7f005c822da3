"""The experiments, on images."""

import dataclasses
import json

import chex
import jax
import numpy as np
import pytest

import iwml_jax as iwml
from experiments import glyphs, mini_imagenet, omniglot, shift_suite
from iwml_jax.cli.experiment import create_grid, create_parser, main
from iwml_jax.evaluation.embedding import compute_batch_statistics
from iwml_jax.importance.diagnosis import Diagnosis
from iwml_jax.runs.compilation import build_network
from iwml_jax.weighting.class_ratio import compute_residual_shift_fraction
from tests.support.processes import TINY_FLAGS


def run_experiment(directory, flags="", experiment=glyphs.EXPERIMENT):
    arguments = f"{TINY_FLAGS} --steps 20 --methods protonet {flags} --workdir {directory}"
    main(experiment, arguments.split())


def load_records(directory):
    return json.loads((directory / "results.json").read_text())["runs"]


def parse_config(experiment, flags):
    namespace = create_parser(experiment, flags.split()).parse_args(flags.split())
    flags, grid = create_grid(experiment, namespace)
    return flags.scale, grid.config


@pytest.mark.slow
def test_grid_shares_encoders_and_wml_has_a_model_for_each_task(tmp_path, capsys):
    run_experiment(tmp_path, "--methods iwml-no-mmd wml --wml-tasks 2 --wml-candidates 50")
    output = capsys.readouterr().out
    assert output.startswith("glyphs at quick scale")
    ablation, wml = load_records(tmp_path)
    assert [path.name for path in (tmp_path / "encoders").iterdir()] == ["protonet-1shot-seed0"]
    assert list(tmp_path.glob("*/encoder")) == []
    assert (ablation["test_tasks"], ablation["steps"]) == (50, 20)
    assert (wml["test_tasks"], wml["steps"]) == (2, 35)
    assert wml["ess"] < 0.5  # The nearest mixture is sparse.
    assert ablation["versions"]["jax"] == jax.__version__
    assert ablation["data_fingerprint"] in (tmp_path / "split-seed0.json").read_text()
    assert f"{100 * ablation['accuracy']:.1f} ± " in output


@pytest.mark.slow
def test_sweep_has_a_column_for_each_value(tmp_path):
    run_experiment(tmp_path, "--sweep steps 10 20")
    heading = (tmp_path / "steps/table.md").read_text("utf-8").splitlines()[0]
    assert heading.index("steps 10") < heading.index("steps 20")
    assert [load_records(tmp_path / "steps" / v)[0]["steps"] for v in ("10", "20")] == [10, 20]


@pytest.mark.slow
def test_uncovered_target_gets_self_supervision_and_its_own_statistics(split):
    def get_pair(classes):
        return classes.inputs[:], np.repeat(classes.names, classes.counts)

    braille = split.train.select(split.train.domains == 0)
    target = split.unlabelled.inputs[::3][:256]
    config = iwml.RunConfig(
        image_size=16,
        channels=1,
        filters=8,
        steps=60,
        learning_rate=1e-2,
        pool_classes=10,
        test_tasks=200,
        compare=False,
    )
    result = iwml.run(get_pair(braille), target, get_pair(split.test), config=config)
    assert result.record["self_supervised"] > 0.1
    assert result.diagnosis["shifted"] or result.diagnosis["shifted_if_class_count"] == 15
    assert result.accuracy > 0.35  # Chance is 0.2.
    trained = result.load_model()
    network = build_network(trained.config, trained.input_spec)
    model = trained.state.model
    expected = compute_batch_statistics(network, model.params["backbone"], target)
    chex.assert_trees_all_equal(model.statistics, expected)


@pytest.mark.parametrize(
    ("distance", "residual", "has_drawings", "expected"),
    [
        (0.021, 0.021, True, 0),
        (0.04, 0.04, True, 0.5),
        (0.04, 0.04, False, 0),
        (0.2, 0.2, False, 1),
        (0.2, 0.01, True, 0),
    ],
)
def test_only_a_strong_residual_shift_calls_for_self_supervision(
    distance, residual, has_drawings, expected
):
    unweighted = Diagnosis(distance, 0.004, 0.01, distance, None)
    weighted = unweighted._replace(distance=residual)
    assert compute_residual_shift_fraction(unweighted, weighted, has_drawings) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--methods protonet imwl", "no method 'imwl'"),
        ("--ways 60", "Lower --ways"),
        ("--shots 1 16", "Lower --shots"),
        ("--shots 0", "--shots must be"),
        ("--seeds -1", "--seeds must be"),
        ("--steps 0", "--steps must be at least 1"),
        ("--learning_rate 0", "--learning-rate must be"),
        ("--backbone conv4 --image-size 8", "--image-size of 16"),
        ("--methods wml --flat-target", "cannot use --flat-target"),
    ],
)
def test_invalid_flags_are_named_and_leave_no_record(tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        run_experiment(tmp_path, flags)
    assert list(tmp_path.rglob("*.json")) == []


def test_missing_mini_imagenet_names_its_origin(tmp_path):
    for flags in ("", f"--data {tmp_path / 'absent'}"):
        with pytest.raises(SystemExit, match=r"image-net\.org"):
            run_experiment(tmp_path, flags, mini_imagenet.EXPERIMENT)


def test_scale_sets_defaults_and_flags_override_them():
    _, config = parse_config(mini_imagenet.EXPERIMENT, "--scale paper")
    assert config.data.image_size == 84
    assert config.optimizer.steps * config.batch.tasks_per_step == 250_000
    _, config = parse_config(omniglot.EXPERIMENT, "--steps 7 --scale=paper --test-queries None")
    assert (config.optimizer.steps, config.task.ways, config.evaluation.test_queries) == (
        7,
        20,
        None,
    )
    expected = {"filters": 64, "precision": "float32", "global_pooling": "none"}
    assert config.backbone.options == expected
    assert parse_config(omniglot.EXPERIMENT, "")[0] == "quick"


def test_shift_suite_gives_each_variant_its_cases_and_settings():
    flags = shift_suite.SuiteFlags(methods=("oracle", "iwml-kde"), cases=(2, 4, 5), seeds=(3,))
    specs = {spec.name: spec for spec in shift_suite._list_runs(flags, iwml.RunConfig())}
    assert list(specs) == ["case2-oracle-seed3", "case2-iwml-kde-seed3", "case4-oracle-seed3"]
    assert specs["case2-iwml-kde-seed3"].config.explicit_settings == {"estimator": "kde"}
    assert specs["case4-oracle-seed3"].config.task.ways == 20
    with pytest.raises(iwml.UserError, match="`cases` takes"):
        dataclasses.replace(flags, cases=(8,))
