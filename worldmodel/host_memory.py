"""How much memory this process can still use."""

import contextlib
import os
from pathlib import Path

import psutil

from worldmodel.errors import InputError

LIMIT_VARIABLE = "WORLDMODEL_MEMORY_GB"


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
