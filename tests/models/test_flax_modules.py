"""Batch norm, pretrained variables and export of users' Linen and NNX modules."""

import chex
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx

from iwml_jax.data.task import split_task
from iwml_jax.errors import UserError
from iwml_jax.learners.export import export_module
from iwml_jax.learners.maml import maml
from iwml_jax.learners.protonet import protonet
from iwml_jax.models.linen import linen_network
from iwml_jax.models.network import function_network
from iwml_jax.models.nnx import nnx_network
from iwml_jax.parallel.sharding import create_mesh
from iwml_jax.training.state import separate_tasks
from iwml_jax.training.step import init_state, make_step

KEY = jax.random.key(0)
ITEMS = np.float32(np.random.default_rng(0).normal(3, 2, size=(2, 3, 4)))
INPUTS = ITEMS.reshape(-1, 4)
PRETRAINED = {"mean": np.float32([1, 2, 3, 4]), "var": np.float32([100, 1, 4, 9])}
BATCH_STATISTICS = {"mean": INPUTS.mean(0), "var": INPUTS.var(0)}
LINEN_MODULE = nn.Sequential([nn.BatchNorm(use_running_average=True), nn.Dense(3), nn.tanh])


@pytest.fixture(params=["linen", "nnx"])
def api(request):
    return request.param


def create_network(api, statistics=None, **options):
    if api == "linen":
        variables = None
        if statistics:
            variables = LINEN_MODULE.init(KEY, INPUTS) | {"batch_stats": {"layers_0": statistics}}
        return linen_network(LINEN_MODULE, variables=variables, **options)
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(4, rngs=rngs)
    if statistics:
        norm.mean[...] = statistics["mean"]
        norm.var[...] = statistics["var"]
    return nnx_network(nnx.Sequential(norm, nnx.Linear(4, 3, rngs=rngs), nnx.tanh), **options)


def apply_exported(api, exported):
    return LINEN_MODULE.apply(exported, INPUTS) if api == "linen" else exported(INPUTS)


def train_one_step(learner):
    """Returns the model before and after one step on `ITEMS`."""
    optimizer = optax.sgd(0.1)
    state = init_state(KEY, learner, optimizer, INPUTS)
    batch = separate_tasks(jax.tree.map(lambda leaf: leaf[None], split_task(ITEMS, 1)))
    updated_state, _ = make_step(learner, optimizer, mesh=create_mesh(1))(state, batch)
    return state.model, updated_state.model


def assert_statistics_close(model, expected):
    (actual,) = model.statistics.values()
    chex.assert_trees_all_close(actual, expected, atol=1e-5, rtol=1e-5)


def test_gradient_flows_through_returned_statistics(api):
    network = create_network(api)

    def compute_input_gradient(use_returned_statistics):
        def compute_first_row(inputs):
            features, statistics = network.apply(params, None, inputs)
            if use_returned_statistics:
                features, _ = network.apply(params, statistics, inputs)
            return features[0].sum()

        return jax.jit(jax.grad(compute_first_row))(INPUTS)

    params = network.init(KEY, INPUTS)
    expected = compute_input_gradient(False)
    assert np.abs(expected[1:]).max() > 0.01
    np.testing.assert_allclose(compute_input_gradient(True), expected, atol=1e-5)


def test_untrained_statistics_are_replaced_by_the_first_batch(api):
    initial, updated = train_one_step(protonet(create_network(api), 2))
    assert_statistics_close(initial, {"mean": np.zeros(4), "var": np.ones(4)})
    assert_statistics_close(updated, BATCH_STATISTICS)


def test_pretrained_statistics_are_updated_with_momentum_and_exported(api):
    network = create_network(api, PRETRAINED)
    initial, updated = train_one_step(protonet(network, 2))
    assert_statistics_close(initial, PRETRAINED)
    assert_statistics_close(updated, optax.incremental_update(BATCH_STATISTICS, PRETRAINED, 0.01))
    expected, _ = network.apply(updated.params["backbone"], updated.statistics, INPUTS)
    actual = apply_exported(api, export_module(network, updated))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert np.abs(actual - apply_exported(api, export_module(network, initial))).max() > 1e-3


@pytest.mark.parametrize("create_learner", [protonet, maml])
def test_frozen_statistics_are_used_in_training_and_never_change(api, create_learner):
    network = create_network(api, PRETRAINED, freeze_statistics=True)
    learner = create_learner(network, 2)
    _, model = train_one_step(learner)
    if learner.embed:
        assert_statistics_close(model, PRETRAINED)
    training_features, _ = network.apply(model.params["backbone"], None, INPUTS)
    expected = apply_exported(api, export_module(network, model))
    np.testing.assert_allclose(training_features, expected, atol=1e-5)


def test_export_computes_the_statistics_that_maml_does_not_store(api):
    network = create_network(api, PRETRAINED)
    model = init_state(KEY, maml(network, 2), optax.sgd(0.1), INPUTS).model
    with pytest.raises(UserError, match="`inputs`"):
        export_module(network, model)
    expected, _ = network.apply(model.params["backbone"], None, INPUTS)
    actual = apply_exported(api, export_module(network, model, INPUTS))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_invalid_networks_raise():
    with pytest.raises(UserError, match="`variables`"):
        linen_network(LINEN_MODULE, freeze_statistics=True)
    with pytest.raises(UserError, match="`variables`"):
        linen_network(LINEN_MODULE, variables=LINEN_MODULE.init(KEY, INPUTS)["params"])
    with pytest.raises(UserError, match="`network`"):
        function_network(None, lambda params, x: x.sum()).apply({}, None, INPUTS)
