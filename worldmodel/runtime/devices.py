"""Which devices there are, their memory, and how XLA should compile for them. Nothing here happens at import."""

import contextlib
import importlib
import math
import os
import platform
import re
from pathlib import Path
from typing import Any

import jax

from environments.host.task import HostTask
from environments.task import Task
from worldmodel.errors import InputError
from worldmodel.maths.pytrees import PyTree
from worldmodel.runtime.host_memory import free_host_memory, user_limit
from worldmodel.runtime.signals import guarded

MAX_CPU_DEVICES = 1024
NEWEST_TUNED_JAX = (0, 11)  # XLA renames its options, and refuses to compile with one that it does not know


def usable_cores() -> int:
    """The cores that this process may use, under a scheduler's affinity mask or a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def processor_description() -> str:
    """The processor's model and instruction sets, where the system tells."""
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        return str(re.findall(r"^(?:model name|flags|Features|CPU part)\s*:(.*)", first, re.MULTILINE))
    return platform.machine() + platform.processor()


def make_cpu_devices(count: int | None, default: int) -> None:
    """`count` of them, or `default` if that is more; unless the user chose their number, or JAX has started."""
    if count is not None and not 1 <= count <= MAX_CPU_DEVICES:
        raise InputError(f"--devices must be between 1 and {MAX_CPU_DEVICES}, not {count}")
    chosen_by_user = jax.config.values["jax_num_cpu_devices"] > 0 or _user_set("xla_force_host_platform_device_count")
    if not chosen_by_user:
        with contextlib.suppress(RuntimeError):  # raised once JAX has started
            jax.config.update("jax_num_cpu_devices", max(count or 0, default))


def set_up_devices(count: int | None = None) -> list[jax.Device]:
    """The devices to train on. Call it before JAX computes anything, and the CPU gets one for each core.

    Args:
        count: How many devices to use. The CPU is divided into that many, if they are more than its cores.
    """
    make_cpu_devices(count, usable_cores())
    devices = jax.local_devices()
    if count is not None and count > len(devices):
        raise InputError(f"--devices {count}: JAX has only {len(devices)} ({devices[0].platform})")
    return devices[:count]


def is_tuned_for(device: jax.Device) -> bool:
    return device.platform == "cpu" and jax.__version_info__[:2] <= NEWEST_TUNED_JAX


def lowered(traced: jax.stages.Traced, device: jax.Device) -> jax.stages.Lowered:
    """With the CPU's faster forms of some operations, where this JAX is known to take them."""
    if is_tuned_for(device):
        # They use JAX's private names. If even a known version has changed those, the plain forms serve.
        with contextlib.suppress(ImportError, AttributeError, TypeError):
            return importlib.import_module("worldmodel.runtime.lowering").with_faster_forms(traced)
    return traced.lower()


def compiler_options(
    device: jax.Device, params: Any = None, deterministic: bool = False, device_count: int = 0
) -> dict[str, Any]:
    """Options for our own programs alone, less those that the user set in XLA_FLAGS.

    Args:
        params: The weights that the program multiplies by.
        device_count: How many devices will run it at once.
    """
    if device.platform == "gpu" and deterministic:
        return {"xla_gpu_deterministic_ops": True}
    if not is_tuned_for(device):
        return {}
    # Eigen's products are the faster ones, except at widths whose rows collide in the cache. YNNPACK's reductions
    # are slow over short axes. An empty choice cannot be given, and our programs have no convolutions.
    collide = any(x.ndim > 1 and any(size % 256 == 0 for size in x.shape[-2:]) for x in jax.tree.leaves(params))
    for_ynnpack = "LIBRARY_FUSION_TYPE_INDIVIDUAL_" + ("DOT" if collide else "CONVOLUTION")
    options: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": for_ynnpack}
    if device_count >= usable_cores():  # no core is left to run kernels side by side, so their order may suit the cache
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if _has_avx512():
        options["xla_cpu_prefer_vector_width"] = 512
    return {name: value for name, value in options.items() if not _user_set(name)}


def _user_set(flag: str) -> bool:
    return flag in os.environ.get("XLA_FLAGS", "")


def _has_avx512() -> bool:
    return "avx512f" in processor_description()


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
