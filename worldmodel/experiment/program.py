"""The loop of one run, compiled for many: sharded over devices, and vmapped within each."""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from worldmodel.experiment.budget import check_compiling_fits
from worldmodel.loop.drivers import Call, CompiledLoop
from worldmodel.loop.evaluation import measure, select_members
from worldmodel.maths.pytrees import PyTree
from worldmodel.maths.replicas import AXIS
from worldmodel.runtime.cache import keep_compilations
from worldmodel.runtime.compiling import compiled, least_bytes
from worldmodel.runtime.devices import compiler_options, lowered, tree_bytes

COPY_BYTES = 256_000_000
_RUNS, _SHARED = PartitionSpec(("runs", AXIS)), PartitionSpec()


class _Compiled(NamedTuple):
    function: Any
    scratch_bytes: int


class Program:
    """One call handles a slice of `size` replicas in this process: `width` on each device.

    A run is one replica, unless it is split over devices. Its replicas are neighbours, each with a whole `RunState`.
    """

    def __init__(self, loop: CompiledLoop, devices: list[jax.Device], width: int) -> None:
        self.loop = loop
        self.devices = [device for device in devices if device.process_index == jax.process_index()]
        self.width = width
        self.size = len(self.devices) * width
        split = loop.setup.config.loop.devices_per_run
        self.replicas_per_run = split // jax.process_count()
        self.sharding = NamedSharding(Mesh(np.reshape(devices, (-1, split)), ("runs", AXIS)), _RUNS)
        self.compile_seconds = 0.0  # that the caller has waited
        self._pending: dict[str, Future[_Compiled]] = {}
        self._layout = str([width, [(device.id, device.device_kind) for device in self.devices]])
        params, deterministic = loop.state_spec.agent.params, loop.setup.config.loop.deterministic
        self._options = compiler_options(self.devices[0], params, deterministic, len(self.devices))

    def begin_compiling(self) -> None:
        """It returns once all is traced. XLA compiles in other threads, while Python traces the next function."""
        if self._pending:
            return
        keep_compilations()
        with self._waiting():
            threads = ThreadPoolExecutor()
            calls = training_calls(self.loop, self.offline)
            self._pending = {name: threads.submit(self._compiler(name, call)) for name, call in calls.items()}
            threads.shutdown(wait=False)

    @cached_property
    def compiled(self) -> dict[str, Any]:
        self.begin_compiling()
        with self._waiting():
            return {name: pending.result().function for name, pending in self._pending.items()}

    @cached_property
    def select_members(self) -> Any:
        return self._lowered(selection_call(self.loop), "select").compile(self._options)

    @cached_property
    def offline(self) -> Any:
        """The dataset, on every device. CPU devices all use the host's own arrays."""
        everywhere = NamedSharding(self.sharding.mesh, _SHARED)

        def share(values: np.ndarray) -> jax.Array:
            views = [jax.device_put(values, device, may_alias=True) for device in self.devices]
            return jax.make_array_from_single_device_arrays(values.shape, everywhere, views)

        return jax.tree.map(share, self.loop.offline)

    def scratch_bytes(self) -> int:
        """Working memory on each device, beyond the runs' states."""
        return max(self._pending[name].result().scratch_bytes for name in self.compiled)

    def to_devices(self, runs: list[PyTree]) -> PyTree:
        """One slice, from `size` trees of NumPy arrays."""
        stacked = jax.tree.map(lambda *xs: np.stack(xs).reshape(self._slice_shape(xs[0], self.size)), *runs)
        return self._on_devices(stacked)

    def put(self, vectors: np.ndarray) -> list[Any]:
        """A slice for each `size` rows of `vectors` [replicas, N]. In one process, a call takes NumPy's fastest."""
        slices = list(vectors.reshape(-1, *self._slice_shape(vectors[0], self.size)))
        return slices if jax.process_count() == 1 else self._on_devices(slices)

    def to_host(self, states: PyTree, spec: PyTree) -> Iterator[PyTree]:
        """The inverse of `to_devices`, for runs whose arrays have the shapes of `spec`.

        An accelerator may hold more than the host can, so its runs are copied a few at a time.
        """
        at_once = max(COPY_BYTES // max(tree_bytes(spec), 1), 1)
        if self.width == 1 or at_once >= self.size:
            yield from _rows(jax.tree.map(local_copy, states), spec, self.size)
            return
        for device, start in product(range(len(self.devices)), range(0, self.width, at_once)):
            count = min(at_once, self.width - start)
            yield from _rows(jax.tree.map(partial(_copy_of_rows, device, start, count), states), spec, count)

    def _on_devices(self, arrays: PyTree) -> PyTree:
        if jax.process_count() > 1:
            return jax.make_array_from_process_local_data(self.sharding, arrays)
        return jax.device_put(arrays, self.sharding)

    def _slice_shape(self, run: Any, replicas: int) -> tuple[int, ...]:
        """Without vmap, runs are joined along their own first axis: dropping an axis would copy the replay."""
        if self.width == 1 and run.shape:
            return (replicas * run.shape[0], *run.shape[1:])
        return (replicas, *run.shape)

    def _compiler(self, name: str, call: Call) -> Callable[[], _Compiled]:
        """What is left to do once the call has been traced, or found in the cache."""
        setup, key = self.loop.setup, name + self._layout
        cache = setup.trace_cache if call.knows_the_task else setup.learning_cache
        # A program from JAX's own cache serialises without its kernels. Under a new name, it cannot come from there.
        lower = partial(self._lowered, call, f"{name}_{uuid.uuid4().hex}" if cache.folder else name)
        ready = None if cache.has(key) else lower()

        def make() -> _Compiled:
            function: Any = compiled(ready or lower(), self._options)
            return _Compiled(function, function.memory_analysis().temp_size_in_bytes)

        def load(stored: _Compiled) -> _Compiled:
            _load_lapack()
            payload, inputs, outputs = stored.function
            function = deserialize_and_load(payload, inputs, outputs, execution_devices=self.devices)
            return stored._replace(function=function)

        return partial(cache.remembered, key, make, lambda each: each._replace(function=serialize(each.function)), load)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - started

    def _lowered(self, call: Call, name: str) -> Any:
        function, own, shared = call[:3]

        def for_one(*args: Any) -> Any:
            unpacked = jax.tree.map(lambda x, like: x.reshape(like.shape), args[: len(own)], own)
            return jax.tree.map(jnp.atleast_1d, function(*unpacked, *args[len(own) :]))

        on_device = for_one if self.width == 1 else jax.vmap(function, (0,) * len(own) + (None,) * len(shared))
        specs = (_RUNS,) * len(own) + (_SHARED,) * len(shared)
        sharded = _shard_map(on_device, self.sharding.mesh, specs)
        sharded.__name__ = name
        replicas = self.size * jax.process_count()
        slices = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(self._slice_shape(x, replicas), x.dtype, sharding=self.sharding), own
        )
        # Left to itself, XLA returns empty arrays unsharded, and the next call refuses them.
        traced = jax.jit(sharded, out_shardings=self.sharding, donate_argnums=0 if call.donates else ()).trace(
            *slices, *shared
        )
        check_compiling_fits(least_bytes(traced))
        return lowered(traced, self.devices[0])


def _load_lapack() -> None:
    """JAX does so when it lowers linear algebra. A stored program is not lowered, and would call a null pointer."""
    jax.jit(jax.lax.linalg.cholesky).lower(np.eye(1, dtype=np.float32))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Empty:
    shape: tuple[int, ...]
    dtype: Any


def _shard_map(function: Callable[..., PyTree], mesh: Any, specs: tuple) -> Callable[..., PyTree]:
    """Empty arrays, such as MJX's state has, pass as their shapes alone: jax 0.11 crashes when it shards them."""

    def hidden(tree: PyTree, rows: Callable[[int], int]) -> PyTree:
        return jax.tree.map(lambda x: x if x.size else _Empty((rows(len(x)), *x.shape[1:]), x.dtype), tree)

    def shown(tree: PyTree) -> PyTree:
        def is_empty(x: Any) -> bool:
            return isinstance(x, _Empty)

        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype) if is_empty(x) else x, tree, is_leaf=is_empty)

    def on_device(*args: PyTree) -> PyTree:
        return hidden(function(*shown(args)), lambda rows: rows * mesh.size)

    sharded = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=_RUNS, check_vma=False)
    return lambda *args: shown(sharded(*hidden(args, lambda rows: rows // mesh.size)))


def training_calls(loop: CompiledLoop, offline: Any) -> dict[str, Call]:
    return loop.calls(offline) | {"measure": Call(partial(measure, loop.setup), (loop.state_spec,), (np.int32(0),))}


def selection_call(loop: CompiledLoop) -> Call:
    played = np.zeros(loop.state_spec.metrics.descent.shape, np.float32) if loop.setup.task.on_host else None
    return Call(partial(select_members, loop.setup), (loop.state_spec, played), (np.int32(0),), donates=True)


def local_copy(array: jax.Array) -> np.ndarray:
    """This process's replicas. `np.asarray` would keep its copy alive, or share memory that is about to be donated."""
    return np.concatenate(_shards(array))


def _shards(array: jax.Array) -> list[jax.Array]:
    return [shard.data for shard in sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)]


def _copy_of_rows(device: int, start: int, count: int, array: jax.Array) -> np.ndarray:
    return np.array(jax.lax.dynamic_slice_in_dim(_shards(array)[device], start, count))


def _rows(arrays: PyTree, spec: PyTree, count: int) -> list[PyTree]:
    arrays = jax.tree.map(lambda x, like: x.reshape(count, *like.shape), arrays, spec)
    return [jax.tree.map(lambda x, row=row: x[row, ...], arrays) for row in range(count)]
