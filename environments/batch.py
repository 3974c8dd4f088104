"""Many copies of a task, stepped together."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from environments.contract import Discrete, Space
from environments.spaces.masks import or_all

if TYPE_CHECKING:
    from environments.task import Outcome, Task, TaskState


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`where` over pytrees. The condition's axes are the leaves' leading axes."""

    def choose(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(jnp.ndim(condition), jnp.ndim(a))), a, b)

    return jax.tree.map(choose, if_true, if_false)


@custom_vmap
def in_any_run(flags: Array) -> Array:
    """The flags; but under vmap, those of all runs together, so that a loop or a branch can still turn on them."""
    return flags


@in_any_run.def_vmap
def _in_any_of_all_runs(runs: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return in_any_run(flags.any(axis=0)), False


def zero_action(space: Space) -> Array:
    return jnp.zeros((), jnp.int32) if isinstance(space, Discrete) else jnp.zeros(space.shape, jnp.float32)


def random_action(key: Array, space: Space, action_mask: Array | None = None) -> Array:
    """Uniform; with a mask [n], over the legal ones."""
    if action_mask is not None:
        return jax.random.categorical(key, jnp.where(or_all(action_mask), 0.0, -jnp.inf)).astype(jnp.int32)
    if isinstance(space, Discrete):
        return jax.random.randint(key, (), 0, space.n, jnp.int32)
    return jax.random.uniform(key, space.shape, jnp.float32, jnp.asarray(space.low), jnp.asarray(space.high))


class TaskBatch:
    """`size` copies of a task, stepped together. Every argument but the key, and every result, has an axis [E]."""

    def __init__(self, task: Task, size: int) -> None:
        self.task = task
        self.size = size

    def reset(self, key: Array) -> tuple[TaskState, Array]:
        return jax.vmap(self.task.reset)(jax.random.split(key, self.size))

    def step(self, key: Array, state: TaskState, action: Array) -> Outcome:
        return jax.vmap(self.task.step)(jax.random.split(key, self.size), state, action)

    def reset_where(self, key: Array, done: Array, state: TaskState, obs: Array) -> tuple[TaskState, Array]:
        """Start new episodes where `done`, and spend nothing on making mazes when none is.

        An accelerator would wait for the host to decide that, which takes longer than most resets.
        """
        if jax.default_backend() != "cpu" and not (self.task.on_host or getattr(self.task.env, "slow_reset", False)):
            return self._restarted(key, done, state, obs)

        def reset(pending: tuple[Array, Any]) -> tuple[Array, Any]:
            return pending[0] & False, self._restarted(key, done, *pending[1])

        # A loop of at most one turn: under vmap, a `cond` would always run both branches.
        return jax.lax.while_loop(lambda pending: pending[0], reset, (self.any(done), (state, obs)))[1]

    def random_actions(self, key: Array, action_mask: Array | None = None) -> Array:
        keys = jax.random.split(key, self.size)
        return jax.vmap(lambda key, mask: random_action(key, self.task.action_space, mask))(keys, action_mask)

    def any(self, flags: Array) -> Array:
        """The condition of a loop that steps or resets these copies."""
        return flags.any()

    def same_in_all_runs(self, key: Array, own: Array) -> Array:
        """A key that all runs share, tied to a run's `own`, so that under vmap each still gets copies of its own."""
        return key

    def release(self, state: TaskState) -> None:
        """These episodes will not be stepped again. Only environments on the host have anything to give back."""

    def _restarted(self, key: Array, done: Array, state: TaskState, obs: Array) -> tuple[TaskState, Array]:
        return select(done, self.reset(key), (state, obs))
