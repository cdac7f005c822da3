"""Joins the other hosts of a TPU pod, a Slurm job, or a cluster given by flags."""

import contextlib
import dataclasses
import os
import re
from typing import ClassVar

import jax

from iwml_jax.errors import UserError
from iwml_jax.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClusterFlags(Options):
    """The flags for several hosts. A TPU pod and srun need none of them."""

    flag_group: ClassVar[str] = "several hosts"

    coordinator: str | None = option(None, "The first host's ADDRESS:PORT.")
    hosts: int | None = option(None, "The number of hosts. 1 runs alone, even in a cluster.")
    host_id: int | None = option(None, "The index of this host, from 0.")


def _has_tpu() -> bool:
    return "TPU_ML_PLATFORM" in os.environ  # JAX sets it when it finds TPU chips.


def _is_single_host_tpu() -> bool:
    """Whether the environment lists one TPU host, as in notebooks, where JAX's detection fails."""
    hosts = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES")
    if "MEGASCALE_NUM_SLICES" in os.environ or "TPU_PROCESS_ADDRESSES_PATH" in os.environ:
        return False
    return "," not in hosts if hosts else "TPU_SKIP_MDS_QUERY" in os.environ


def _get_slurm_device_ids() -> list[int] | None:
    """Returns `[0]` if this task sees one GPU. JAX would select the GPU of its local rank."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return [0] if visible_devices and "," not in visible_devices else None


def join_cluster(flags: ClusterFlags) -> None:
    """Waits for all hosts, if there are several. Call it before any use of a device."""
    if jax.distributed.is_initialized():
        return
    if flags.hosts == 1:
        if _has_tpu():  # The TPU runtime waits for every host within these bounds.
            os.environ.update(TPU_HOST_BOUNDS="1,1,1", TPU_PROCESS_BOUNDS="1,1,1")
    elif flags != ClusterFlags():
        address = flags.coordinator or ""
        if not re.fullmatch(r".+:\d+", address) or flags.host_id not in range(flags.hosts or 0):
            raise UserError(
                "Several hosts need `coordinator` ADDRESS:PORT, `hosts` N and a `host_id` below N."
            )
        is_loopback = address.startswith(("localhost:", "127."))
        jax.distributed.initialize(
            address,
            flags.hosts,
            flags.host_id,
            cluster_detection_method="deactivate",
            # By default, the coordinator listens on every interface.
            coordinator_bind_address=address if is_loopback else None,
        )
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        jax.distributed.initialize(
            cluster_detection_method="slurm", local_device_ids=_get_slurm_device_ids()
        )
    elif _has_tpu() and not _is_single_host_tpu():
        with contextlib.suppress(ValueError):  # JAX found no cluster.
            jax.distributed.initialize()
