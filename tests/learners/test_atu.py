import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize
from scipy.spatial.distance import cdist

from iwml_jax.data.task import split_task
from iwml_jax.errors import UserError
from iwml_jax.learners.adaptation import Adapter
from iwml_jax.learners.atu import atu, compute_gradient_cosine, sample_mixed_targets
from iwml_jax.learners.labels import create_class_mean_matrix
from iwml_jax.learners.transport import compute_earth_movers_distance
from iwml_jax.models.upsampler import Upsampler, _extract_strided_patches
from tests.learners.reference import (
    INNER,
    KEY,
    NETWORK,
    adapt_params,
    compute_maml_loss,
    sample_params,
)


def test_earth_movers_distance_approaches_the_optimal_assignment(rng):
    x, y = np.float32(rng.random((2, 6, 4, 4, 1)))
    cost = cdist(x.reshape(6, -1), y.reshape(6, -1), "sqeuclidean")
    expected = cost[optimize.linear_sum_assignment(cost)].mean()
    compute_distance = jax.jit(compute_earth_movers_distance)
    np.testing.assert_allclose(compute_distance(x, y, 8e-3, 5000), expected, rtol=5e-3)
    assert expected * 0.97 < compute_distance(x, y) < expected + 0.01 * np.log(6)


def test_identical_sparse_images_are_matched_one_to_one(rng):
    images = np.float32(rng.random((30, 28, 28, 1)) < 0.01)
    assert jax.jit(compute_earth_movers_distance)(images, images[::-1]) < 1e-3


def test_frozen_blocks_are_not_adapted_but_receive_second_order_gradients(rng):
    task = split_task(np.float32(rng.normal(size=(3, 3, 5))), 1)
    learner = Adapter(NETWORK, 3, INNER, frozen_blocks=1).learner()
    params = sample_params(learner, task.support, rng)
    step_sizes = optax.tree.full_like(params, 0.3)
    step_sizes["backbone"]["Dense_0"] = optax.tree.zeros_like(params["backbone"]["Dense_0"])
    expected = jax.jit(jax.grad(compute_maml_loss))(params, task, step_sizes=step_sizes)
    chex.assert_trees_all_close(jax.jit(jax.grad(learner.loss))(params, task), expected, atol=1e-5)


def test_strided_patches_compute_a_strided_convolution(rng):
    x = np.float32(rng.normal(size=(2, 7, 9, 3)))
    kernel = np.float32(rng.normal(size=(4, 4, 3, 5)))
    layout = ("NHWC", "WHIO", "NHWC")
    expected = jax.lax.conv_general_dilated(x, kernel, (2, 2), [(1, 1)] * 2, None, None, layout)
    actual = jax.jit(_extract_strided_patches)(x) @ kernel.reshape(-1, 5)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("inputs", [np.ones((2, 7)), np.ones((2, 7, 1, 1)), {"x": np.ones((2, 7))}])
def test_inputs_that_are_not_images_raise(inputs):
    with pytest.raises(UserError, match="ATU generates images"):
        atu(NETWORK, 3).init(KEY, inputs)


@pytest.mark.slow
def test_generator_and_backbone_receive_the_gradients_of_their_own_losses(rng):
    items = jnp.asarray(rng.random((3, 2, 8, 8, 1)))
    task = split_task(items, 1)._replace(spare=items[:, 0] ** 3, key=KEY, step=5)
    options = {"filters": 2, "pretraining_steps": 5, "cosine_gradient": True, "adapt": "all"}
    learner = atu(NETWORK, 3, INNER, **options)
    target_key, replace_key, select_key, _ = jax.random.split(KEY, 4)
    assert jax.random.bernoulli(replace_key, 0.8)  # the generator replaces this task
    images = np.concatenate([task.support, task.query])
    labels = np.arange(6) % 3

    def compute_expected_losses(params):
        generated, _ = Upsampler(2).apply(
            {"params": params["generator"]},
            images,
            create_class_mean_matrix(labels, 3),
            task.spare,
            mutable="batch_stats",
        )
        targets = sample_mixed_targets(target_key, images, labels, task.spare, 3)

        def evaluate_generated_task(images):
            generated_task = task._replace(support=images[:3], query=images[3:])
            cosine = compute_gradient_cosine(Adapter(NETWORK, 3, INNER), params, generated_task)
            phi = adapt_params(params, task, step_count=1)
            return compute_maml_loss(phi, generated_task, step_count=1), cosine

        losses, cosines = jax.vmap(evaluate_generated_task)(generated)
        distance = jax.vmap(compute_earth_movers_distance)(generated, targets).mean()
        backbone_loss = losses[jax.random.randint(select_key, (), 0, 2)]
        return jnp.stack([backbone_loss, distance + 0.5 * (cosines - losses).sum()])

    params = sample_params(learner, images, rng)
    actual = jax.jit(jax.grad(learner.loss))(params, task)
    jacobian = jax.jit(jax.jacrev(compute_expected_losses))(params)
    for name, index in {"backbone": 0, "head": 0, "generator": 1}.items():
        expected = jax.tree.map(lambda rows, index=index: rows[index], jacobian[name])
        chex.assert_trees_all_close(actual[name], expected, atol=1e-4, rtol=1e-3)
        assert optax.tree.norm(expected) > 1e-3
