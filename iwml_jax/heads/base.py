"""The interface of a head."""

from typing import Any, Protocol

import jax
import numpy as np

type HeadState = dict[str, np.ndarray]


class Head(Protocol):
    """Classifies query features, given labelled support features.

    A head is a frozen dataclass whose fields are its options. `prepare` runs once for a target,
    on the host. The other methods are pure functions that run under `jit` and `vmap`.
    """

    def prepare(self, unlabelled: np.ndarray | None) -> HeadState:
        """Fits the head to `[m, d]` unlabelled target features, or to no target.

        Returns:
          Named arrays, which are saved with the model.
        """
        ...

    def transform(self, state: HeadState, features: jax.Array) -> jax.Array:
        """Maps each row of `[n, d]` features, independently of the others, to `[n, e]`."""
        ...

    def fit(self, state: HeadState, support: jax.Array, labels: jax.Array, class_count: int) -> Any:
        """Fits `[n, e]` transformed support features with `[n]` labels in `range(class_count)`.

        Returns:
          The parameters that `predict` takes, as a pytree of arrays.
        """
        ...

    def predict(self, params: Any, queries: jax.Array) -> jax.Array:
        """Returns the logits `[q, class_count]` of `[q, e]` transformed query features."""
        ...
