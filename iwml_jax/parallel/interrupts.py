"""Stop requests, deferred until training can save a checkpoint and all hosts can stop together."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator

import jax

from iwml_jax.parallel.hosts import is_true_on_any_host

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclasses.dataclass
class _StopRequest:
    reason: BaseException | None = None
    is_deferred: bool = False


_request = _StopRequest()


class SignalInterrupt(KeyboardInterrupt):
    """A signal stopped the run. The argument is the signal number."""


def request_stop(reason: BaseException) -> None:
    """Makes training raise `reason` at its next check. Any thread may call this."""
    _request.reason = reason


def get_stop_request() -> BaseException | None:
    """Returns the exception to raise if any host has a stop request. All hosts must call this."""
    if is_true_on_any_host(_request.reason is not None):
        return _request.reason or SignalInterrupt(signal.SIGTERM)
    return None


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """Makes a signal only record a stop request, unless it is a second SIGINT."""
    _request.is_deferred = True
    try:
        yield
    finally:
        _request.is_deferred = False


@contextlib.contextmanager
def handle_signals() -> Iterator[None]:
    """Converts SIGINT and SIGTERM to `SignalInterrupt`."""

    def handle_signal(signal_number: int, _: object) -> None:
        is_repeated = signal_number == signal.SIGINT and _request.reason is not None
        request_stop(SignalInterrupt(signal_number))
        # With several hosts, raising here would leave the others blocked in a collective.
        if is_repeated or not (_request.is_deferred or jax.process_count() > 1):
            raise SignalInterrupt(signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        number: signal.signal(number, handle_signal) for number in _SIGNALS if is_main_thread
    }
    try:
        yield
    finally:
        _request.reason = None
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
