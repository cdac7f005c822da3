"""Cluster detection, against a mock of `jax.distributed.initialize`."""

import jax
import pytest

import iwml_jax as iwml
from iwml_jax.cli.cluster import ClusterFlags, join_cluster

TPU = {"TPU_ML_PLATFORM": "JAX"}
SLURM = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "2"}


@pytest.fixture
def calls(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    return calls


@pytest.mark.parametrize(
    ("variables", "expected_call_count"),
    [
        ({}, 0),
        (TPU, 1),
        (TPU | {"TPU_WORKER_HOSTNAMES": "first,second"}, 1),
        (TPU | {"TPU_WORKER_HOSTNAMES": "first", "MEGASCALE_NUM_SLICES": "2"}, 1),
        (TPU | {"TPU_PROCESS_ADDRESSES": "local", "TPU_WORKER_HOSTNAMES": "localhost"}, 0),
        (TPU | {"TPU_SKIP_MDS_QUERY": "1"}, 0),
        ({"SLURM_NTASKS": "4"}, 0),  # a batch script's own process, outside srun
    ],
)
def test_only_a_cluster_is_joined(monkeypatch, calls, variables, expected_call_count):
    monkeypatch.setattr("os.environ", dict(variables))
    join_cluster(ClusterFlags())
    assert len(calls) == expected_call_count


def test_one_host_of_a_pod_does_not_wait_for_the_others(monkeypatch, calls):
    variables = TPU | {"TPU_HOST_BOUNDS": "2,2,1"}
    monkeypatch.setattr("os.environ", variables)
    join_cluster(ClusterFlags(hosts=1))
    assert not calls
    assert variables["TPU_HOST_BOUNDS"] == variables["TPU_PROCESS_BOUNDS"] == "1,1,1"


@pytest.mark.parametrize(("visible", "expected"), [("2", [0]), ("0,1,2,3", None), ("", None)])
def test_slurm_task_uses_a_visible_gpu(monkeypatch, calls, visible, expected):
    monkeypatch.setattr("os.environ", SLURM | {"CUDA_VISIBLE_DEVICES": visible})
    join_cluster(ClusterFlags())
    assert calls == [{"cluster_detection_method": "slurm", "local_device_ids": expected}]


@pytest.mark.parametrize(
    ("coordinator", "host_id"), [("127.0.0.1:1", 2), ("127.0.0.1", 0), (None, None)]
)
def test_incomplete_cluster_flags_are_refused(coordinator, host_id):
    with pytest.raises(iwml.UserError, match="Several hosts need"):
        join_cluster(ClusterFlags(coordinator=coordinator, hosts=2, host_id=host_id))
