"""Stepping Python environments from inside a compiled loop, through callbacks to the host.

The compiled side holds only a handle to a batch of them. Each callback returns the handle that the next one
takes, and that alone keeps them in order.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax import Array
from jax.experimental import io_callback

from environments.blame import raised
from environments.contract import SUCCESS_FLAGS, EnvError
from environments.guard import Guard
from environments.task import Outcome, Task, TaskBatch, resting_action

NOISE_BYTES = 2_000_000  # a process grows by this much for no reason


class HostEnvironment:
    """Marks an adapter whose copies are Python objects with Gymnasium's `reset` and `step`."""

    guard: Guard
    reports_success: bool  # true once any copy's info has held a flag of success


class HostState(NamedTuple):
    handle: Array  # [E], the same in every entry
    seed: Array  # [E], of the episodes under way


class Copy:
    """One environment, with what `Task` adds to a pure one: a time limit, repeated and sticky actions."""

    def __init__(self, task: "HostTask", **options: Any) -> None:
        # Not the task itself, which closes its copies once nothing refers to it.
        self._adapter, self._time_limit = task.env, task.time_limit
        self._repeats, self._stickiness = task.action_repeat, task.sticky_actions
        self._resting = resting_action(task.action_space)
        self.env = self._run("making it", self._adapter.factory, **options)

    def reset(self, seed: int) -> np.ndarray:
        self._elapsed = 0
        self._last_action = self._resting
        self._random = np.random.default_rng([seed, 1])
        return self._observation("reset", self._run("reset", self.env.reset, seed=seed)[0])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, bool]:
        """The observation, the reward, and whether it terminated, was truncated, and reached its goal."""
        total, success = 0.0, False
        for _ in range(self._repeats):
            taken = self._last_action if self._stickiness and self._random.random() < self._stickiness else action
            obs, reward, terminated, truncated, info = self._run("step", self.env.step, self._adapter.action(taken))
            total, self._elapsed, self._last_action = total + float(reward), self._elapsed + 1, taken
            truncated = truncated or self._elapsed == self._time_limit
            if flags := [info[name] for name in SUCCESS_FLAGS if name in info]:
                self._adapter.reports_success, success = True, success or bool(flags[0])
            if terminated or truncated:
                break
        if not abs(total) <= float(np.finfo(np.float32).max):
            raise EnvError(f"step returned the reward {total}")
        return self._observation("step", obs), total, terminated, truncated, success

    def _run(self, name: str, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        self.busy = True
        try:
            return method(*arguments, **options)
        except Exception as error:
            raise EnvError(f"{name} raised {raised(error)}") from error
        finally:
            self.busy = False

    def _observation(self, source: str, given: Any) -> np.ndarray:
        obs, expected = self._adapter.observation(given), self._adapter.observation_space.shape
        if obs.shape != expected:
            raise EnvError(f"{source} returned an observation of shape {obs.shape}, but its space has {expected}")
        if obs.dtype.kind == "f" and not np.isfinite(obs).all():
            raise EnvError(f"{source} returned an observation that is NaN or infinite")
        return obs


class HostTask(Task):
    """Owns the copies. Every episode is seeded, so a copy that was released can serve any other batch."""

    on_host = True

    def _prepare(self) -> None:
        space = self.env.observation_space
        self.obs_spec = jax.ShapeDtypeStruct(space.shape, space.dtype)
        self._batches: dict[int, list[Copy]] = {}
        self._idle: list[Copy] = []
        self._handles = itertools.count()
        self._ended: set[Copy] = set()
        weakref.finalize(self, _close, self._batches, self._idle)

    def batch(self, size: int) -> TaskBatch:
        return HostBatch(self, size)

    @cached_property
    def copy_bytes(self) -> int:
        """The memory that one more copy takes, measured by making one."""
        process = psutil.Process()
        before, copy = process.memory_info().rss, Copy(self)
        self._idle.append(copy)
        copy.reset(0)
        grown = process.memory_info().rss - before
        return grown if grown > NOISE_BYTES else 0

    def pictures(self, seed: int, actions: Iterable[np.ndarray]) -> list[np.ndarray]:
        """An episode, played again in a copy that draws itself."""
        copy = Copy(self, render_mode="rgb_array")
        try:
            copy.reset(seed)
            return [copy.env.render(), *(copy.env.render() for _ in map(copy.step, actions))]
        finally:
            copy.env.close()

    def open(self, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        handle = next(self._handles) % 2**31
        copies = self._batches[handle] = [self._take() for _ in seeds]
        observations = [copy.reset(seed) for copy, seed in zip(copies, seeds.tolist(), strict=True)]
        return np.full(len(seeds), handle, np.int32), np.stack(observations)

    def restart(self, handle: np.ndarray, done: np.ndarray, seeds: np.ndarray, obs: np.ndarray) -> tuple[Any, Any]:
        obs = obs.copy()
        for index in np.flatnonzero(done):
            copy = self._batches[handle[0]][index]
            obs[index] = copy.reset(int(seeds[index]))
            self._ended.discard(copy)
        return handle, obs

    def advance(self, handle: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        results = []
        for copy, action in zip(self._batches[handle[0]], actions, strict=True):
            # An evaluation plays on until its last episode ends, but Gymnasium forbids stepping one that has.
            # And a diverged agent's NaN must reach no environment, which may be a machine.
            diverged = action.dtype.kind == "f" and not np.isfinite(action).all()
            if diverged or copy in self._ended:
                obs = np.zeros(self.obs_spec.shape, self.obs_spec.dtype)
                results.append((obs, np.nan if diverged else 0.0, False, True, False))
            else:
                results.append(copy.step(action))
            if any(results[-1][2:4]):
                self._ended.add(copy)
        dtypes = self.obs_spec.dtype, np.float32, bool, bool, np.float32
        return handle, *(
            np.array(column, dtype) for column, dtype in zip(zip(*results, strict=True), dtypes, strict=True)
        )

    def release(self, handle: np.ndarray) -> None:
        copies = self._batches.pop(handle[0])
        self._ended.difference_update(copies)
        self._idle += copies

    def _take(self) -> Copy:
        try:
            return self._idle.pop()  # atomic, where checking first would race with another device's callback
        except IndexError:
            return Copy(self)


class HostBatch(TaskBatch):
    task: HostTask

    def reset(self, key: Array) -> tuple[Any, Array]:
        return self._open(self._seeds(key))

    def reopen(self, key: Array, state: Any, unplayed: Array) -> tuple[Any, Array]:
        """New copies for a stored state. Episodes that are still `unplayed` [E] start as they did before."""
        return self._open(jnp.where(unplayed, state.seed, self._seeds(key)))

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        numbers, flags = (jax.ShapeDtypeStruct((self.size,), dtype) for dtype in (np.float32, bool))
        results = (state.handle, self._observations(), numbers, flags, flags, numbers)
        handle, obs, reward, terminated, truncated, success = self._call(
            self.task.advance, results, state.handle, action
        )
        goal = self.task.goal
        metrics = {"success": success} | ({"distance": goal.distance(obs)} if goal else {})
        return Outcome(state._replace(handle=handle), obs, reward, terminated, truncated, metrics)

    def release(self, state: Any) -> None:
        self._call(self.task.release, None, state.handle)

    def _restarted(self, key: Array, done: Array, state: Any, obs: Array) -> tuple[Any, Array]:
        seeds = jnp.where(done, self._seeds(key), state.seed)
        handle, obs = self._call(self.task.restart, (state.handle, obs), state.handle, done, seeds, obs)
        return HostState(handle, seeds), obs

    def _open(self, seeds: Array) -> tuple[HostState, Array]:
        results = jax.ShapeDtypeStruct((self.size,), np.int32), self._observations()
        handle, obs = self._call(self.task.open, results, seeds)
        return HostState(handle, seeds), obs

    def _seeds(self, key: Array) -> Array:
        return jax.random.bits(key, (self.size,))

    def _observations(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.size, *self.task.obs_spec.shape), self.task.obs_spec.dtype)

    def _call(self, function: Any, results: Any, *arguments: Array) -> Any:
        shapes, guard = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), results), self.task.env.guard

        def made_up() -> Any:  # with every flag set, so that an evaluation ends at once
            return jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)

        def call(*arrays: Array) -> Any:
            given = [np.asarray(array) for array in arrays]
            return guard.call(lambda: function(*given), made_up)

        return io_callback(call, shapes, *arguments)


def _close(batches: dict[int, list[Copy]], idle: list[Copy]) -> None:
    for copy in itertools.chain(idle, *batches.values()):
        if not copy.busy:  # one that hangs in its step may hang in this too
            with contextlib.suppress(Exception):  # a failed one has been reported already
                copy.env.close()
