import chex
import jax
import numpy as np
import pytest

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.views import PhotoViews
from iwml_jax.learners.pretraining import compute_contrastive_loss
from iwml_jax.parallel.sharding import create_mesh
from iwml_jax.training.class_source import ClassTaskSource
from iwml_jax.training.episode_batches import BatchShape
from iwml_jax.training.pretraining_batches import (
    ClassificationSampler,
    PairSampler,
    PretrainingBatches,
)

KEY = jax.random.key(0)


def load_batches(batches, steps, device_count=1):
    return batches.create_loader(KEY, create_mesh(device_count)).prefetch(np.int32(steps))()


def test_classification_samples_classes_by_weight_with_their_labels():
    inputs = np.repeat(np.float32([0, 1, 2]), [2, 50, 5])[:, None]
    classes = ClassDataset.from_counts(inputs, "abc", [2, 50, 5]).reweight([3, 1, 0])
    sampler = ClassificationSampler(classes, np.zeros(3, bool))
    batches = PretrainingBatches(sampler=sampler, views=None, max_input_count=600)
    batch = load_batches(batches, range(5))
    assert batch.inputs.shape == (5, 3, 200, 1)
    labels = batch.tasks.query_labels[:, :, 0]
    np.testing.assert_array_equal(batch.inputs[..., 0], labels)
    np.testing.assert_allclose(np.bincount(labels.ravel()) / labels.size, [0.75, 0.25], atol=0.03)


def test_pairs_are_of_distinct_inputs_and_cover_a_large_target():
    sampler = PairSampler(np.arange(1100.0)[:, None])
    batches = PretrainingBatches(sampler=sampler, views=None, max_input_count=120)
    batch = load_batches(batches, range(200))
    values = np.asarray(batch.inputs)[:, 0, :, 0]
    support, query = (
        np.take_along_axis(values, np.asarray(indices)[:, 0, 0], axis=1)
        for indices in (batch.tasks.support, batch.tasks.query)
    )
    np.testing.assert_array_equal(support, query)
    assert {len(set(row)) for row in support} == {60}
    assert len(np.unique(support)) == 1100


def test_views_are_fresh_and_depend_only_on_the_step(rng):
    sampler = PairSampler(rng.integers(0, 256, (3, 8, 8, 3), np.uint8))
    batches = PretrainingBatches(sampler=sampler, views=PhotoViews(size=(4, 4)), max_input_count=20)
    assert batches.input_count == 6
    first = np.asarray(load_batches(batches, [0, 1]).inputs)
    assert len(np.unique(first.reshape(12, -1), axis=0)) == 12
    chex.assert_trees_all_equal(load_batches(batches, [1, 2], device_count=8).inputs[0], first[1])


def test_contrastive_loss_compares_centred_directions():
    # After centring, each view has cosine 1 with its partner and -1 with the other two.
    features = np.float32([[11, 5], [9, 5]])
    expected = np.log(1 + 2 * np.exp(-2 / 0.2))
    assert float(compute_contrastive_loss(features, features)) == pytest.approx(expected, rel=1e-3)
    assert compute_contrastive_loss(features, features[::-1]) > 10


def test_view_tasks_are_fresh_warps_of_one_image_for_each_class(rng):
    source = ClassDataset.from_counts(np.zeros((12, 8, 8, 1), np.uint8), "abc", [4, 4, 4])
    levels = np.uint8([50, 100, 150, 200]).reshape(4, 1, 1, 1)
    images = levels + rng.integers(0, 20, (4, 8, 8, 1), np.uint8)
    shape = BatchShape(ways=2, shots=1, queries=2, task_count=8)
    mixed = ClassTaskSource(source).add_view_tasks(images, 0.75, shape)
    batch = mixed.create_loader(KEY, shape, create_mesh()).prefetch(np.arange(25))()
    tasks = np.asarray(batch.inputs).reshape(200, 2, 3, 64)
    view_tasks = tasks[tasks.any((1, 2, 3))]
    assert len(view_tasks) == pytest.approx(150, abs=20)
    assert not np.ptp(view_tasks // 50, axis=(2, 3)).any()
    assert len(np.unique(view_tasks.reshape(-1, 64), axis=0)) == 6 * len(view_tasks)
