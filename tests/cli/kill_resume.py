"""Kills a grid at random times, and checks that it ends with the uninterrupted result.

It takes minutes, so `make kill-test` runs it and `make test` does not.
"""

import contextlib
import shutil
import subprocess
import time

import numpy as np

from tests.support.processes import load_outputs, start_experiment, wait_for_exit

FLAGS = "--methods iwml iwml-paper --seeds 0 1 --steps 400 --validate-every 50"
KILL_COUNT = 20


def test_killed_grid_resumes_to_the_same_result(tmp_path):
    variables = {"IWML_CACHE": str(tmp_path / "cache")}
    wait_for_exit(start_experiment(tmp_path / "expected", FLAGS, **variables))
    start_time = time.monotonic()
    wait_for_exit(start_experiment(tmp_path / "cached", FLAGS, **variables))
    duration = time.monotonic() - start_time  # with compiled code, as in the remaining runs
    rng = np.random.default_rng(0)
    kill_count = 0
    while kill_count < KILL_COUNT:
        shutil.rmtree(tmp_path / "cache/images")
        directory = tmp_path / f"killed{kill_count}-{time.time_ns()}"
        while True:
            process = start_experiment(directory, FLAGS, **variables)
            timeout = rng.uniform(0.05, 0.4) * duration if kill_count < KILL_COUNT else None
            with contextlib.suppress(subprocess.TimeoutExpired):
                output, _ = process.communicate(timeout=timeout)
                break
            process.kill()
            kill_count += 1
            print(f"Kill {kill_count} after: {process.communicate()[0].strip()[-70:]!r}")
        assert process.returncode == 0, output
        np.testing.assert_equal(load_outputs(directory), load_outputs(tmp_path / "expected"))
