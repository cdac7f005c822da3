"""Compiler settings. The commands apply them; importing the library changes none."""

import os
from importlib.util import find_spec
from pathlib import Path

import jax

_FAST_COMPILATION_FLAG = "--xla_backend_optimization_level=1"
_MAX_MEMORY_MAPS = 30_000


def lower_cpu_optimization() -> None:
    """Halves compile time if no accelerator plugin is installed. Call it before any array exists.

    Training and evaluation request full optimisation; sampling and the weights gain little from it.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    if not (find_spec("jax_plugins") or find_spec("libtpu") or _FAST_COMPILATION_FLAG in flags):
        os.environ["XLA_FLAGS"] = f"{_FAST_COMPILATION_FLAG} {flags}".strip()  # The last flag wins.


def count_memory_maps() -> int:
    """Returns the number of memory maps of this process on Linux, and 0 elsewhere."""
    path = Path("/proc/self/maps")
    return path.read_bytes().count(b"\n") if path.exists() else 0


def release_compiled_code() -> None:
    """Unloads compiled code before a long grid reaches Linux's limit of 65,530 memory maps.

    On a CPU, each compiled function takes hundreds of them.
    """
    if count_memory_maps() > _MAX_MEMORY_MAPS:
        jax.clear_caches()


def enable_compilation_cache(directory: Path) -> None:
    """Caches compiled code in `directory`, unless the user set a cache. Hosts must have joined.

    CPU hosts get no cache, because they deadlock if one loads a step that another compiles.
    """
    if jax.distributed.is_initialized() and jax.default_backend() == "cpu":
        jax.config.update("jax_enable_compilation_cache", False)
    elif not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
