"""Compiling a large program for the CPU, in little memory.

One of XLA's threads writes the kernels, and a pool of others compiles them. Each kernel that waits for the pool gets
a compiler of its own, which costs a megabyte and as much time as the kernel does. With few cores, thousands wait.
So the writing thread is given a lower priority, and the pool keeps up with it.
"""

import contextlib
import ctypes
import os
import platform
import sys
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.extend import xla
from jax.extend.core import Jaxpr, jaxprs_in_params

NICENESS = 10  # a ninth of the usual share of a busy core
BYTES_PER_EQUATION = 25_000
THREAD_NAME = "worldmodel-compiler"


def least_bytes(traced: jax.stages.Traced) -> int:
    """That compiling takes. With two cores it can be three times as much."""

    def equations(jaxpr: Jaxpr) -> int:
        return sum(1 + sum(map(equations, jaxprs_in_params(each.params))) for each in jaxpr.eqns)

    return BYTES_PER_EQUATION * equations(traced.jaxpr.jaxpr)


def compiled(program: jax.stages.Lowered, options: dict[str, Any]) -> jax.stages.Compiled:
    # Only Linux gives each thread a priority of its own.
    is_paced = sys.platform == "linux" and jax.default_backend() == "cpu"
    with _paced() if is_paced else contextlib.nullcontext(), ThreadPoolExecutor(1, THREAD_NAME) as thread:
        function = thread.submit(program.compile, options).result()
    _return_freed_memory()
    return function


@contextlib.contextmanager
def _paced() -> Iterator[None]:
    """XLA's last pass over a program runs in the thread that then writes its kernels."""
    _start_the_pool()
    own_pass: dict[str, Any] = {"name": uuid.uuid4().hex, "stage": xla.PipelineStage.POST_SCHEDULER, "platforms": "cpu"}
    xla.register_hlo_module_transformation(_give_way, **own_pass)
    try:
        yield
    finally:
        xla.clear_hlo_module_transformation(**own_pass)


@cache
def _start_the_pool() -> None:
    """Its threads inherit the priority of the one that first needs them."""
    jax.jit(lambda x: x + 1).lower(np.float32(0)).compile()


def _give_way(_: bytes) -> None:
    """A priority cannot be raised again, so only a thread that does nothing but compile may lower its own.

    JAX 0.10 has such threads, which Python does not know. Later versions compile in the caller's.
    """
    this = threading.get_native_id()
    if all(each.name.startswith(THREAD_NAME) for each in threading.enumerate() if each.native_id == this):
        with contextlib.suppress(OSError):  # which a sandbox may raise
            os.setpriority(os.PRIO_PROCESS, this, os.getpriority(os.PRIO_PROCESS, os.getpid()) + NICENESS)


def _return_freed_memory() -> None:
    """Linux's C library would keep most of what the compiler has freed, and that would count against every limit."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
