"""The interface between a backbone and a learner."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from iwml_jax.errors import UserError
from iwml_jax.ops.inputs import Inputs, count_rows, get_shapes

type Params = Any
type Statistics = Any


def _export_params(params: Params, statistics: Statistics) -> Any:
    return (params, statistics) if jax.tree.leaves(statistics) else params


class Network(NamedTuple):
    """A backbone as pure functions. Only `init` and `apply` are required.

    Attributes:
      init: `(key, inputs) -> params`.
      apply: `(params, statistics, inputs) -> (features [n, d], statistics)`. Given statistics,
        batch norm uses them, so that the rows are independent. Given None, it computes and returns
        the statistics of the batch.
      blocks: if not zero, `apply` accepts `tap=`, a function `(block_index, x) -> x` that is
        applied to the input of each of this many blocks.
      takes_key: whether `apply` accepts `key=`, a PRNG key that enables dropout.
      init_statistics: `() -> statistics`, the initial running statistics. The default is mean 0
        and variance 1.
      statistics_momentum: the decay of the running statistics; 1 freezes them. The default
        discards the initial values and has momentum 0.9.
      export: `(params, statistics) -> module`, the trained network in its original form.
    """

    init: Callable[[jax.Array, Inputs], Params]
    apply: Callable[..., tuple[jax.Array, Statistics]]
    blocks: int = 0
    takes_key: bool = False
    init_statistics: Callable[[], Statistics] | None = None
    statistics_momentum: float | None = None
    export: Callable[[Params, Statistics], Any] = _export_params

    def compute_features(
        self,
        params: Params,
        statistics: Statistics | None,
        inputs: Inputs,
        *,
        key: jax.Array | None = None,
        **options: Any,
    ) -> tuple[jax.Array, Statistics]:
        """Calls `apply`, and passes `key` only if it is given and the network takes one."""
        if self.takes_key and key is not None:
            options["key"] = key
        return self.apply(params, statistics, inputs, **options)

    def infer_feature_shape(self, params: Params, inputs: Inputs) -> tuple[int, ...]:
        """Returns the shape `(n, d)` of the features, without computing them."""
        features, _ = jax.eval_shape(self.apply, params, None, inputs)
        return features.shape


def flatten_features(features: Any, inputs: Inputs) -> jax.Array:
    """Reshapes a module's output to `[n, d]`, and raises unless it has one row per input."""
    row_count = count_rows(inputs)
    if getattr(features, "shape", ())[:1] != (row_count,):
        raise UserError(
            f"`network` must return an array with one row for each of its {row_count} inputs, but "
            f"its output has shape {get_shapes(features)}."
        )
    return features.reshape(row_count, -1)


def function_network(
    init: Callable[[jax.Array, Inputs], Params], apply: Callable[[Params, Inputs], jax.Array]
) -> Network:
    """Wraps `init(key, inputs) -> params` and `apply(params, inputs) -> features`.

    >>> import jax.numpy as jnp
    >>> network = function_network(lambda key, x: jnp.eye(x.shape[1]), lambda w, x: x @ w)
    >>> inputs = jnp.ones((4, 3))
    >>> network.infer_feature_shape(network.init(jax.random.key(0), inputs), inputs)
    (4, 3)
    """

    def apply_function(
        params: Params, _: Statistics | None, inputs: Inputs
    ) -> tuple[jax.Array, Statistics]:
        return flatten_features(apply(params, inputs), inputs), {}

    return Network(init, apply_function)
