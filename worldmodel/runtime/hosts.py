"""Several processes that train the same runs together, each on its own devices.

Every process runs the same program, so whatever one decides by its own clock or memory, all must agree on.
"""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np

from worldmodel.errors import InputError
from worldmodel.runtime.devices import make_cpu_devices


def join_hosts(
    coordinator: str | None = None, process: tuple[int, int] | None = None, devices: int | None = None
) -> None:
    """Be process I of N, meeting at `coordinator` (HOST:PORT). Without arguments, SLURM or MPI says who is who.

    Call it before JAX computes anything. On CPUs, this process brings `devices` devices, or one.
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
    try:
        jax.distributed.initialize(coordinator, count, number, coordinator_bind_address=coordinator)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"cannot join the other processes: {error}") from error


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
