"""A two-layer MAML that shares no code with the package, and helpers of the learner tests."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from iwml_jax.learners.adaptation import InnerLoop
from iwml_jax.models.backbones import MLP
from iwml_jax.models.linen import linen_network

KEY = jax.random.key(0)
NETWORK = linen_network(MLP((6, 4)))
INNER = InnerLoop(0.3, steps=2)


def sample_params(learner, inputs, rng):
    shapes = jax.eval_shape(learner.init, KEY, inputs)
    return jax.tree.map(lambda leaf: np.float32(0.4 * rng.normal(size=leaf.shape)), shapes)


def apply_layer(params, index, x):
    dense = params["backbone"][f"Dense_{index}"]
    return jax.nn.relu(x.reshape(len(x), -1) @ dense["kernel"] + dense["bias"])


def apply_backbone(params, inputs):
    return apply_layer(params, 1, apply_layer(params, 0, inputs))


def apply_head(params, features):
    return features @ params["head"]["kernel"] + params["head"]["bias"]


def compute_cross_entropy(logits, labels):
    return -jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels].mean()


def compute_loss(params, inputs, labels):
    return compute_cross_entropy(apply_head(params, apply_backbone(params, inputs)), labels)


def adapt_params(params, task, step_sizes=None, step_count=2):
    phi = {name: params[name] for name in ("backbone", "head")}
    step_sizes = step_sizes or optax.tree.full_like(phi, 0.3)
    for _ in range(step_count):
        gradients = jax.grad(compute_loss)(phi, task.support, task.support_labels)
        phi = jax.tree.map(lambda p, size, g: p - size * g, phi, step_sizes, gradients)
    return phi


def compute_maml_loss(params, task, **options):
    return compute_loss(adapt_params(params, task, **options), task.query, task.query_labels)
