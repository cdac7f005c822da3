"""Losses of outputs against labels."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax

from iwml_jax.learners.labels import create_validity_factor

type Criterion = Callable[[jax.Array, jax.Array], jax.Array]  # (outputs, labels) -> scalar


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Computes the mean cross-entropy of `[n, ways]` logits and `[n]` integer labels (Eq. 2).

    The result is NaN if a label is outside `range(ways)`.
    """
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return (losses * create_validity_factor(labels, logits.shape[-1])).mean()


def squared_error(outputs: jax.Array, labels: jax.Array) -> jax.Array:
    """Computes the mean squared error of `[n, k]` outputs and `[n, k]` labels.

    >>> float(squared_error(jnp.zeros((2, 1)), jnp.array([[1.0], [3.0]])))
    5.0
    """
    chex.assert_equal_shape([outputs, labels], custom_message="`labels` must match the outputs.")
    return jnp.square(outputs - labels).mean()
