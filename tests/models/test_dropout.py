"""Dropout in users' modules is enabled in training and disabled in prediction."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from iwml_jax.data.task import split_task
from iwml_jax.evaluation.prediction import predict
from iwml_jax.learners.adaptation import Adapter, InnerLoop
from iwml_jax.learners.anil import anil
from iwml_jax.learners.atu import atu
from iwml_jax.learners.autoencoder import with_autoencoder
from iwml_jax.learners.maml import maml
from iwml_jax.learners.metamix import metamix
from iwml_jax.learners.protonet import protonet
from iwml_jax.models.backbones import MLP
from iwml_jax.models.linen import linen_network
from iwml_jax.models.nnx import nnx_network
from iwml_jax.parallel.sharding import create_mesh
from iwml_jax.training.state import separate_tasks
from iwml_jax.training.step import init_state, make_step

KEY = jax.random.key(0)
ONES = np.ones((40, 50), np.float32)


class LinenDropout(nn.Module):
    tapped_blocks = 1

    @nn.compact
    def __call__(self, x, train=False, tap=lambda block, x: x):
        return nn.Dropout(0.5)(tap(0, x), not train)


class NnxDropout(nnx.Module):
    def __init__(self):
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x, train):
        return self.dropout(x, deterministic=not train)


class LinenScanBody(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.Dropout(0.5, deterministic=True)(x), None


class LinenScannedDropout(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.scan(LinenScanBody, split_rngs={"dropout": True}, length=2)()(x, None)[0]


class NnxScannedDropout(nnx.Module):
    def __init__(self):
        keys = jax.random.split(KEY)
        self.layers = nnx.vmap(lambda key: nnx.Dropout(0.5, rngs=nnx.Rngs(key)))(keys)

    def __call__(self, x):
        apply_layers = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)
        return apply_layers(x, self.layers)


def wrap_linen_layer(**options):
    return linen_network(nn.Sequential([nn.Dropout(0.5, **options)]))


NETWORKS = {
    "linen attribute on": lambda: wrap_linen_layer(deterministic=False),
    "linen attribute off": lambda: wrap_linen_layer(deterministic=True),
    "linen custom stream": lambda: wrap_linen_layer(rng_collection="noise"),
    "linen argument on": lambda: linen_network(LinenDropout(), train=True),
    "linen argument off": lambda: linen_network(LinenDropout(), train=False),
    "nnx attribute on": lambda: nnx_network(nnx.Dropout(0.5, rngs=nnx.Rngs(0))),
    "nnx attribute off": lambda: nnx_network(nnx.Dropout(0.5, deterministic=True)),
    "nnx argument on": lambda: nnx_network(NnxDropout(), train=True),
    "nnx argument off": lambda: nnx_network(NnxDropout(), train=False),
}
LEARNERS = {
    "protonet": protonet,
    "autoencoder": lambda network, ways: with_autoencoder(protonet(network, ways), network),
    "maml": lambda network, ways: maml(network, ways, InnerLoop(steps=2)),
    "anil": anil,
    "metamix": metamix,
    "adapter": lambda network, ways: Adapter(network, ways, InnerLoop(), lambda _, g: g).learner(),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_key_alone_enables_dropout(name):
    network = NETWORKS[name]()
    params = network.init(KEY, ONES)
    compute_features = jax.jit(lambda key: network.compute_features(params, None, ONES, key=key)[0])
    np.testing.assert_array_equal(compute_features(None), ONES)
    first, second = (np.asarray(compute_features(jax.random.key(seed))) for seed in (1, 2))
    assert set(np.unique(first)) == {0, 2}
    assert (first == second).mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_key_enables_attention_dropout(rng, api):
    if api == "linen":
        network = linen_network(nn.MultiHeadDotProductAttention(1, dropout_rate=0.5))
    else:
        options = {"dropout_rate": 0.5, "decode": False, "keep_rngs": False, "rngs": nnx.Rngs(0)}
        network = nnx_network(nnx.MultiHeadAttention(1, 4, **options))
    inputs = np.float32(rng.normal(size=(2, 3, 4)))

    @jax.jit
    def compute_features(key):
        return network.compute_features(network.init(KEY, inputs), None, inputs, key=key)[0]

    assert np.abs(compute_features(KEY) - compute_features(None)).max() > 0.01


@pytest.mark.parametrize(
    "create_network",
    [
        lambda: nnx_network(
            nnx.Sequential(*(nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2)))
        ),
        lambda: nnx_network(NnxScannedDropout()),
        lambda: linen_network(LinenScannedDropout()),
    ],
    ids=["nnx sequential", "nnx scan", "linen scan"],
)
def test_two_layers_have_independent_masks(create_network):
    features, _ = jax.jit(create_network().apply)({}, None, ONES, KEY)
    assert np.mean(features == 4) == pytest.approx(0.25, abs=0.05)


def test_built_in_backbones_take_no_key():
    assert not protonet(linen_network(MLP()), 2).spec.embed_takes_key
    assert not maml(linen_network(MLP()), 2).spec.is_stochastic


@pytest.mark.parametrize("name", LEARNERS)
def test_learner_samples_new_masks_each_step_and_none_in_prediction(rng, name):
    network = linen_network(LinenDropout())
    learner = LEARNERS[name](network, 2)
    learner_without_dropout = LEARNERS[name](network._replace(takes_key=False), 2)
    task = split_task(np.float32(rng.normal(size=(2, 3, 8))), 1)
    task = task._replace(spare=task.query)
    batch = separate_tasks(jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), task))
    optimizer = optax.set_to_zero()
    state = init_state(KEY, learner, optimizer, task.support)

    step = make_step(learner, optimizer, mesh=create_mesh(1))
    losses = [float(step(state._replace(step=jnp.int32(i)), batch)[1].loss) for i in (0, 1, 0)]
    assert losses[0] == losses[2] != losses[1]

    if not learner.embed:  # MetaMix is stochastic without dropout too
        task = task._replace(key=KEY)
        loss = jax.jit(learner.loss)(state.model.params, task)
        assert abs(loss - jax.jit(learner_without_dropout.loss)(state.model.params, task)) > 1e-4
    actual, expected = (
        predict(each, state.model, task.support, task.support_labels, task.query)
        for each in (learner, learner_without_dropout)
    )
    np.testing.assert_allclose(actual, expected, equal_nan=False)


def test_task_key_takes_precedence_over_the_step(rng):
    learner = protonet(nnx_network(NnxDropout(), train=True), 2)
    optimizer = optax.set_to_zero()
    tasks = jax.vmap(lambda items: split_task(items, 1))(np.float32(rng.normal(size=(2, 2, 3, 8))))
    state = init_state(KEY, learner, optimizer, tasks.support[0])
    step = make_step(learner, optimizer, mesh=create_mesh(1))

    def compute_loss(step_index, seed):
        batch = separate_tasks(tasks._replace(key=jax.random.split(jax.random.key(seed))))
        return step(state._replace(step=jnp.int32(step_index)), batch)[1].loss

    assert compute_loss(0, seed=0) == compute_loss(1, seed=0) != compute_loss(0, seed=1)


@pytest.mark.slow
def test_atu_applies_dropout_to_generated_tasks(rng):
    items = np.float32(rng.random((2, 2, 8, 8, 1)))
    task = split_task(items, 1)._replace(spare=items[:, 0], key=KEY, step=1)
    assert jax.random.bernoulli(jax.random.split(KEY, 4)[1], 0.8)  # the generator replaces it
    network = linen_network(LinenDropout())
    learner = atu(network, 2, filters=2, pretraining_steps=0)
    learner_without_dropout = atu(
        network._replace(takes_key=False), 2, filters=2, pretraining_steps=0
    )
    params = jax.jit(learner.init)(KEY, task.support)
    loss = jax.jit(learner.loss)(params, task)
    assert abs(loss - jax.jit(learner_without_dropout.loss)(params, task)) > 1e-4
