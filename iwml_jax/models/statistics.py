"""The initial value and the update of running batch-norm statistics."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from iwml_jax.errors import UserError
from iwml_jax.models.network import Statistics

_INITIAL_VALUES = {"mean": 0, "variance": 1, "var": 1}  # by the dict key of a leaf
_MOMENTUM = 0.9
_PRETRAINED_MOMENTUM = 0.99  # the default of Flax's batch norm


def _get_initial_value(path: tuple[Any, ...]) -> int | None:
    return _INITIAL_VALUES.get(jax.tree_util.keystr(path[-1:], simple=True))


def reset_statistics(statistics: Statistics) -> Statistics:
    """Sets every mean to 0 and every variance to 1. Leaves with other names are unchanged."""

    def reset_leaf(path: tuple[Any, ...], leaf: jax.Array) -> jax.Array:
        value = _get_initial_value(path)
        return leaf if value is None else jnp.full_like(leaf, value)

    return jax.tree.map_with_path(reset_leaf, statistics)


def select_momentum(statistics: Statistics, is_frozen: bool) -> float | None:
    """Selects the `momentum` of `update_statistics` for a module's own, concrete statistics."""
    if is_frozen:
        return 1.0
    is_trained = any(
        np.any(np.asarray(leaf) != _get_initial_value(path))
        for path, leaf in jax.tree.leaves_with_path(statistics)
    )
    return _PRETRAINED_MOMENTUM if is_trained else None


def update_statistics(
    running: Statistics, batch: Statistics, step: jax.Array, momentum: float | None = None
) -> Statistics:
    """Updates the exponential moving average `running` with the statistics of one batch.

    Args:
      running: the running statistics.
      batch: the statistics of the batch.
      step: the number of previous updates.
      momentum: the decay of `running`. None discards its initial value: the first ten updates
        form an arithmetic mean, and later ones have momentum 0.9.
    """
    rate = jnp.maximum(1 - _MOMENTUM, 1 / (step + 1)) if momentum is None else 1 - momentum
    return optax.incremental_update(batch, running, rate)


def select_export_statistics(
    trained: Statistics | None, initial: Statistics, is_frozen: bool
) -> Statistics:
    """Returns `trained` if it is not empty, and otherwise `initial` if that is still valid."""
    if not trained and initial and not is_frozen:
        raise UserError(
            "The module has batch norm, but its learner stores no running statistics. Pass "
            "`inputs` to `export_module`, which computes the statistics from them."
        )
    return trained or initial
