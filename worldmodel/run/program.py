"""The loop of one run, compiled for many: sharded over devices, and vmapped within each."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from worldmodel.run.build import hyper_of
from worldmodel.run.devices import compiler_options
from worldmodel.run.loop import Loop

_RUNS, _SHARED = PartitionSpec("runs"), PartitionSpec()


class Functions(NamedTuple):
    init: Any
    advance: Any
    measure: Any


class Program:
    """One call handles a slice of `width` runs on each device: a leading axis of `size` runs."""

    def __init__(self, loop: Loop, devices: list[Any], width: int) -> None:
        self.loop = loop
        self.devices = devices
        self.width = width
        self.size = len(devices) * width
        self.sharding = NamedSharding(Mesh(np.array(devices), ("runs",)), _RUNS)
        self.compile_seconds = 0.0

    @cached_property
    def compiled(self) -> Functions:
        started = time.perf_counter()
        options = compiler_options(self.devices[0])
        with ThreadPoolExecutor() as pool:  # XLA compiles one function while Python traces the next
            jobs = [pool.submit(lowered.compile, options) for lowered in self._lower()]
        self.compile_seconds = time.perf_counter() - started
        return Functions(*(job.result() for job in jobs))

    def scratch_bytes(self) -> int:
        """Working memory on each device, beyond the runs' states."""
        return max(function.memory_analysis().temp_size_in_bytes for function in self.compiled)

    def _lower(self) -> Any:
        loop, schedule = self.loop, self.loop.setup.schedule
        identity = self._slice_of((np.uint32(0), np.uint32(0), hyper_of(loop.setup.config)))
        init = jax.jit(self._for_many(loop.init, 3, 0)).lower(*identity)
        yield init
        state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.sharding), init.out_info)
        advance = jax.jit(self._for_many(loop.advance, 1, 3), donate_argnums=0)
        yield advance.lower(state, schedule.clock_at(0), schedule.phase_at(0)[0], np.int32(0))
        yield jax.jit(self._for_many(loop.measure, 1, 1)).lower(state, np.int32(0))

    def _slice_of(self, run: Any) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((self.size, *x.shape), x.dtype, sharding=self.sharding), run)

    def _for_many(self, function: Callable[..., Any], mapped: int, shared: int) -> Callable[..., Any]:
        """The first `mapped` arguments, and the result, get the axis of runs."""

        def for_one(*args: Any) -> Any:
            result = function(*jax.tree.map(lambda x: x[0], args[:mapped]), *args[mapped:])
            return jax.tree.map(lambda x: x[None], result)

        on_device = for_one if self.width == 1 else jax.vmap(function, (0,) * mapped + (None,) * shared)
        specs = (_RUNS,) * mapped + (_SHARED,) * shared
        return jax.shard_map(on_device, mesh=self.sharding.mesh, in_specs=specs, out_specs=_RUNS, check_vma=False)
