"""The start and the end of every command: cluster, logging, signals and exit codes."""

import argparse
import contextlib
import io
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import NoReturn

import jax

from iwml_jax.cli.cluster import ClusterFlags, join_cluster
from iwml_jax.cli.flags import create_command, format_flag
from iwml_jax.errors import UserError
from iwml_jax.parallel.compiler import enable_compilation_cache, lower_cpu_optimization
from iwml_jax.parallel.interrupts import handle_signals
from iwml_jax.storage.cache import get_cache_directory

_RESUME_HINT = "The same command resumes from the last checkpoint."
_OUT_OF_MEMORY = (
    "Out of memory. Lower `micro_batch`, which does not change the result. With `batching` "
    "shared, lower `pool_classes`; or else `image_size` or `filters`."
)
_PARAMETER_FLAGS = {"output_directory": "--workdir"}


def replace_parameters(message: str, parser: argparse.ArgumentParser) -> str:
    """Replaces each backticked parameter that is a flag of `parser` with that flag."""

    def replace_parameter(match: re.Match[str]) -> str:
        flag = _PARAMETER_FLAGS.get(match[1], format_flag(match[1]))
        return flag if flag in parser._option_string_actions else match[0]

    return re.sub(r"`(\w+)`", replace_parameter, message)


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which a progress bar replaces while it is displayed.

    It writes each message once, because a run reads its data once for each image size.
    """

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        super().__init__()
        self._parser = parser
        self._messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._messages:
            self._messages.add(message)
            print(replace_parameters(message, self._parser), file=sys.stderr, flush=True)


@contextlib.contextmanager
def _log_to_stderr(parser: argparse.ArgumentParser) -> Iterator[None]:
    logger = logging.getLogger("iwml_jax")
    handler = _StderrHandler(parser)
    previous_level = logger.level
    logger.setLevel(logging.WARNING if jax.process_index() else logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.propagate = True
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def _describe_error(error: Exception) -> str | None:
    """Returns one line for an error that the user can correct, and None for any other."""
    text = str(error)
    if isinstance(error, UserError | OSError):
        return text
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in text or "Out of memory" in text:
        return _OUT_OF_MEMORY
    if jax.distributed.is_initialized() and any(word in text for word in ("Gloo", "NCCL")):
        return f"Another host was lost. {_RESUME_HINT}"
    return None


def _exit_with_error(error: Exception, parser: argparse.ArgumentParser) -> NoReturn:
    description = _describe_error(error)
    message = description and f"error: {replace_parameters(description, parser)}"
    if jax.distributed.is_initialized():
        print(message or traceback.format_exc(), file=sys.stderr, flush=True)
        os._exit(1)  # An orderly exit would wait for hosts that are waiting for this one.
    raise SystemExit(message) if message else error


@contextlib.contextmanager
def run_process(parser: argparse.ArgumentParser, namespace: argparse.Namespace) -> Iterator[None]:
    """Sets up the process for a parsed command, and converts its errors to exit codes."""
    lower_cpu_optimization()
    try:
        join_cluster(create_command(ClusterFlags, namespace))
        enable_compilation_cache(get_cache_directory() / "compiled")
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        stdout = io.StringIO() if jax.process_index() else sys.stdout  # Only the first host prints.
        with handle_signals(), contextlib.redirect_stdout(stdout), _log_to_stderr(parser):
            yield
    except BrokenPipeError:  # The reader, such as `head`, has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except Exception as error:
        _exit_with_error(error, parser)
    except KeyboardInterrupt as interrupt:
        print(f"Stopped. {_RESUME_HINT}", file=sys.stderr)
        sys.exit(128 + (interrupt.args[0] if interrupt.args else signal.SIGINT))
