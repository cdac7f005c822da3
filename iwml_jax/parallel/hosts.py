"""Coordinates hosts that run the same code, of which only the first writes to the run directory."""

import functools
import pickle
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils

from iwml_jax.errors import UserError


def is_true_on_any_host(condition: bool) -> bool:
    """Returns whether `condition` is true on any host. All hosts must call it."""
    if jax.process_count() == 1:
        return condition
    return bool(multihost_utils.process_allgather(np.array(condition)).any())


def _broadcast_bytes(message: bytes) -> bytes:
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(message))))
    padded = message.ljust(2 ** max(12, size.bit_length()))  # a power of two limits recompilation
    return multihost_utils.broadcast_one_to_all(np.frombuffer(padded, np.uint8)).tobytes()[:size]


def on_first_host[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorates `function` to run on the first host only, and broadcasts its result or error.

    All hosts must call the decorated function. `function` must contain no collective operation,
    such as a sharded computation or another function with this decorator.
    """

    @functools.wraps(function)
    def run_and_broadcast(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if jax.process_count() == 1:
            return function(*args, **kwargs)
        message = b""
        if jax.process_index() == 0:
            try:
                message = pickle.dumps(function(*args, **kwargs))
            except (UserError, OSError) as error:
                message = pickle.dumps(error)
        if isinstance(outcome := pickle.loads(_broadcast_bytes(message)), Exception):
            raise outcome
        return outcome

    return run_and_broadcast


def check_hosts_agree(description: dict[str, object]) -> None:
    """Raises `UserError` on all hosts unless they pass equal values of `description`."""
    expected = on_first_host(lambda: description)()
    names = [
        name
        for name, value in expected.items()
        if is_true_on_any_host(value != description.get(name))
    ]
    if names:
        raise UserError(
            f"The hosts differ in {', '.join(names)}. Use the same command and data on all hosts, "
            "or set `hosts` to 1 to run each independently."
        )
