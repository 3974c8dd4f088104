"""Many copies of a task, stepped together."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from environments.contract import Discrete, Space
from environments.spaces.masks import or_all

if TYPE_CHECKING:
    from environments.task import Outcome, Task, TaskState


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`where` over pytrees. The condition's axes are the leaves' leading axes."""

    def choose(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(jnp.ndim(condition), jnp.ndim(a))), a, b)

    return jax.tree.map(choose, if_true, if_false)


def zero_action(space: Space) -> Array:
    return jnp.zeros((), jnp.int32) if isinstance(space, Discrete) else jnp.zeros(space.shape, jnp.float32)


def random_action(key: Array, space: Space, action_mask: Array | None = None) -> Array:
    """Uniform; with a mask [n], over the legal ones."""
    if action_mask is not None:
        return jax.random.categorical(key, jnp.where(or_all(action_mask), 0.0, -jnp.inf)).astype(jnp.int32)
    if isinstance(space, Discrete):
        return jax.random.randint(key, (), 0, space.n, jnp.int32)
    return jax.random.uniform(key, space.shape, jnp.float32, jnp.asarray(space.low), jnp.asarray(space.high))


def random_actions(key: Array, space: Space, count: int, action_mask: Array | None = None) -> Array:
    return jax.vmap(lambda key, mask: random_action(key, space, mask))(jax.random.split(key, count), action_mask)


class TaskBatch:
    """`size` copies of a task, stepped together. Every argument but the key, and every result, has an axis [E].

    Code that plays them takes its loops from here, and so also serves a Python environment's `HostBatch`.
    """

    scan: Any = staticmethod(jax.lax.scan)
    while_loop: Any = staticmethod(jax.lax.while_loop)
    whole: Any = staticmethod(jax.jit)  # for a function that steps the copies

    def __init__(self, task: Task, size: int) -> None:
        self.task = task
        self.size = size

    def compiled(self, function: Callable[..., Any], *static: Any) -> Callable[..., Any]:
        """For a function that is called between steps, given its first arguments."""
        return partial(function, *static)

    def reset(self, key: Array) -> tuple[TaskState, Array]:
        return jax.vmap(self.task.reset)(jax.random.split(key, self.size))

    def traceable_reset(self, key: Array) -> tuple[TaskState, Array]:
        """As much of `reset` as a compiled program can do."""
        return self.reset(key)

    def step(self, key: Array, state: TaskState, action: Array) -> Outcome:
        return jax.vmap(self.task.step)(jax.random.split(key, self.size), state, action)

    def draw(self, key: Array) -> Array:
        """What `advance` needs of a key. A compiled program can do this."""
        return key

    def fetched(self, action: Array) -> Any:
        return action

    def advance(self, drawn: Any, state: TaskState, action: Array, restart: bool) -> tuple[Outcome, TaskState, Array]:
        """A step; and the state and observation to go on from, which with `restart` are new where episodes ended."""
        step_key, reset_key = jax.random.split(drawn)
        outcome = self.step(step_key, state, action)
        done, following = outcome.terminated | outcome.truncated, (outcome.state, outcome.obs)
        if not restart:
            return outcome, outcome.state, outcome.obs

        def reset(pending: tuple[Array, Any]) -> tuple[Array, Any]:
            return pending[0] & False, select(done, self.reset(reset_key), pending[1])

        # An accelerator would wait for the host to decide whether to reset, which takes longer than most resets.
        if jax.default_backend() != "cpu" and not getattr(self.task.env, "slow_reset", False):
            _, (state, obs) = reset((done, following))
        else:  # a loop of at most one turn: under vmap, a `cond` would always run both branches
            _, (state, obs) = jax.lax.while_loop(lambda pending: pending[0], reset, (done.any(), following))
        return outcome, state, obs

    def release(self, state: TaskState) -> None:
        """These episodes will not be stepped again. Only Python environments have anything to give back."""
