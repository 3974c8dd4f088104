"""Stepping Python environments from inside a compiled loop, through callbacks to the host.

The compiled side holds only a handle to a batch of them. Each callback returns the handle that the next one
takes, and that alone keeps them in order.
"""

import itertools
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import io_callback

from environments.batch import TaskBatch
from environments.task import Outcome, Task


class HostEnvironment:
    """Marks an adapter whose copies are Python objects with Gymnasium's `reset` and `step`."""


class HostState(NamedTuple):
    handle: Array  # [E], the same in every entry
    seed: Array  # [E], of the episodes under way


class Copy:
    """One environment, with what `Task` adds to a pure one: a time limit, repeated and sticky actions."""

    def __init__(self, task: "HostTask", **options: Any) -> None:
        # Not the task itself, which closes its copies once nothing refers to it.
        self._adapter, self._time_limit = task.env, task.time_limit
        self._repeats, self._stickiness = task.action_repeat, task.sticky_actions
        self.env = self._adapter.factory(**options)

    def reset(self, seed: int) -> np.ndarray:
        self._elapsed = 0
        self._last_action: np.ndarray | None = None
        self._random = np.random.default_rng([seed, 1])
        return self._adapter.observation(self.env.reset(seed=seed)[0])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, bool]:
        """The observation, the reward, and whether it terminated, was truncated, and reached its goal."""
        total, success = 0.0, False
        for _ in range(self._repeats):
            if self._stickiness and self._random.random() < self._stickiness:
                taken = np.zeros_like(action) if self._last_action is None else self._last_action
            else:
                taken = action
            obs, reward, terminated, truncated, info = self.env.step(self._adapter.action(taken))
            total, self._elapsed, self._last_action = total + float(reward), self._elapsed + 1, taken
            truncated = truncated or self._elapsed == self._time_limit
            success |= bool(info.get("is_success", info.get("success", False)))
            if terminated or truncated:
                break
        return self._adapter.observation(obs), total, terminated, truncated, success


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
            over = np.zeros(self.obs_spec.shape, self.obs_spec.dtype), 0, False, True, False
            results.append(over if copy in self._ended else copy.step(action))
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
        handle, obs, reward, terminated, truncated, success = _call(self.task.advance, results, state.handle, action)
        goal = self.task.goal
        metrics = {"success": success} if self.task.env.reports_success else {}
        metrics |= {"distance": goal.distance(obs)} if goal else {}
        return Outcome(state._replace(handle=handle), obs, reward, terminated, truncated, metrics)

    def release(self, state: Any) -> None:
        _call(self.task.release, None, state.handle)

    def _restarted(self, key: Array, done: Array, state: Any, obs: Array) -> tuple[Any, Array]:
        seeds = jnp.where(done, self._seeds(key), state.seed)
        handle, obs = _call(self.task.restart, (state.handle, obs), state.handle, done, seeds, obs)
        return HostState(handle, seeds), obs

    def _open(self, seeds: Array) -> tuple[HostState, Array]:
        handle, obs = _call(self.task.open, (jax.ShapeDtypeStruct((self.size,), np.int32), self._observations()), seeds)
        return HostState(handle, seeds), obs

    def _seeds(self, key: Array) -> Array:
        return jax.random.bits(key, (self.size,))

    def _observations(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.size, *self.task.obs_spec.shape), self.task.obs_spec.dtype)


def _call(function: Any, results: Any, *arguments: Array) -> Any:
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), results)
    return io_callback(lambda *arrays: function(*map(np.asarray, arrays)), shapes, *arguments)


def _close(batches: dict[int, list[Copy]], idle: list[Copy]) -> None:
    for copy in itertools.chain(idle, *batches.values()):
        copy.env.close()
