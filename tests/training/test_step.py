import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from iwml_jax.data.task import Task, split_task
from iwml_jax.errors import UserError
from iwml_jax.evaluation.prediction import predict
from iwml_jax.learners.adaptation import InnerLoop
from iwml_jax.learners.maml import maml
from iwml_jax.learners.protonet import protonet
from iwml_jax.models.backbones import MLP
from iwml_jax.models.linen import linen_network
from iwml_jax.models.network import Network
from iwml_jax.parallel.sharding import create_mesh
from iwml_jax.training.state import Batch, separate_tasks
from iwml_jax.training.step import init_state, make_step

KEY = jax.random.key(0)
SGD = optax.sgd(1.0)
NETWORK = linen_network(nn.Sequential([nn.Dense(64), nn.BatchNorm(), nn.tanh, nn.Dense(4)]))
# The learner, and the numbers of groups, tasks in a group and items in a group.
CASES = {
    "pool": (protonet(NETWORK, 3), (1, 10, 101)),
    "separate": (protonet(NETWORK, 3), (50, 1, 9)),
    "maml": (maml(NETWORK, 3), (3, 1, 9)),
}
ITEMS = np.float32(np.random.default_rng(0).normal(size=(2, 3, 4, 5)))  # tasks, ways, items, d
split_tasks = jax.jit(jax.vmap(functools.partial(split_task, shots=1)))


@functools.cache
def get_step(case, device_count=1, micro_batch=1):
    return make_step(CASES[case][0], SGD, mesh=create_mesh(device_count), micro_batch=micro_batch)


@functools.cache
def get_state_and_batch(case):
    learner, (group_count, task_count, item_count) = CASES[case]
    rng = np.random.default_rng(0)
    indices = np.tile(np.arange(item_count), (group_count, task_count, 1))
    indices = rng.permuted(indices, axis=2)[..., :9].reshape(group_count, task_count, 3, 3)
    batch = Batch(
        inputs=np.float32(rng.normal(size=(group_count, item_count, 32))),
        tasks=jax.device_get(jax.vmap(split_tasks)(indices)),
        weights=np.float32(rng.uniform(0, 2, (group_count, task_count))),
    )
    return init_state(KEY, learner, SGD, batch.inputs[0]), batch


def train_learner(learner, optimizer, tasks, step_count):
    state = init_state(KEY, learner, optimizer, jax.tree.map(lambda x: x[0], tasks.support))
    step = make_step(learner, optimizer, mesh=create_mesh(1))
    batch = separate_tasks(tasks)
    losses = []
    for _ in range(step_count):
        state, info = step(state, batch)
        losses.append(float(info.loss))
    return state, losses


@pytest.mark.parametrize("case", CASES)
def test_update_is_the_gradient_of_the_weighted_mean_loss(case):
    learner, _ = CASES[case]
    state, batch = get_state_and_batch(case)

    @jax.jit
    @jax.value_and_grad
    def compute_task_loss(params, inputs, task):
        items = learner.embed(params, None, inputs)[0] if learner.embed else inputs
        return learner.loss(params, task.gather_items(items))

    expected_params = state.model.params
    expected_loss = 0
    for index in np.ndindex(batch.weights.shape):
        task = jax.tree.map(lambda leaf, index=index: leaf[index], batch.tasks)
        loss, gradient = compute_task_loss(state.model.params, batch.inputs[index[0]], task)
        coefficient = batch.weights[index] / batch.weights.size
        expected_params = optax.tree.add_scale(expected_params, -coefficient, gradient)
        expected_loss += coefficient * loss
    updated_state, info = get_step(case)(state, batch)
    chex.assert_trees_all_close(updated_state.model.params, expected_params, atol=1e-4)
    np.testing.assert_allclose(info.loss, expected_loss, rtol=1e-5, equal_nan=False)


@pytest.mark.parametrize("case", CASES)
def test_unit_weights_give_exactly_the_unweighted_update(case):
    state, batch = get_state_and_batch(case)
    expected, _ = get_step(case)(state, batch._replace(weights=None))
    actual, _ = get_step(case)(state, batch._replace(weights=np.ones_like(batch.weights)))
    chex.assert_trees_all_equal(actual, expected)


@pytest.mark.parametrize("case", CASES)
def test_eight_devices_and_larger_micro_batches_match_one_device(case):
    state, batch = get_state_and_batch(case)
    expected = get_step(case)(state, batch)
    actual = get_step(case, 8, 3)(state, batch)
    assert len(actual[1].loss.sharding.device_set) == 8
    chex.assert_trees_all_close(jax.device_get(actual), jax.device_get(expected), atol=1e-4)


@pytest.mark.parametrize("case", ["pool", "separate"])
def test_eight_devices_divide_the_flops(case):
    state, batch = get_state_and_batch(case)
    batch = jax.tree.map(lambda leaf: leaf[:8], batch)  # XLA counts a loop body only once

    def count_flops(device_count):
        compiled = get_step(case, device_count, 8).lower(state, batch).compile()
        return compiled.cost_analysis()["flops"]

    assert count_flops(8) < 0.5 * count_flops(1)


def test_micro_batches_bound_memory():
    state, batch = get_state_and_batch("separate")

    def measure_memory(micro_batch):
        compiled = get_step("separate", 1, micro_batch).lower(state, batch).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert measure_memory(1) < measure_memory(50) / 4


def test_negative_traced_weight_gives_nan():
    state, batch = get_state_and_batch("maml")
    _, info = get_step("maml")(state, batch._replace(weights=np.float32([[1], [-1], [1]])))
    assert np.isnan(info.loss)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lion(1e-2),
        optax.lbfgs(),
        optax.polyak_sgd(),
        optax.chain(optax.adam(3e-2), optax.contrib.reduce_on_plateau()),
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(10)),
    ],
    ids=["lion", "lbfgs", "polyak", "plateau", "backtracking"],
)
def test_optimizer_minimizes_a_custom_criterion(optimizer):
    def compute_brier_score(logits, labels):
        return jnp.square(nn.softmax(logits) - nn.one_hot(labels, 3)).sum(1).mean()

    learner = protonet(linen_network(MLP((16,))), 3, criterion=compute_brier_score)
    _, losses = train_learner(learner, optimizer, split_tasks(ITEMS), 40)
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("create_learner", [protonet, functools.partial(maml, inner=InnerLoop(1))])
def test_pytree_inputs_match_their_concatenation(create_learner):
    pixels = np.uint8(np.abs(ITEMS[..., :2]) * 50)
    pytree_items = {"image": pixels, "metadata": (ITEMS[..., 2:4], ITEMS[..., 4])}
    array_items = np.concatenate([np.float32(pixels / 255), ITEMS[..., 2:]], axis=-1)
    learner = create_learner(linen_network(MLP((16,))), 3)

    def train_and_predict(items):
        tasks = split_tasks(items)
        state, losses = train_learner(learner, optax.sgd(0.1), tasks, 2)
        task = jax.tree.map(lambda leaf: leaf[0], tasks)
        return losses, predict(learner, state.model, task.support, task.support_labels, task.query)

    actual = train_and_predict(pytree_items)
    assert np.isfinite(actual[1]).all()
    chex.assert_trees_all_close(actual, train_and_predict(array_items), atol=1e-5)


def test_network_of_two_functions_trains():
    network = Network(lambda key, x: jnp.eye(5), lambda weights, statistics, x: (x @ weights, {}))
    _, losses = train_learner(protonet(network, 3), optax.adam(0.05), split_tasks(ITEMS), 20)
    assert losses[-1] < 0.7 * losses[0]


def test_invalid_argument_is_named():
    inputs = np.zeros((2, 6, 32), np.float32)
    labels = np.zeros((2, 6), int)
    tasks = Task(inputs, labels, inputs, labels)
    state, _ = get_state_and_batch("separate")
    unindexed_batch = Batch(inputs, Task(labels, labels, labels, labels))
    calls = [
        ("shots", lambda: split_task(inputs, 6)),
        ("items", lambda: split_task({"a": inputs, "b": inputs[:, :3]}, 1)),
        ("tasks.query_labels", lambda: separate_tasks(tasks._replace(query_labels=labels[:, :3]))),
        ("tasks.query", lambda: separate_tasks(tasks._replace(query=inputs[..., :2]))),
        ("weights", lambda: separate_tasks(tasks, np.ones(3))),
        ("weights", lambda: separate_tasks(tasks, np.array([1, np.nan]))),
        ("weights", lambda: separate_tasks(tasks, np.array([1, -1]))),
        ("micro_batch", lambda: get_step("separate", 1, 0)),
        ("batch.tasks.support", lambda: get_step("separate")(state, unindexed_batch)),
    ]
    for name, call in calls:
        with pytest.raises(UserError, match=f"`{name}`"):
            call()
