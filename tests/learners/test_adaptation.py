"""MAML and its variants, against a reference implementation."""

import chex
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from iwml_jax.data.task import split_task
from iwml_jax.learners.adaptation import Adapter, InnerLoop
from iwml_jax.learners.anil import anil
from iwml_jax.learners.maml import fomaml, maml
from iwml_jax.learners.meta_sgd import meta_sgd
from iwml_jax.learners.metamix import compute_mixed_loss
from iwml_jax.models.backbones import Conv4
from iwml_jax.models.linen import linen_network
from tests.learners import reference
from tests.learners.reference import INNER, NETWORK, sample_params

BATCH_NORM_NETWORK = linen_network(nn.Sequential([nn.Dense(4), nn.BatchNorm(), nn.tanh]))


def assert_same_value_and_gradient(actual_loss, expected_loss, params, task):
    actual = jax.jit(jax.value_and_grad(actual_loss))(params, task)
    expected = jax.jit(jax.value_and_grad(expected_loss))(params, task)
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("network", "item_shape", "step_count"),
    [
        (BATCH_NORM_NETWORK, (5,), 1),
        (BATCH_NORM_NETWORK, (5,), 3),
        pytest.param(linen_network(Conv4(4)), (16, 16, 1), 2, marks=pytest.mark.slow),
    ],
)
def test_maml_gradient_matches_finite_differences(rng, network, item_shape, step_count):
    with jax.enable_x64():
        learner = maml(network, 3, InnerLoop(0.1, step_count))
        task = split_task(rng.random((3, 4, *item_shape)), 2)
        params = jax.tree.map(np.float64, sample_params(learner, task.support, rng))
        vector, unravel = ravel_pytree(params)
        evaluate = jax.jit(jax.value_and_grad(lambda vector: learner.loss(unravel(vector), task)))
        _, gradient = evaluate(vector)
        for offset in 1e-8 * rng.normal(size=(3, len(vector))):
            expected = (evaluate(vector + offset)[0] - evaluate(vector - offset)[0]) / 2
            np.testing.assert_allclose(gradient @ offset, expected, rtol=1e-5)


def test_maml_predicts_after_test_steps_of_gradient_descent(task, params):
    learner = maml(NETWORK, 3, InnerLoop(0.3, steps=1, test_steps=2))
    phi = jax.jit(reference.adapt_params)(params, task)
    expected = reference.apply_head(phi, reference.apply_backbone(phi, task.query))
    actual = jax.jit(learner.predict)(params, task.support, task.support_labels, task.query)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("create_learner", [maml, anil])
@pytest.mark.parametrize("transductive", [False, True])
def test_queries_are_independent_unless_transductive(task, rng, create_learner, transductive):
    learner = create_learner(BATCH_NORM_NETWORK, 3, InnerLoop(transductive=transductive))
    params = sample_params(learner, task.support, rng)
    predict = jax.jit(learner.predict)
    other_queries = np.concatenate([task.query[:1], 3 * task.query[1:]])
    first, second = (
        predict(params, task.support, task.support_labels, query)[0]
        for query in (task.query, other_queries)
    )
    assert np.isfinite([first, second]).all()
    assert np.allclose(first, second, atol=1e-6) != transductive
    assert learner.spec.is_transductive == transductive


def test_fomaml_gradient_is_the_query_gradient_at_phi(task, params):
    actual = jax.jit(jax.grad(fomaml(NETWORK, 3, INNER).loss))(params, task)
    phi = jax.jit(reference.adapt_params)(params, task)
    expected = jax.jit(jax.grad(reference.compute_loss))(phi, task.query, task.query_labels)
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


def test_anil_is_maml_with_step_size_zero_in_the_backbone(task, params):
    step_sizes = optax.tree.zeros_like(params) | {"head": optax.tree.full_like(params["head"], 0.3)}
    assert_same_value_and_gradient(
        anil(NETWORK, 3, INNER).loss,
        lambda params, task: reference.compute_maml_loss(params, task, step_sizes=step_sizes),
        params,
        task,
    )


def test_meta_sgd_learns_a_step_size_for_each_parameter(task, rng):
    def compute_expected_loss(params, task):
        return reference.compute_maml_loss(params, task, step_sizes=params["step_sizes"])

    learner = meta_sgd(NETWORK, 3, INNER)
    params = sample_params(learner, task.support, rng)
    assert_same_value_and_gradient(learner.loss, compute_expected_loss, params, task)


def test_metamix_interpolates_activations_and_losses(task, params):
    indices = np.array([5, 0, 1, 2, 3, 4, 0, 2, 4])

    @jax.jit
    def compute_actual_loss(block_index, ratio):
        adapter = Adapter(NETWORK, 3, INNER)
        return compute_mixed_loss(adapter, params, task, block_index, ratio, indices)

    phi = jax.jit(reference.adapt_params)(params, task)
    maml_loss = reference.compute_loss(phi, task.query, task.query_labels)
    np.testing.assert_allclose(compute_actual_loss(1, 1.0), maml_loss, rtol=1e-5)
    support = task.support[indices]
    hidden_by_block = [
        reference.apply_layer(phi, 0, 0.3 * task.query + 0.7 * support),
        0.3 * reference.apply_layer(phi, 0, task.query)
        + 0.7 * reference.apply_layer(phi, 0, support),
    ]
    for block_index, hidden in enumerate(hidden_by_block):
        logits = reference.apply_head(phi, reference.apply_layer(phi, 1, hidden))
        expected = 0.3 * reference.compute_cross_entropy(logits, task.query_labels)
        expected += 0.7 * reference.compute_cross_entropy(logits, task.support_labels[indices])
        np.testing.assert_allclose(compute_actual_loss(block_index, 0.3), expected, rtol=1e-5)
