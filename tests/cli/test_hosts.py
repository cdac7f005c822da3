import signal

import numpy as np
import pytest

from tests.support.processes import (
    find_free_port,
    list_checkpoint_steps,
    load_outputs,
    start_experiment,
    wait_for_exit,
    wait_until,
)

pytestmark = pytest.mark.slow

FLAGS = "--estimator kde --spend loss --steps 150 --validate-every 25 --learning-rate 1e-4"
FLAGS += " --methods iwml --encoder-share 0.9"


def start_hosts_by_flags(directory, extra_flags=("", "")):
    cluster = f"--coordinator 127.0.0.1:{find_free_port()} --hosts 2 --host-id"
    return [
        start_experiment(directory / f"host{i}", f"{FLAGS} {cluster} {i} {extra_flags[i]}", 2)
        for i in range(2)
    ]


def start_hosts_by_slurm(directory):
    port = str(find_free_port())
    job = {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_LOCALID": "0",
        "JAX_COORDINATOR_PORT": port,
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    return [
        start_experiment(directory / f"host{i}", FLAGS, 2, SLURM_PROCID=str(i), **job)
        for i in range(2)
    ]


def test_two_hosts_survive_a_signal_and_a_lost_host_and_agree_with_one(tmp_path):
    checkpoints = tmp_path / "host0/iwml-1shot-seed0"
    first, second = start_hosts_by_flags(tmp_path)
    wait_until(lambda: list_checkpoint_steps(checkpoints / "encoder"), first)
    second.send_signal(signal.SIGTERM)
    assert "on 4 × cpu of 2 hosts" in wait_for_exit(first, 143)
    assert "Stopped" in wait_for_exit(second, 143)
    saved_steps = list_checkpoint_steps(checkpoints / "encoder")

    first, second = start_hosts_by_flags(tmp_path)
    wait_until(lambda: list_checkpoint_steps(checkpoints / "encoder") != saved_steps, first)
    second.kill()
    assert "Another host was lost" in wait_for_exit(first, 1)
    wait_for_exit(second, -9)

    first, second = start_hosts_by_slurm(tmp_path)
    assert "results.json" in wait_for_exit(first)
    assert "results.json" not in wait_for_exit(second)
    assert not (tmp_path / "host1").exists()

    wait_for_exit(start_experiment(tmp_path / "alone", FLAGS))
    (actual,), actual_arrays = load_outputs(tmp_path / "host0")
    (expected,), expected_arrays = load_outputs(tmp_path / "alone")
    assert actual["ess"] == pytest.approx(expected["ess"], rel=1e-2)
    assert actual["accuracy"] == pytest.approx(expected["accuracy"], abs=0.01)
    history = "iwml-1shot-seed0/history.npy"
    np.testing.assert_allclose(actual_arrays[history][:, 0], expected_arrays[history][:, 0], 0.02)


def test_hosts_with_different_commands_are_refused(tmp_path):
    first, second = start_hosts_by_flags(tmp_path, ("", "--steps 7"))
    output = first.communicate(timeout=300)[0] + second.communicate(timeout=300)[0]
    assert "The hosts differ in" in output
    assert "steps" in output
    assert first.returncode
    assert second.returncode
