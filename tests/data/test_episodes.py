import jax
import numpy as np
import pytest
from scipy.stats import chisquare

from iwml_jax.data.class_dataset import ClassDataset, join_domains
from iwml_jax.data.episodes import (
    INVALID_ROW,
    create_class_table,
    sample_pool,
    sample_task_blocks,
    sample_tasks,
    weighted_classes,
)
from iwml_jax.data.unlabelled import sample_unlabelled_tasks

KEY = jax.random.key(0)


def create_classes(counts):
    """Creates classes whose images are one pixel that equals the class index."""
    labels = np.repeat(np.arange(len(counts), dtype=np.uint8), counts)
    return ClassDataset.from_counts(
        labels.reshape(-1, 1, 1, 1), list(map(str, range(len(counts)))), counts
    )


def sample_from_counts(counts, weights):
    return sample_tasks(KEY, weighted_classes(counts, weights), 20, 2, 3)


def sample_pooled_tasks(table, pool_count, class_count, ways):
    sample_pools = jax.vmap(lambda key: sample_pool(key, table, class_count, 10, ways, 3))
    rows, task_indices = map(np.asarray, sample_pools(jax.random.split(KEY, pool_count)))
    return np.concatenate([pool[tasks] for pool, tasks in zip(rows, task_indices, strict=True)])


@pytest.mark.parametrize("pooled", [False, True])
def test_tasks_have_distinct_classes_and_distinct_images(pooled):
    classes = create_classes([3, 9, 4, 30, 3, 5, 6])
    table = create_class_table(classes)
    rows = (
        sample_pooled_tasks(table, 50, 6, 4)
        if pooled
        else np.asarray(sample_tasks(KEY, table, 500, 4, 3))
    )
    labels = classes.inputs.ravel()[rows]
    assert (labels == labels[..., :1]).all()
    assert all(len(set(task[:, 0])) == 4 for task in labels)
    assert all(len(set(task.ravel())) == 12 for task in rows)


def test_every_ordered_choice_of_images_is_equally_likely():
    rows = np.asarray(sample_tasks(KEY, create_class_table(create_classes([5, 5])), 6000, 2, 3))
    _, counts = np.unique(rows.reshape(-1, 3) % 5, axis=0, return_counts=True)
    assert len(counts) == 5 * 4 * 3
    assert chisquare(counts).pvalue > 1e-3


def test_domains_keep_their_probabilities_and_never_mix():
    source = join_domains([create_classes([3] * 6), create_classes([3] * 40)], [0.8, 0.2])
    is_first_domain = (
        np.asarray(sample_tasks(KEY, create_class_table(source), 4000, 5, 2))[..., 0] < 18
    )
    assert (is_first_domain == is_first_domain[:, :1]).all()
    assert is_first_domain.mean() == pytest.approx(0.8, abs=0.025)


def test_class_weights_apply_even_if_the_pool_contains_every_class():
    table = create_class_table(create_classes([3] * 40).reweight([4] * 10 + [1] * 30))
    is_upweighted = np.asarray(sample_tasks(KEY, table, 4000, 2, 3)) < 30
    assert is_upweighted.mean() == pytest.approx(4 / 7, abs=0.03)
    for size in (15, 40):
        assert (sample_pooled_tasks(table, 400, size, 2) < 30).mean() == pytest.approx(
            4 / 7, abs=0.04
        )


def test_labels_are_independent_of_class_weights():
    table = create_class_table(create_classes([2] * 8).reweight([1e4] + [1] * 7))
    is_upweighted = np.asarray(sample_tasks(KEY, table, 2000, 4, 1))[..., 0] < 2
    np.testing.assert_allclose(is_upweighted.mean(0), 0.25, atol=0.04)


def test_classes_of_weight_zero_are_used_only_to_complete_a_task():
    table = create_class_table(create_classes([3] * 8).reweight([1, 1] + [0] * 6))
    assert (sample_pooled_tasks(table, 20, 6, 2) < 6).all()
    assert all(len(set(task.ravel() // 3)) == 4 for task in sample_pooled_tasks(table, 20, 6, 4))


def test_unlabelled_tasks_do_not_leak_labels_through_their_order():
    target = sample_unlabelled_tasks(KEY, create_classes([20] * 10), 30, 5, 6)
    assert target._fields == ("inputs", "tasks")
    labels = target.inputs.ravel()
    assert all(
        sorted(np.unique(labels[task], return_counts=True)[1]) == [6] * 5 for task in target.tasks
    )
    assert np.mean(labels[1:] == labels[:-1]) < 0.2  # expected: 0.1
    assert np.mean(np.diff(labels[target.tasks]) == 0) < 0.25  # expected: 0.17


@pytest.mark.parametrize(
    ("counts", "weights", "message"),
    [
        ([5, 5, 5], [1, np.nan, 1], "`weights` must be finite"),
        ([5, 5, 5], [1, np.inf, 1], "`weights` must be finite"),
        ([5, 5, 5], [1, -1, 1], "`weights` must be finite"),
        ([5, 5, 5], [0, 0, 0], "`weights` must be finite"),
        ([5, -5, 5], [1, 1, 1], "`counts` must be non-negative integers"),
        ([5, 4.5, 5], [1, 1, 1], "`counts` must be non-negative integers"),
        ([2, 2, 2], [1, 1, 1], "`items` is 3"),
        ([5, 5, 2], [0, 0, 1], "`items` is 3"),
        ([5, 2, 2], [1, 1, 1], "`ways` is 2, but a domain has only 1"),
    ],
)
def test_invalid_table_raises_eagerly_and_gives_invalid_rows_under_jit(counts, weights, message):
    with pytest.raises(ValueError, match=message):
        sample_from_counts(counts, weights)
    rows = jax.jit(sample_from_counts)(np.float32(counts), np.float32(weights))
    np.testing.assert_array_equal(rows, INVALID_ROW)


def test_traced_and_concrete_tables_give_the_same_rows():
    counts = np.float32([5, 2, 5])
    weights = np.float32([1, 9, 2])
    rows = jax.jit(sample_from_counts)(counts, weights)
    np.testing.assert_array_equal(rows, sample_from_counts(counts, weights))
    assert set(np.ravel(rows).tolist()) == {*range(5), *range(7, 12)}


def test_blocks_give_the_tasks_of_one_call():
    rng = np.random.default_rng(0)
    table = weighted_classes(rng.integers(2, 9, 40), rng.random(40))
    key = jax.random.key(3)
    expected = sample_tasks(key, table, 300, 5, 4)
    np.testing.assert_array_equal(sample_task_blocks(key, table, 300, 5, 4), expected)
