"""ProtoNet, CNP and the autoencoder."""

import jax
import numpy as np
import pytest

from iwml_jax.learners.autoencoder import with_autoencoder
from iwml_jax.learners.cnp import cnp
from iwml_jax.learners.protonet import protonet
from tests.learners.reference import NETWORK, apply_backbone, sample_params


def test_protonet_logits_are_negative_squared_distances_to_class_means(rng):
    support, query = np.split(np.float32(rng.normal(size=(9, 3))), [5])
    labels = np.array([1, 0, 1, 1, 0])
    means = np.stack([support[labels == label].mean(0) for label in (0, 1)])
    logits = jax.jit(protonet(NETWORK, 2).predict)({}, support, labels, query)
    np.testing.assert_allclose(logits, -((query[:, None] - means) ** 2).sum(-1), atol=1e-5)


def test_protonet_loss_ignores_a_class_with_no_support_item(task):
    def evaluate_loss(ways):
        def compute_loss(support):
            return protonet(NETWORK, ways).loss({}, task._replace(support=support))

        return jax.jit(jax.value_and_grad(compute_loss))(task.support)

    for actual, expected in zip(evaluate_loss(4), evaluate_loss(3), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("regression", [False, True])
def test_cnp_depends_on_the_support_only_through_its_mean(task, rng, regression):
    learner = cnp(NETWORK, 3, regression=regression)
    params = sample_params(learner, task.support, rng)
    predict = jax.jit(learner.predict)
    support, query = np.float32(rng.normal(size=(2, 6, 4)))
    labels = np.float32(rng.normal(size=(6, 3))) if regression else np.arange(6) // 2
    expected = predict(params, support, labels, query)
    duplicated = rng.permutation(12) % 6
    actual = predict(params, support[duplicated], labels[duplicated], query)
    np.testing.assert_allclose(actual, expected, rtol=1e-3, equal_nan=False)
    assert not np.allclose(predict(params, support, labels[::-1], query), expected)
    if not regression:
        means = support.reshape(3, 2, 4).mean(1)
        np.testing.assert_allclose(predict(params, means, np.arange(3), query), expected, rtol=1e-3)


def test_autoencoder_adds_the_source_and_target_reconstruction_errors(task, rng):
    base_learner = protonet(NETWORK, 3)
    learner = with_autoencoder(base_learner, NETWORK)
    target = np.float32(rng.normal(size=(4, 7)))

    def encode_task(encode):
        return task._replace(
            support=encode(task.support), query=encode(task.query), spare=encode(target)
        )

    @jax.jit
    def compute_actual_loss(params):
        return learner.loss(params, encode_task(lambda x: learner.embed(params, None, x)[0]))

    @jax.jit
    def compute_expected_loss(params):
        def compute_error(x):
            first, last = params["decoder"]["params"].values()
            hidden = jax.nn.relu(apply_backbone(params, x) @ first["kernel"] + first["bias"])
            return ((hidden @ last["kernel"] + last["bias"] - x) ** 2).mean()

        loss = base_learner.loss(params, encode_task(lambda x: apply_backbone(params, x)))
        source = np.concatenate([task.support, task.query])
        return loss + compute_error(source) + compute_error(target)

    params = sample_params(learner, target, rng)
    np.testing.assert_allclose(compute_actual_loss(params), compute_expected_loss(params), 1e-5)
    assert learner.spec.spare_from_target
