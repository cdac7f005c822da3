import numpy as np
import pytest

from iwml_jax.report.comparison import load_columns
from iwml_jax.report.verdict import create_effect_table, format_verdict


@pytest.fixture
def get_verdict(tmp_path):
    return lambda results: format_verdict(load_columns(results, tmp_path))


def test_reference_gives_interval_over_seeds(create_run, get_verdict):
    results = [
        create_run("iwml", mean, seed=seed, references={"without_target": 0.5})
        for seed, mean in enumerate([0.59, 0.6, 0.61])
    ]
    results += [create_run("protonet", 0.9, seed=seed) for seed in range(3)]
    assert get_verdict(results[:3]) == (
        "The unlabelled target helped: the accuracy of iwml differs from that of iwml without the "
        "target by +10.0 points (1-shot; 95% interval +7.5 to +12.5, over 3 seeds)."
    )
    assert get_verdict(results) == get_verdict(results[:3])


def test_one_seed_gives_interval_over_tasks(create_run, get_verdict):
    results = [create_run("protonet", [0.59, 0.6, 0.61]), create_run("iwml", [0.5, 0.5, 0.5])]
    assert get_verdict(results) == (
        "The unlabelled target hurt: the accuracy of iwml differs from that of protonet by -10.0 "
        "points (1-shot; 95% interval -12.5 to -7.5, over 3 test tasks of one seed)."
    )


@pytest.mark.parametrize(
    ("metric", "means", "expected"),
    [
        ("mse", [0.39, 0.4, 0.41], "The unlabelled target helped:"),
        ("mse", [0.59, 0.6, 0.61], "The unlabelled target hurt:"),
        ("mse", [np.nan, 0.4, 0.4], "Cannot tell"),
        ("accuracy", [0.45, 0.6, 0.7], "Cannot tell"),
        ("accuracy", [0.5, 0.5, 0.5], "The unlabelled target neither helped nor hurt:"),
    ],
)
def test_outcome(create_runs, get_verdict, metric, means, expected):
    results = create_runs({"maml": [0.5] * 3, "iwml-maml": means}, metric=metric)
    assert get_verdict(results).startswith(expected)


@pytest.mark.parametrize(
    ("method", "keys"),
    [("iwml-anil", {}), ("custom", {"learner": "anil", "weighting": "mine", "baseline": "maml"})],
)
def test_control_is_the_same_learner(create_runs, get_verdict, method, keys):
    unweighted = create_runs({"maml": [0.1, 0.2], "anil": [0.5, 0.6]})
    assert get_verdict(unweighted).startswith("Cannot tell")
    verdict = get_verdict(unweighted + create_runs({method: [0.55, 0.65]}, **keys))
    assert f"{method} differs from that of anil by +5.0 points" in verdict


@pytest.mark.parametrize(
    "keys", [{"seed": 1}, {"settings": {"head": "linear"}}, {"settings": {"test_queries": 5}}]
)
def test_incomparable_run_is_no_control(create_run, get_verdict, keys):
    verdict = get_verdict([create_run("iwml", 0.9), create_run("protonet", 0.1, **keys)])
    assert verdict.startswith("Cannot tell whether the unlabelled target helped: run protonet")


def test_source_tasks_give_no_verdict(create_run, get_verdict):
    run = create_run(
        "iwml", 0.9, references={"without_target": 0.1}, tested_on="held-out source classes"
    )
    assert get_verdict([run]).startswith("Cannot tell")
    assert "--test" in get_verdict([run])


def test_verdict_reports_default_method_and_not_the_best(create_runs, get_verdict, tmp_path):
    results = create_runs({"protonet": [0.5, 0.6], "wml": [0.8, 0.9], "iwml": [0.4, 0.5]})
    assert get_verdict(results).startswith("The unlabelled target hurt: the accuracy of iwml ")
    assert get_verdict(results).endswith("the outcome differs in 1 of the 2 comparisons.")
    _, *rows = create_effect_table(load_columns(results, tmp_path)).rows
    expected = [("wml", "+30.0", "helped"), ("iwml", "-10.0", "hurt")]
    assert [(row[0], row[3], row[-1]) for row in rows] == expected
