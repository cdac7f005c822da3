import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from iwml_jax.learners.protonet import protonet
from iwml_jax.models.backbones import MLP, Conv4, ResNet12
from iwml_jax.models.linen import linen_network
from iwml_jax.ops.convolution import Convolution, convolve
from iwml_jax.training.step import init_state

KEY = jax.random.key(0)


def sample_params(network, inputs, rng):
    shapes = jax.eval_shape(network.init, KEY, inputs)
    return jax.tree.map(lambda leaf: np.float32(rng.normal(size=leaf.shape)), shapes)


@pytest.mark.parametrize("channel_count", [1, 6])
def test_convolve_matches_xla(rng, channel_count):
    x = np.float32(rng.normal(size=(2, 7, 5, channel_count)))
    kernel = np.float32(rng.normal(size=(3, 3, channel_count, 8)))
    expected = jax.lax.conv(x.transpose(0, 3, 1, 2), kernel.transpose(3, 2, 0, 1), (1, 1), "SAME")
    actual = jax.jit(convolve)(x, kernel)
    np.testing.assert_allclose(actual, expected.transpose(0, 2, 3, 1), atol=1e-4)


@pytest.mark.parametrize("filters", [4, 20])
def test_convolution_and_its_gradients_match_flax(rng, filters):
    x = np.float32(rng.normal(size=(2, 17, 21, 21, 6)))  # with 4 filters, the last chunk is padded
    kernel = np.float32(rng.normal(size=(3, 3, 6, filters)) / 8)

    def evaluate_layer(layer):
        @jax.jit
        def compute_outputs_and_gradients(kernel, x):
            outputs, vjp = jax.vjp(layer.apply, {"params": {"kernel": kernel}}, x)
            return outputs, vjp(outputs / 100)

        return compute_outputs_and_gradients(kernel, x)

    expected = evaluate_layer(nn.Conv(filters, (3, 3), use_bias=False))
    chex.assert_trees_all_close(evaluate_layer(Convolution(filters)), expected, atol=2e-3)


def test_conv4_and_its_gradient_match_unfused_layers_with_negative_scales(rng):
    network = linen_network(Conv4(8))
    images = np.float32(rng.random((31, 21, 21, 3)))  # the first block pads its last chunk
    params = sample_params(network, images, rng)

    def apply_unfused_layers(params, x):
        for block in range(4):
            convolution = nn.Conv(8, (3, 3), use_bias=False)
            x = convolution.apply({"params": {"kernel": params[f"kernel{block}"]}}, x)
            norm = params[f"norm{block}"]
            x = (x - x.mean((0, 1, 2))) / jnp.sqrt(x.var((0, 1, 2)) + 1e-5) * norm["scale"]
            x = nn.max_pool(nn.relu(x + norm["bias"]), (2, 2), (2, 2))
        return x.reshape(len(x), -1)

    def evaluate_backbone(apply):
        def compute_loss(params, images):
            features = apply(params, images)
            return features.std(), features

        return jax.jit(jax.grad(compute_loss, has_aux=True))(params, images)

    actual = evaluate_backbone(lambda params, x: network.apply(params, None, x)[0])
    chex.assert_trees_all_close(actual, evaluate_backbone(apply_unfused_layers), atol=1e-3)


def test_conv4_rows_are_independent_given_statistics(rng):
    network = linen_network(Conv4(4))
    images = np.float32(rng.random((6, 16, 16, 1)))
    params = sample_params(network, images, rng)
    expected, statistics = jax.jit(network.apply)(params, None, images)
    actual, _ = jax.jit(network.apply)(params, statistics, images[:1])
    np.testing.assert_allclose(actual, expected[:1], atol=1e-4)


@pytest.mark.parametrize(("shape", "width"), [((28, 28, 1), 64), ((84, 84, 3), 1600)])
def test_conv4_has_the_published_feature_width(shape, width):
    features, _ = jax.eval_shape(Conv4().init_with_output, KEY, np.zeros((2, *shape)))
    assert features.shape == (2, width)


def test_global_pooling_averages_the_flattened_features(rng):
    flat, pooled = (linen_network(Conv4(4, global_pooling=name)) for name in ("none", "average"))
    images = np.float32(rng.random((3, 48, 32, 1)))
    params = sample_params(flat, images, rng)
    expected = jax.jit(flat.apply)(params, None, images)[0].reshape(3, 6, 4).mean(1)
    np.testing.assert_allclose(jax.jit(pooled.apply)(params, None, images)[0], expected, atol=1e-5)


def test_resnet12_has_the_published_size():
    features, variables = jax.eval_shape(ResNet12().init_with_output, KEY, np.zeros((2, 84, 84, 3)))
    assert features.shape == (2, 640)
    param_count = sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))
    assert param_count == pytest.approx(12.4e6, rel=0.01)


def test_statistics_start_at_mean_0_and_variance_1():
    learner = protonet(linen_network(Conv4(4)), 2)
    state = init_state(KEY, learner, optax.sgd(1.0), np.zeros((2, 16, 16, 1), np.uint8))
    layer_statistics = {"mean": np.zeros(4), "variance": np.ones(4)}
    expected = {f"norm{block}": layer_statistics for block in range(4)}
    chex.assert_trees_all_close(state.model.statistics, expected)


@pytest.mark.parametrize("backbone_class", [Conv4, ResNet12, MLP])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_float32_requests_the_highest_precision_on_a_tpu(backbone_class, dtype):
    network = linen_network(backbone_class((4,) if backbone_class is MLP else 2, dtype))
    images = np.zeros((2, 16, 16, 1), np.float32)
    params = jax.eval_shape(network.init, KEY, images)
    traced = jax.jit(network.apply).trace(params, None, images)
    lines = traced.lower(lowering_platforms=("tpu",)).as_text().splitlines()
    products = [line for line in lines if "hlo.convolution" in line or "hlo.dot_general" in line]
    assert {"HIGHEST" in line for line in products} == {dtype == "float32"}
