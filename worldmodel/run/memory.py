"""How much memory there is, and how much runs take."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil

from worldmodel.errors import InputError
from worldmodel.run.loop import RunState

LIMIT_VARIABLE = "WORLDMODEL_MEMORY_GB"


class Footprint(NamedTuple):
    """Bytes of one run."""

    replay: int
    agent: int  # parameters, optimiser state and target networks
    environments: int

    @staticmethod
    def of(state: RunState) -> "Footprint":
        return Footprint(
            tree_bytes((state.ring, state.episode_index)),
            tree_bytes(state.agent),
            tree_bytes((state.episodes, state.returns)),
        )

    def advice(self) -> str:
        options = ("loop.buffer_size", "the networks' hidden_units or the latents' size", "loop.num_envs")
        return f"lower {options[self.index(max(self))]}"


def tree_bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def in_words(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def free_host_memory() -> int:
    """As limited by a container, a scheduler, or the user."""
    free = [psutil.virtual_memory().available, *_cgroup_headroom()]
    if text := os.environ.get(LIMIT_VARIABLE):
        try:
            free.append(int(float(text) * 1e9))
        except (ValueError, OverflowError):
            raise InputError(f"{LIMIT_VARIABLE} must be a number of gigabytes, not {text!r}") from None
    return max(min(free), 0)


def free_device_memory(devices: list[Any]) -> int:
    """Over all the devices together."""
    if devices[0].platform == "cpu":
        return free_host_memory()
    stats = [device.memory_stats() for device in devices]
    return min(each["bytes_limit"] - each["bytes_in_use"] for each in stats) * len(devices)


def _cgroup_headroom() -> list[int]:
    """Each limit on this process's control groups, less what the process holds."""
    root, limits = Path("/sys/fs/cgroup"), []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for level in (group, *group.parents):
                for file in (root / level / "memory.max", root / "memory" / level / "memory.limit_in_bytes"):
                    with contextlib.suppress(OSError, ValueError):
                        limits.append(int(file.read_text()))
    return [limit - psutil.Process().memory_info().rss for limit in limits]
