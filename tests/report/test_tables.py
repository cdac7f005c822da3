import csv
import subprocess
import sys

import numpy as np
import pytest

from iwml_jax.report.tables import render_tables

MEANS = {"a": [0.5, 0.7, 0.9], "b": [0.51, 0.68, 0.9], "c_1": [0.45, 0.64, 0.85]}


def render_texts(results, directory):
    return {name: content.decode() for name, content in render_tables(results, directory).items()}


def render_cells(results, directory):
    rows = csv.DictReader(render_texts(results, directory)["table.csv"].splitlines())
    return {(row["method"], row["column"]): row for row in rows}


def render_means(results, directory):
    return {key: float(row["mean"]) for key, row in render_cells(results, directory).items()}


@pytest.mark.parametrize(("metric", "expected"), [("accuracy", {"a", "b"}), ("mse", {"c_1"})])
def test_best_includes_cells_without_significant_difference(
    create_runs, tmp_path, metric, expected
):
    cells = render_cells(create_runs(MEANS, metric=metric), tmp_path)
    assert {method for (method, _), row in cells.items() if row["best"] == "True"} == expected


def test_each_format_has_values_seed_count_and_definition(create_runs, tmp_path):
    results = create_runs(MEANS)
    paths = set(tmp_path.rglob("*"))
    texts = render_texts(results, tmp_path)
    assert set(tmp_path.rglob("*")) == paths
    assert "| method | 1-shot (3 seeds) |" in texts["table.md"]
    assert "| a | **70.0 ± 11.5** |" in texts["table.md"]
    assert "mean ± standard error over seeds." in texts["table.md"]
    assert r"c\_1 & 64.7 $\pm$ 11.6 \\" in texts["table.tex"]
    assert r"\caption{Accuracy, \%: mean $\pm$ standard error over seeds." in texts["table.tex"]
    assert "| a | 11 s |" in texts["times.md"]
    assert r"\caption{Mean training time" in texts["times.tex"]
    header, first_row, *_ = csv.reader(texts["table.csv"].splitlines())
    assert ",".join(header) == "method,column,mean,standard_error,best,seeds,train_seconds"
    assert [float(value) for value in first_row[2:4]] == pytest.approx([0.7, 0.2 / np.sqrt(3)])


def test_interrupted_grid_compares_matched_seeds_only(create_runs, tmp_path):
    results = create_runs({"protonet": [0.5, 0.9], "iwml": [0.6]})
    markdown = render_texts(results, tmp_path)["table.md"]
    assert "| method | 1-shot (1 seed) |" in markdown
    assert "| protonet | 50.0 ± 10.0 |" in markdown
    assert "| iwml | **60.0 ± 10.0** |" in markdown
    assert "standard error over 2 test tasks" in markdown
    assert "omits 1 run" in markdown


def test_seeds_are_matched_per_column(create_runs, tmp_path):
    results = create_runs({"a": [0.8]}, shots=10) + create_runs({"a": [0.5, 0.7]}, shots=2)
    markdown = render_texts(results, tmp_path)["table.md"]
    assert "| method | 2-shot (2 seeds) | 10-shot (1 seed) |" in markdown
    assert "over seeds or, in a column with one seed, over 2 test tasks" in markdown


def test_methods_without_common_seed_get_separate_columns(create_run, tmp_path):
    results = [create_run("a", 0.5, seed=0), create_run("b", 0.6, seed=1)]
    expected = {("a", "1-shot, seed 0"): 0.5, ("b", "1-shot, seed 1"): 0.6}
    assert render_means(results, tmp_path) == pytest.approx(expected)


def test_different_test_queries_get_separate_columns(create_run, tmp_path):
    results = [
        create_run("a", 0.5, seed=0, settings={"queries": 15, "test_queries": None}),
        create_run("a", 0.7, seed=1, settings={"queries": 15, "test_queries": 15}),
        create_run("a", 0.1, seed=2, settings={"queries": 15, "test_queries": 5}),
    ]
    expected = {("a", "1-shot, test-queries 5"): 0.1, ("a", "1-shot, test-queries 15"): 0.6}
    assert render_means(results, tmp_path) == pytest.approx(expected)


def test_different_heads_are_labelled(create_run, tmp_path):
    results = [
        create_run("a", 0.5, settings={"head": "linear"}),
        create_run("b", 0.7, settings={"head": "prototype"}),
    ]
    expected = {("a (linear head)", "1-shot"): 0.5, ("b (prototype head)", "1-shot"): 0.7}
    assert render_means(results, tmp_path) == pytest.approx(expected)


def test_format_1_run_has_the_head_of_its_learner(create_run, tmp_path):
    results = [create_run("a", 0.5), create_run("b", 0.7, settings={"head": "learner"})]
    assert list(render_means(results, tmp_path)) == [("a", "1-shot"), ("b", "1-shot")]


def test_swept_setting_is_named_once(create_run, tmp_path):
    results = [
        create_run("a", count / 100, column=f", q {count}", settings={"test_queries": count})
        for count in (5, 15)
    ]
    assert list(render_means(results, tmp_path)) == [("a", "1-shot, q 5"), ("a", "1-shot, q 15")]


def test_benchmark_cases_get_separate_columns(create_run, tmp_path):
    results = [create_run("protonet", 0.5, case=case, variant="oracle") for case in (1, 2)]
    expected = [("oracle", "1-shot, case 1"), ("oracle", "1-shot, case 2")]
    assert list(render_means(results, tmp_path)) == expected


def test_reference_is_a_row_if_every_matched_seed_has_it(create_run, tmp_path):
    results = [
        create_run("a", 0.8, seed=0, references={"without_target": 0.6, "without_training": 0.3}),
        create_run("a", 0.9, seed=1, references={"without_target": 0.8}),
    ]
    expected = {("a", "1-shot"): 0.85, ("a without the target", "1-shot"): 0.7}
    assert render_means(results, tmp_path) == pytest.approx(expected)
    assert "without" not in render_texts(results, tmp_path)["times.md"]


def test_source_tasks_rank_no_method(create_runs, tmp_path):
    results = create_runs(MEANS, tested_on="held-out source classes")
    markdown = render_texts(results, tmp_path)["table.md"]
    assert "**" not in markdown
    assert "held-out source classes" in markdown


def test_diverged_run_is_not_best(create_runs, tmp_path):
    cells = render_cells(create_runs({"a": [np.nan, 1.0], "b": [2.0, 3.0]}, metric="mse"), tmp_path)
    assert [row["best"] for row in cells.values()] == ["False", "True"]


def test_tables_do_not_import_matplotlib():
    code = "import sys, iwml_jax.report.tables; print('matplotlib' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
