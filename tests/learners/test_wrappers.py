"""The weight generator, task uncertainty and the initialisation pool."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from iwml_jax.data.task import Task
from iwml_jax.evaluation.prediction import predict
from iwml_jax.learners.base import Learner, StepHooks
from iwml_jax.learners.initialisation_pool import with_initialisation_pool
from iwml_jax.learners.uncertainty import with_uncertainty
from iwml_jax.learners.weight_generator import with_weight_generator
from iwml_jax.parallel.sharding import create_mesh
from iwml_jax.training.state import separate_tasks
from iwml_jax.training.step import init_state, make_step

KEY = jax.random.key(0)
# Predicts one constant, and has a squared-error loss.
CONSTANT_LEARNER = Learner(
    init=lambda key, inputs: {"constant": jnp.zeros(())},
    loss=lambda params, task: jnp.square(task.query - params["constant"]).mean(),
    predict=lambda params, support, labels, query: params["constant"] + 0 * query,
    support_loss=lambda params, support, labels: jnp.square(support - params["constant"]).mean(),
)


def create_scalar_batch(support, query, weights=None):
    support = np.float32(support).reshape(-1, 1, 1)
    query = np.float32(query).reshape(-1, 1, 1)
    return separate_tasks(Task(support, support, query, query), weights)


@pytest.mark.parametrize("device_count", [1, 8])
def test_weight_generator_multiplies_the_batch_weights(device_count):
    support = np.array([1.0, 2, 1, 5, 0])
    query = np.array([2.0, 1, 3, 1, 1])
    batch_weights = np.array([1.0, 1, 2, 1, 0.5])
    gaps = query**2 - support**2
    weights = (gaps - gaps.min()) / (gaps - gaps.min())[support < 5].sum()
    weights[3] = 1  # the only support loss above the upper quartile
    expected = (batch_weights * weights / weights.sum() * 2 * query).sum()

    learner = with_weight_generator(CONSTANT_LEARNER)
    optimizer = optax.sgd(1.0)
    step = make_step(learner, optimizer, mesh=create_mesh(device_count), micro_batch=2)
    state = init_state(KEY, learner, optimizer, support)
    state, _ = step(state, create_scalar_batch(support, query, batch_weights))
    np.testing.assert_allclose(state.model.params["constant"], expected, rtol=1e-5)


@pytest.mark.parametrize(("regression", "factor"), [(False, 2), (True, 1)])
def test_learned_variance_converges_to_its_optimum(regression, factor):
    learner = with_uncertainty(CONSTANT_LEARNER, 3, regression=regression)
    learner = learner._replace(hooks=StepHooks(optimizers=(("constant", optax.set_to_zero()),)))
    optimizer = optax.sgd(1.0)
    query = np.array([0.5, 1, 2])
    state = init_state(KEY, learner, optimizer, query)
    step = make_step(learner, optimizer, mesh=create_mesh(1))
    batch = create_scalar_batch(query, query)
    for _ in range(100):
        state, _ = step(state, batch)
    variances = np.exp(state.model.params["log_variance"])
    np.testing.assert_allclose(variances, factor * query**2, rtol=1e-3)


def test_optimal_variance_gives_the_gradient_of_half_the_log_loss():
    loss = with_uncertainty(CONSTANT_LEARNER, None).loss
    gradient = jax.grad(loss)({"constant": 1.0}, Task(*[jnp.array([4.0])] * 4))
    np.testing.assert_allclose(gradient["constant"], -1 / 3, rtol=1e-5)


def test_pool_selects_the_recent_params_with_minimum_support_loss():
    learner = with_initialisation_pool(CONSTANT_LEARNER, kept=3)
    optimizer = optax.sgd(0.25)
    state = init_state(KEY, learner, optimizer, jnp.ones(1))
    step = make_step(learner, optimizer, mesh=create_mesh(1))
    pool = [0.0] * 3
    for support, query in [(0, 8), (9, 8), (1, 2), (5.2, -4), (3, 0), (0, 9)]:
        selected = min(pool, key=lambda constant, support=support: abs(constant - support))
        pool = [*pool[1:], (selected + query) / 2]
        state, _ = step(state, create_scalar_batch([support], [query]))
        assert state.model.params["constant"] == pool[-1]
    for constant in pool:
        inputs = np.float32([[constant + 0.01]])
        assert predict(learner, state.model, inputs, inputs, inputs) == constant
