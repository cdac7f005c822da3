import json

import jax
import numpy as np
import pytest

import iwml_jax as iwml
from experiments import sinusoid
from iwml_jax.cli.experiment import main
from iwml_jax.datasets.sinusoids import sample_sinusoids

CONFIG = iwml.RunConfig(widths=(16,), steps=300, learning_rate=1e-2, queries=5, compare=False)


def sample_lines(seed, count):
    """Returns tasks y = ax, whose points are sorted by x."""
    rng = np.random.default_rng(seed)
    inputs = np.sort(rng.uniform(-1, 1, (count, 20)), axis=1)
    return iwml.RegressionTasks(inputs, inputs * rng.normal(size=(count, 1)))


def run_experiment(directory, flags):
    common = "--shots 5 --steps 1500 --test-tasks 200 --validation-tasks 200"
    main(sinusoid.EXPERIMENT, [*f"{common} {flags}".split(), "--workdir", str(directory)])


@pytest.mark.parametrize(("rare_fraction", "frequency", "min_x"), [(0.0, 1, -5), (1.0, 2, 0)])
def test_sinusoids_lie_in_the_stated_ranges(rare_fraction, frequency, min_x):
    tasks = sample_sinusoids(jax.random.key(0), 200, 20, rare_fraction)
    x, y = tasks.inputs, tasks.values
    basis = np.concatenate([np.sin(frequency * x), -np.cos(frequency * x)], axis=-1)
    coefficients = np.linalg.pinv(basis) @ y
    np.testing.assert_allclose(basis @ coefficients, y, atol=1e-4)
    cosine, sine = coefficients.T[0]
    ranges = [
        (x, (min_x, 5)),
        (np.hypot(cosine, sine), (0.1, 5)),
        (np.arctan2(sine, cosine), (0, np.pi)),
    ]
    for values, expected in ranges:
        np.testing.assert_allclose((values.min(), values.max()), expected, atol=0.1)


def test_regression_on_arrays_learns_predicts_and_loads(tmp_path, caplog):
    source, test = sample_lines(0, 200), sample_lines(1, 30)
    leaked = iwml.RegressionTasks(
        np.concatenate([test.inputs, source.inputs[:4]]),
        np.concatenate([test.values, source.values[:4]]),
    )
    result = iwml.run(source, None, leaked, "cnp", CONFIG, shots=5)
    assert "Excluded 4 of the 34 tasks" in caplog.text
    assert len(result.scores) == 30  # Each test task counts once.
    assert result.mse < 0.25 * np.var(test.values)
    result.regressor.save(tmp_path / "model.npz")
    support = np.linspace(-1, 1, 5)
    actual = iwml.load_regressor(tmp_path / "model.npz").predict(support, -support, [0.8, -0.8])
    np.testing.assert_allclose(actual, [[-0.8], [0.8]], atol=0.4)
    with pytest.raises(iwml.UserError, match="load_regressor"):
        iwml.load_classifier(tmp_path / "model.npz")


@pytest.mark.parametrize(
    ("inputs", "values", "message"),
    [((8,), (8,), "`inputs` must be"), ((8, 5), (8, 6), "`values` must be")],
)
def test_invalid_tasks_are_named(inputs, values, message):
    with pytest.raises(iwml.UserError, match=message):
        iwml.RegressionTasks(np.zeros(inputs), np.zeros(values))


@pytest.mark.slow
def test_weights_help_under_the_shift_and_adaptation_lowers_the_error(tmp_path):
    run_experiment(tmp_path, "--split shift --methods maml iwml-maml")
    weighted, unweighted = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert weighted["mse"] < 0.75 * unweighted["mse"]
    errors = weighted["mse_by_inner_steps"]
    assert len(errors) == 11
    assert errors[0] > errors[1] == pytest.approx(weighted["mse"])
    assert (tmp_path / "maml-5shot-seed0/fits.png").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--methods iwml", "only classification"), ("--sweep colour 1", "--sweep takes a setting")],
)
def test_invalid_experiment_is_refused(tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        run_experiment(tmp_path, flags)
