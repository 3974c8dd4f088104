"""Several copies of a task, stepped together. This is all that the training loop sees of it."""

from typing import Any

import jax
from jax import Array

from environments.task import Outcome, Task, TaskState, random_action, select


class TaskBatch:
    """Every argument but the key, and every result, has a leading axis [E] of `size` copies."""

    def __init__(self, task: Task, size: int) -> None:
        self.task = task
        self.size = size

    def reset(self, key: Array) -> tuple[TaskState, Array]:
        return jax.vmap(self.task.reset)(jax.random.split(key, self.size))

    def step(self, key: Array, state: TaskState, action: Array) -> Outcome:
        return jax.vmap(self.task.step)(jax.random.split(key, self.size), state, action)

    def reset_where(self, key: Array, done: Array, state: TaskState, obs: Array) -> tuple[TaskState, Array]:
        """Start new episodes where `done`, and spend nothing on making mazes when none is."""

        def reset(pending: tuple[Array, Any]) -> tuple[Array, Any]:
            return pending[0] & False, self._restarted(key, done, *pending[1])

        # A loop of at most one turn: under vmap, a `cond` would always run both branches.
        return jax.lax.while_loop(lambda pending: pending[0], reset, (done.any(), (state, obs)))[1]

    def random_actions(self, key: Array) -> Array:
        keys = jax.random.split(key, self.size)
        return jax.vmap(lambda key: random_action(key, self.task.action_space))(keys)

    def release(self, state: TaskState) -> None:
        """These episodes will not be stepped again. Only environments on the host have anything to give back."""

    def _restarted(self, key: Array, done: Array, state: TaskState, obs: Array) -> tuple[TaskState, Array]:
        return select(done, self.reset(key), (state, obs))
