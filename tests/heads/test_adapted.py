import tracemalloc

import jax
import numpy as np
import pytest
from scipy.linalg import fractional_matrix_power
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from iwml_jax.heads import whitening
from iwml_jax.heads.adapted import AdaptedHead
from iwml_jax.heads.gate import compute_graph_weight
from iwml_jax.heads.linear import RidgeHead
from tests.heads.synthetic import (
    WIDTH,
    compute_accuracy,
    compute_logits,
    create_classes,
    flatten_classes,
)

HEAD = AdaptedHead()


@pytest.fixture(scope="module")
def classes():
    """Twenty classes. The last 60 items of the first ten classes are the unlabelled target."""
    return create_classes(20, 90, noise=1.6)


@pytest.fixture(scope="module")
def unlabelled(classes):
    return flatten_classes(classes[:10, 30:])[0]


@pytest.fixture(scope="module")
def state(unlabelled):
    return HEAD.prepare(unlabelled)


def get_graph_weight(state, support, labels):
    transformed = jax.jit(HEAD.transform)(state, support)
    embeddings = transformed[:, WIDTH:-1]
    return jax.jit(compute_graph_weight, static_argnums=3)(
        embeddings, transformed[:, -1], labels, 10
    )


def test_one_whitening_iteration_matches_a_dense_reference(monkeypatch):
    monkeypatch.setattr(whitening, "_ITERATION_COUNT", 1)
    features = normalize(np.random.default_rng(0).normal(size=(200, 12)) * np.arange(1, 13))
    indices = NearestNeighbors(n_neighbors=3).fit(features).kneighbors(return_distance=False)
    differences = (features[:, None] - features[indices]).reshape(-1, 12)
    scatter = differences.T @ differences
    regularizer = 3 * np.trace(scatter) / 12 * (1 + 400 / 200)
    matrix = fractional_matrix_power(scatter + regularizer * np.eye(12), -0.5)
    actual = whitening.whiten_features(whitening.fit_whitening(features), features)
    np.testing.assert_allclose(actual, normalize(features @ matrix), atol=1e-5)


def test_whitening_suppresses_directions_that_vary_within_classes():
    classes = create_classes(10, 90, width=384, noise=0.5)
    classes[..., :12] += 9 * np.random.default_rng(1).normal(size=(10, 90, 12))
    head = AdaptedHead(head_graph=False)
    state = head.prepare(flatten_classes(classes[:, 30:])[0])
    assert compute_accuracy(RidgeHead(), {}, classes[:, :30]) < 0.7
    assert compute_accuracy(head, state, classes[:, :30]) > 0.9


def test_graph_helps_where_the_target_contains_the_classes(classes, state):
    assert compute_accuracy(RidgeHead(), {}, classes[:10, :30]) < 0.9
    assert compute_accuracy(HEAD, state, classes[:10, :30]) > 0.95


def test_graph_does_not_hurt_where_the_target_has_other_classes(classes, unlabelled, state):
    head = AdaptedHead(head_graph=False)
    expected = compute_accuracy(head, head.prepare(unlabelled), classes[10:])
    assert compute_accuracy(HEAD, state, classes[10:]) > expected - 0.02


def test_gate_opens_only_for_classes_that_are_clusters_of_the_target(classes, state):
    labels = np.arange(10)
    assert get_graph_weight(state, classes[:10, 0], labels) > 0.6
    assert get_graph_weight(state, classes[10:, 0], labels) < 0.15  # Other classes.
    assert get_graph_weight(state, classes[0, :10], labels) < 0.05  # Ten classes in one cluster.


def test_each_query_is_classified_alone(classes, state):
    queries = flatten_classes(classes[:, 1:30])[0]  # More than one block of rows.
    arguments = (HEAD, state, classes[:10, 0], np.arange(10))
    expected = compute_logits(*arguments, queries, 10)[-3:]
    np.testing.assert_allclose(compute_logits(*arguments, queries[-3:], 10), expected, atol=1e-4)


def test_fit_under_vmap_matches_separate_fits(classes, state):
    supports = jax.jit(HEAD.transform)(state, classes[:, 0]).reshape(2, 10, -1)

    def fit_task(support):
        return HEAD.fit(state, support, np.arange(10), 10).weights

    expected = [jax.jit(fit_task)(support) for support in supports]
    np.testing.assert_allclose(jax.jit(jax.vmap(fit_task))(supports), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("option", "prefix"),
    [("head_centring", "mean"), ("head_whitening", "whitening"), ("head_graph", "graph")],
)
def test_option_removes_only_its_stage(classes, unlabelled, state, option, prefix):
    head = AdaptedHead(**{option: False})
    reduced_state = head.prepare(unlabelled)
    assert set(reduced_state) == {name for name in state if not name.startswith(prefix)}
    assert compute_accuracy(head, reduced_state, classes[:10, :30], shots=5) > 0.9


@pytest.mark.parametrize(
    "target",
    [None, np.zeros((0, WIDTH)), np.eye(2, WIDTH), np.zeros((99, WIDTH)), np.ones((99, WIDTH))],
    ids=["none", "empty", "two items", "zeros", "duplicates"],
)
def test_uninformative_target_gives_an_empty_state(target):
    assert HEAD.prepare(target) == {}


def test_empty_state_gives_the_logits_of_ridge(classes):
    arguments = ({}, classes[:10, 0], np.arange(10), classes[:10, 1], 10)
    expected = compute_logits(RidgeHead(), *arguments)
    np.testing.assert_array_equal(compute_logits(HEAD, *arguments), expected)


def test_duplicates_do_not_change_the_state(unlabelled, state):
    actual = HEAD.prepare(unlabelled.repeat(12, axis=0))
    jax.tree.map(np.testing.assert_array_equal, actual, state)


@pytest.mark.parametrize("item_count", [8, 50])
def test_small_target_with_constant_columns_keeps_separable_classes_separable(item_count):
    classes = create_classes(5, 20, noise=0.2)
    classes[..., 10:] = 1
    target = classes[:, 10:].swapaxes(0, 1).reshape(-1, WIDTH)[:item_count]
    assert compute_accuracy(HEAD, HEAD.prepare(target), classes[:, :10]) == 1


def test_memory_grows_linearly_and_the_state_is_bounded():
    def measure_peak_bytes(head, features):
        tracemalloc.start()
        try:
            state = head.prepare(features)
            return tracemalloc.get_traced_memory()[1], state
        finally:
            tracemalloc.stop()

    features = np.random.default_rng(0).standard_normal((100_000, WIDTH), np.float32)
    small_peak, _ = measure_peak_bytes(HEAD, features[:1000])
    large_peak, _ = measure_peak_bytes(HEAD, features[:4000])
    capped_peak, state = measure_peak_bytes(AdaptedHead(head_max_unlabelled=1000), features)
    assert large_peak < 4.5 * small_peak
    assert capped_peak < 1.5 * small_peak
    assert state["graph_keys"].shape == (1000, WIDTH)


def create_framed_items(framing_scale):
    """Returns `[2, 4, 200, WIDTH]` features: four classes, under two independent framings."""
    rng = np.random.default_rng(1)
    contents = create_classes(4, 200, noise=0.1) * 0.1 + rng.normal(size=(4, 200, WIDTH)) * 0.1
    framings = rng.normal(size=(2, 4, 200, 60)) @ np.eye(60, WIDTH)
    return np.float32(contents + framing_scale * framings)


def prepare_with_crops(head, items):
    features, crop_features = items.reshape(2, -1, WIDTH)
    rows = np.random.default_rng(0).permutation(len(features))
    return head.prepare_with_crops(
        features, lambda n: (features[rows[:n]], crop_features[rows[:n]])
    )


def test_features_dominated_by_framing_are_whitened_by_crops():
    items = create_framed_items(framing_scale=1.0)
    state = prepare_with_crops(HEAD, items)
    without_crops = prepare_with_crops(AdaptedHead(head_crops=False), items)
    assert "graph_keys" not in state
    gain = compute_accuracy(HEAD, state, items[0]) - compute_accuracy(HEAD, without_crops, items[0])
    assert gain > 0.1


def test_stable_features_ignore_crops():
    items = create_framed_items(framing_scale=0.01)
    expected = HEAD.prepare(items[0].reshape(-1, WIDTH))
    jax.tree.map(np.testing.assert_array_equal, prepare_with_crops(HEAD, items), expected)
