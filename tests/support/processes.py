"""Subprocesses that run a tiny experiment, alone or as hosts on loopback."""

import json
import os
import socket
import subprocess
import sys
import time

import numpy as np

TINY_FLAGS = (
    "--image-size 16 --backbone mlp --widths 16 --pool-classes 10 --pool-tasks 6 --references 8 "
    "--test-tasks 50 --validation-tasks 20 --target-tasks 8 --patience 0 --augment 0"
)
_TIMEOUT_SECONDS = 600
# Gloo would otherwise listen on the address of the host name.
_RUN_ON_LOOPBACK = """
import functools, runpy
from jax._src.lib import _jax
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
runpy.run_module("experiments.glyphs", run_name="__main__")
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_experiment(directory, flags, device_count=1, **variables):
    arguments = [*f"{TINY_FLAGS} {flags}".split(), "--workdir", directory]
    cluster_prefixes = ("SLURM_", "TPU_", "JAX_")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(cluster_prefixes)}
    environment |= variables | {"JAX_NUM_CPU_DEVICES": str(device_count), "JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(
        [sys.executable, "-c", _RUN_ON_LOOPBACK, *arguments],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_exit(process, expected_code=0):
    """Returns the process's output."""
    try:
        output, _ = process.communicate(timeout=_TIMEOUT_SECONDS)
    finally:
        process.kill()
    assert process.returncode == expected_code, output
    assert "Traceback" not in output
    return output


def list_checkpoint_steps(directory):
    return sorted(int(path.name) for path in directory.glob("*") if path.name.isdigit())


def wait_until(condition, process):
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            process.kill()
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)


def load_outputs(directory):
    """Returns the records, without their durations, and the arrays of a finished directory."""
    records = json.loads((directory / "results.json").read_text())["runs"]
    arrays = {str(path.relative_to(directory)): np.load(path) for path in directory.glob("*/*.npy")}
    return [record | {"train_seconds": None} for record in records], arrays
