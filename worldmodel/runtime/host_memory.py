"""How much memory this process can still use."""

import contextlib
import os
from itertools import product
from pathlib import Path

import psutil

from worldmodel.errors import InputError

LIMIT_VARIABLE = "WORLDMODEL_MEMORY_GB"
# Versions 2 and 1 of control groups: the folder, the files of the limit and the usage, and memory.stat's prefix.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def in_words(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def free_host_memory() -> int:
    """The bytes that are free, within the limits of a container, a scheduler, or the user."""
    return max(min([psutil.virtual_memory().available, *_cgroup_headroom(), *user_limit()]), 0)


def user_limit() -> list[int]:
    """The user's limit in bytes, as a list that is empty if none is set."""
    text = os.environ.get(LIMIT_VARIABLE)
    try:
        return [int(float(text) * 1e9)] if text else []
    except (ValueError, OverflowError):
        raise InputError(f"{LIMIT_VARIABLE} must be a number of gigabytes, not {text!r}") from None


def _cgroup_headroom(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> list[int]:
    """Each limit on this process's control groups, less what all the group's processes hold."""
    headroom = []
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for level, (folder, limit, usage, prefix) in product((group, *group.parents), _CGROUP_FILES):
                with contextlib.suppress(OSError, ValueError):
                    place = root / folder / level
                    headroom.append(int((place / limit).read_text()) - _held(place, usage, prefix))
    return headroom


def _held(group: Path, usage: str, prefix: str) -> int:
    """Cached files do not count, since the kernel drops them to make room."""
    with contextlib.suppress(OSError, ValueError):
        stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
        return int((group / usage).read_text()) - cached
    return psutil.Process().memory_info().rss
