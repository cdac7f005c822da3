"""Checks of array values, which raise on concrete values and produce NaN on traced ones."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from iwml_jax.errors import UserError

# Maps an error message to the scalar condition that must hold. It can be the output of a `jit`.
type Checks = dict[str, jax.Array]


def is_traced(*values: Any) -> bool:
    """Returns whether any leaf of `values` is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def get_array_module(*values: Any) -> ModuleType:
    """Returns `jax.numpy` if any leaf of `values` is traced, and otherwise `numpy`.

    A condition that NumPy evaluates compiles nothing, and stays concrete inside a caller's `jit`.
    """
    return jnp if is_traced(*values) else np


def check_condition(condition: ArrayLike, message: str) -> ArrayLike:
    """Raises `UserError(message)` if the scalar `condition` is concrete and false.

    Returns:
      `condition`. A traced condition cannot raise, so pass it to `fill_nan_unless`.

    >>> def compute_root(x):
    ...     is_valid = check_condition(x >= 0, "`x` must be non-negative.")
    ...     return fill_nan_unless(is_valid, abs(x) ** 0.5)
    >>> float(jax.jit(compute_root)(-4.0))
    nan
    >>> compute_root(-4.0)
    Traceback (most recent call last):
    iwml_jax.errors.UserError: `x` must be non-negative.
    """
    if not is_traced(condition) and not condition:
        raise UserError(message)
    return condition


def fill_nan_unless[Tree](condition: ArrayLike, values: Tree) -> Tree:
    """Returns the floating-point pytree `values`, or NaN if the scalar `condition` is false.

    The gradient is then NaN too. A concrete true condition adds no operation.
    """
    if not is_traced(condition) and condition:
        return values
    return jax.tree.map(lambda leaf: leaf * jnp.where(condition, 1.0, jnp.nan), values)


def check_conditions(checks: Checks) -> None:
    """Raises `UserError` with the message of a concrete condition that is false."""
    for message, condition in checks.items():
        check_condition(condition, message)


def combine_conditions(checks: Checks) -> jax.Array:
    """Returns the conjunction of all conditions."""
    return jnp.stack(list(checks.values())).all()


def jit_with_checks[**Arguments, Result](
    function: Callable[Arguments, tuple[Result, Checks]],
) -> Callable[Arguments, Result]:
    """Compiles a function that returns `(result, checks)` to one that returns `result`.

    The conditions are evaluated in the same program as the result. If one is false, an eager call
    raises `UserError`, and a traced call returns NaN.
    """

    @jax.jit
    @functools.wraps(function)
    def run_compiled(*args: Arguments.args, **kwargs: Arguments.kwargs) -> tuple[Result, Checks]:
        result, checks = function(*args, **kwargs)
        return fill_nan_unless(combine_conditions(checks), result), checks

    @functools.wraps(function)
    def run_checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result, checks = run_compiled(*args, **kwargs)
        check_conditions(checks)
        return result

    return run_checked


def create_positivity_check(name: str, values: ArrayLike | None) -> Checks:
    """Returns the check that the argument `name`, unless it is None, is positive and finite."""
    if values is None:
        return {}
    is_valid = jnp.isfinite(values) & jnp.greater(values, 0)
    return {f"`{name}` must be positive and finite.": is_valid.all()}


def check_positive_scalars(**values: ArrayLike | None) -> ArrayLike:
    """Checks that each named value is None or a positive finite scalar, without compiling.

    Returns:
      The conjunction of the conditions, as `check_condition` does.
    """
    is_valid: Any = np.True_
    for name, value in values.items():
        if value is None:
            continue
        if np.ndim(value) != 0:
            raise UserError(f"`{name}` must be a scalar; its shape is {np.shape(value)}.")
        xp = get_array_module(value)
        scalar = xp.asarray(value)
        is_positive = xp.isfinite(scalar) & (scalar > 0)
        is_valid = check_condition(is_positive, f"`{name}` must be positive and finite.") & is_valid
    return is_valid
