"""Regression tasks as arrays."""

import dataclasses
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from iwml_jax.errors import UserError


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class RegressionTasks:
    """Regression tasks with the same number of points each.

    Attributes:
      inputs: `[tasks, points, ...]` float32. `[tasks, points]` gets a last axis of size one.
      values: `[tasks, points, outputs]` float32, expanded likewise.

    >>> RegressionTasks(np.zeros((8, 20, 3)), np.zeros((8, 20))).values.shape
    (8, 20, 1)
    """

    inputs: np.ndarray
    values: np.ndarray

    def __init__(self, inputs: ArrayLike, values: ArrayLike) -> None:
        for name, argument in {"inputs": inputs, "values": values}.items():
            array = np.asarray(argument, np.float32)
            if array.ndim < 2 or not array.size:
                raise UserError(f"`{name}` must be [tasks, points, ...], not {array.shape}.")
            if not np.isfinite(array).all():
                raise UserError(f"`{name}` must be finite, but contains NaN or infinity.")
            object.__setattr__(self, name, np.atleast_3d(array))
        if self.values.shape[:-1] != self.inputs.shape[:2]:
            raise UserError(
                f"`values` must be [tasks, points, outputs] for `inputs` of shape "
                f"{self.inputs.shape}, not {self.values.shape}."
            )

    def __len__(self) -> int:
        return len(self.inputs)

    def select(self, index: ArrayLike) -> Self:
        """Returns the tasks at these indices, or where this boolean mask is true."""
        return type(self)(self.inputs[np.asarray(index)], self.values[np.asarray(index)])

    def shuffle_points(self, rng: np.random.Generator) -> Self:
        """Returns the tasks with the points of each in an independent random order."""
        order = rng.random(self.inputs.shape[:2]).argsort(1)
        task_indices = np.arange(len(self))[:, None]
        return type(self)(self.inputs[task_indices, order], self.values[task_indices, order])
