"""How much memory runs take, and how much their devices have."""

import math

import jax

from environments.host.task import HostTask
from environments.task import Task
from worldmodel.maths.pytrees import PyTree
from worldmodel.runtime.host_memory import free_host_memory, user_limit
from worldmodel.runtime.signals import guarded


def tree_bytes(tree: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def copy_bytes(task: Task) -> int:
    """What each copy of a Python environment takes, outside the state. Measuring resets one; 0 until it is tried."""
    with guarded(task):
        return task.copy_bytes if isinstance(task, HostTask) and task.env.is_tried else 0


def free_device_memory(devices: list[jax.Device]) -> int:
    """The bytes that are free on all the devices together."""
    if devices[0].platform == "cpu":
        return free_host_memory()
    stats = [device.memory_stats() or {} for device in devices]  # some allocators keep none
    free = [each["bytes_limit"] - each["bytes_in_use"] for each in stats if "bytes_limit" in each]
    return min([min(free) * len(devices) if free else free_host_memory(), *user_limit()])
