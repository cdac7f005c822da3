"""Traceable operations on class labels."""

import jax
import jax.numpy as jnp


def create_validity_factor(labels: jax.Array, class_count: int) -> jax.Array:
    """Returns 1 for each label in `range(class_count)`, and NaN for any other."""
    is_valid = (labels[..., None] == jnp.arange(class_count)).any(-1)
    return jnp.where(is_valid, 1.0, jnp.nan)


def create_class_mean_matrix(labels: jax.Array, class_count: int) -> jax.Array:
    """Creates the `[class_count, n]` matrix that maps `n` items to their class means.

    The row of a class with no item is zero.
    """
    membership = jax.nn.one_hot(labels, class_count, axis=0)
    return membership / jnp.maximum(membership.sum(1, keepdims=True), 1)


def mask_logits(logits: jax.Array, support_labels: jax.Array) -> jax.Array:
    """Sets the `[q, classes]` logits of each class that has no support item to -inf.

    All logits are NaN if a support label is outside `range(classes)`.

    >>> mask_logits(jnp.ones((1, 3)), jnp.array([0, 2])).tolist()
    [[1.0, -inf, 1.0]]
    """
    is_member = support_labels[:, None] == jnp.arange(logits.shape[1])
    are_labels_valid = is_member.any(1).all()
    offsets = jnp.where(is_member.any(0), 0.0, -jnp.inf)
    return logits + jnp.where(are_labels_valid, offsets, jnp.nan)
