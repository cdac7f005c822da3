import pytest

from iwml_jax.report.suite_tables import create_paired_rows, format_suite_tables


def create_records(accuracies, **keys):
    return [
        {"method": method, "shots": 1, "seed": seed, "accuracy": accuracy} | keys
        for method, seed_accuracies in accuracies.items()
        for seed, accuracy in enumerate(seed_accuracies)
    ]


def test_rows_are_paired_with_their_baseline_and_count_seeds():
    accuracies = {"protonet": [0.5, 0.6], "iwml": [0.6, 0.72], "maml": [0.1, 0.2]}
    accuracies["iwml-maml"] = [0.4]
    markdown = format_suite_tables(create_records(accuracies, case=1), list(accuracies), [])
    assert "| iwml | 66.0 (+11.0 ± 12.7) | 2 |" in markdown
    assert "| iwml-maml | 40.0 (+30.0) | 1 |" in markdown
    assert "± its 95% interval over seeds" in markdown


def test_cell_omits_seeds_that_its_baseline_lacks():
    runs = create_records({"protonet": [0.5], "iwml": [0.6, 0.9]})
    runs += create_records({"iwml": [0.7, 0.9]}, shots=5)
    assert create_paired_rows(runs, ["iwml"])[1] == ["iwml", "60.0 (+10.0)", "80.0", "1 / 2"]


@pytest.mark.parametrize(
    ("setting", "headings"),
    [
        ("test_queries", ["--test-queries", "5", "15"]),
        (None, ["", "1-shot, test-queries 5", "1-shot, test-queries 15"]),
    ],
)
def test_each_query_count_has_its_own_column_and_baseline(setting, headings):
    runs = create_records({"maml": [0.4], "atu": [0.41]}, settings={"test_queries": 15})
    runs += create_records({"maml": [0.3], "atu": [0.28]}, settings={"test_queries": 5})
    assert create_paired_rows(runs, ["maml", "atu"], setting) == [
        [*headings, "seeds"],
        ["maml", "30.0", "40.0", "1"],
        ["atu", "28.0 (-2.0)", "41.0 (+1.0)", "1"],
    ]


@pytest.mark.parametrize(
    ("method", "keys", "expected"),
    [
        ("fomaml", {}, "+10.0"),
        ("anil", {}, "+10.0"),
        ("meta-sgd", {}, "+10.0"),
        ("iwml-paper-metamix", {}, "+10.0"),
        ("iwml-autoencoder", {}, "-10.0"),
        ("cnp", {}, "-10.0"),
        ("reptile", {"baseline": "maml"}, "+10.0"),
        ("not-maml", {"baseline": "protonet"}, "-10.0"),
    ],
)
def test_baseline_of_method(method, keys, expected):
    runs = create_records({"protonet": [0.5], "maml": [0.3]})
    runs += create_records({method: [0.4]}, **keys)
    assert create_paired_rows(runs, [method])[1] == [method, f"40.0 ({expected})", "1"]
