"""Several processes that train the same runs together, each on its own devices.

Every process runs the same program, so whatever one decides by its own clock or memory, all must agree on.
"""

import ipaddress
import os
import re
import socket
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import jax
import numpy as np

from worldmodel.errors import InputError
from worldmodel.runtime.devices import make_cpu_devices


def join_hosts(
    coordinator: str | None = None, process: tuple[int, int] | None = None, devices: int | None = None
) -> None:
    """Join the processes that train the same runs. Call it before JAX computes anything.

    Args:
        coordinator: `HOST:PORT`, where the processes meet. Without it, SLURM or MPI says who is who.
        process: `(I, N)`: this is process I of N, counted from 0.
        devices: How many devices this process brings, on CPUs. By default, one.
    """
    if (coordinator is None) != (process is None):
        raise InputError("--coordinator and --process go together")
    if coordinator is not None and not (
        re.fullmatch(r".+:\d{1,5}", coordinator) and 0 < int(coordinator.rpartition(":")[2]) < 2**16
    ):
        raise InputError(f"--coordinator: write it as HOST:PORT, not {coordinator!r}")
    if process is not None and not 0 <= process[0] < process[1]:
        raise InputError(f"--process I/N needs 0 <= I < N, not {process[0]}/{process[1]}")
    make_cpu_devices(devices, 1)
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from our checkpoint
    number, count = process or (None, None)
    listens_on = _bind_address(coordinator) if coordinator and number == 0 else None
    try:
        jax.distributed.initialize(coordinator, count, number, _own_gpus(), coordinator_bind_address=listens_on)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"cannot join the other processes: {error}") from error


def _bind_address(coordinator: str) -> str | None:
    """Only where the others will call, since nothing is authenticated. None leaves it to JAX: every interface.

    A host often resolves its own name to loopback, which is not what the name means to the others.
    """
    if "JAX_COORDINATOR_BIND_ADDRESS" in os.environ:
        return None
    host = coordinator.rpartition(":")[0].strip("[]")
    with suppress(ValueError):
        ipaddress.ip_address(host)
        return coordinator
    if host == "localhost":
        return coordinator
    try:
        addresses = [ipaddress.ip_address(found[4][0]) for found in socket.getaddrinfo(host, None)]
    except OSError as error:
        raise InputError(f"--coordinator: the host {host} is not known here ({error})") from error
    return None if any(address.is_loopback for address in addresses) else coordinator


def _own_gpus() -> list[int] | None:
    """This process's share of the GPUs that it sees; [] for all of them. None leaves it to JAX.

    Under SLURM or MPI, JAX would take just one: that whose number is the process's own on its host.
    """
    place = _place_on_host()
    if place is None or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    number, count = place
    if count == 1 or "SLURM_GPUS_PER_TASK" in os.environ:
        return []
    if not (visible := os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")):
        return None
    gpus = len(visible.split(","))
    if gpus < max(count, int(os.environ.get("SLURM_GPUS_ON_NODE", 0))):  # they have been dealt out already
        return []
    return list(range(number * (gpus // count), (number + 1) * (gpus // count)))


def _place_on_host() -> tuple[int, int] | None:
    """(I, N): this is process I of the N that the launcher started on this host. MPI may run inside a SLURM job."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ:
        return int(os.environ["OMPI_COMM_WORLD_LOCAL_RANK"]), int(os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"])
    if "SLURM_STEP_TASKS_PER_NODE" not in os.environ:
        return None
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])  # as in 2(x3),1
    counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    return int(os.environ["SLURM_LOCALID"]), counts[int(os.environ["SLURM_NODEID"])]


def is_leader() -> bool:
    return jax.process_index() == 0


def from_every_host(*values: int) -> np.ndarray:
    """[processes, len(values)]. Every process must call it at the same point."""
    if jax.process_count() == 1:
        return np.array([values])
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(np.array(values, np.int32))


def check_all_agree(text: str, what: str) -> None:
    if len(np.unique(from_every_host(zlib.crc32(text.encode()) >> 1))) > 1:
        raise InputError(f"the processes differ in {what}; start each with the same command and files")


@contextmanager
def refusing_together() -> Iterator[None]:
    """What one process refuses in this block, all do. Otherwise the others would wait for it."""
    try:
        yield
    except InputError:
        from_every_host(True)
        raise
    if len(refused := np.flatnonzero(from_every_host(False))):
        raise InputError(f"process {refused[0]} could not go on; its own output says why")
