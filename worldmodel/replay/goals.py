"""Samplers that give a row another goal: one that its own episode achieved."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from environments import Goal
from environments.batch import select
from environments.task import Task
from worldmodel.config.options.replay import HindsightOptions
from worldmodel.errors import InputError
from worldmodel.maths.pytrees import PyTree
from worldmodel.replay.ring import Cursor, Transition
from worldmodel.replay.samplers import Sampler, UniformWindows, as_windows, gather, uniform_positions


def goal_of(task: Task, needed_by: str) -> Goal:
    if task.goal is None:
        raise InputError(f"{needed_by} needs a task with goals, such as PointMaze, and this environment has none")
    return task.goal


def uniform_or_hindsight(task: Task, batch_size: int, options: HindsightOptions | None, length: int = 1) -> Sampler:
    if options is None:
        return UniformWindows(batch_size, length)
    goal = goal_of(task, "agent.her: hindsight replay")
    if task.action_repeat > 1:
        raise InputError("agent.her: cannot recompute a reward that is summed over env.action_repeat steps")
    return Hindsight(batch_size, goal, options.strategy)


@dataclass(frozen=True)
class Hindsight:
    """Relabels a share `hyper["her"]["fraction"]` of the rows, with the reward and ending of their new goals."""

    batch_size: int
    goal: Goal
    strategy: str
    needs_episodes = True

    def __call__(
        self, key: Array, ring: Transition, cursor: Cursor, index: PyTree = None, hyper: PyTree = None
    ) -> Transition:
        row_key, offset_key, choice_key = jax.random.split(key, 3)
        slot, env = (x[:, 0] for x in uniform_positions(row_key, ring, cursor, self.batch_size))
        before, after = index.extent(cursor, slot, env)
        earliest = {"final": after, "future": 0, "episode": -before}[self.strategy]
        rows = gather(ring, slot, env)
        new = _aimed(self.goal, rows, ring, slot + jax.random.randint(offset_key, slot.shape, earliest, after + 1), env)

        failed = rows.terminated & ~self.goal.terminates(rows.next_obs)  # a fall ends the episode for any goal
        new = new._replace(
            reward=self.goal.rewards(new.obs, new.action, new.next_obs).astype(jnp.float32),
            terminated=failed | self.goal.terminates(new.next_obs),
        )
        chosen = jax.random.uniform(choice_key, slot.shape) < hyper["her"]["fraction"]
        return as_windows(select(chosen, new, rows), self.batch_size)


@dataclass(frozen=True)
class FutureGoals:
    """Gives every row the goal achieved j steps later, with a chance proportional to `hyper["gamma"]` ** j."""

    batch_size: int
    goal: Goal
    needs_episodes = True

    def __call__(
        self, key: Array, ring: Transition, cursor: Cursor, index: PyTree = None, hyper: PyTree = None
    ) -> Transition:
        row_key, offset_key = jax.random.split(key)
        slot, env = (x[:, 0] for x in uniform_positions(row_key, ring, cursor, self.batch_size))
        _, after = index.extent(cursor, slot, env)
        uniform = jax.random.uniform(offset_key, slot.shape)
        later = slot + truncated_geometric(uniform, hyper["gamma"], after + 1)
        return as_windows(_aimed(self.goal, gather(ring, slot, env), ring, later, env), self.batch_size)


def truncated_geometric(uniform: Array, gamma: Array, count: Array) -> Array:
    """j in 0 … count − 1, by inverting the distribution function at `uniform`."""
    log_gamma = jnp.log(gamma)
    steps = jnp.log1p(uniform * jnp.expm1(count * log_gamma)) / log_gamma
    return jnp.minimum(steps.astype(jnp.int32), count - 1)


def _aimed(goal: Goal, rows: Transition, ring: Transition, slot: Array, env: Array) -> Transition:
    """`rows`, asked for what the ring's rows at `slot` achieved."""
    achieved = goal.achieved(gather(ring.next_obs, slot % len(ring.reward), env))
    return rows._replace(obs=goal.replaced(rows.obs, achieved), next_obs=goal.replaced(rows.next_obs, achieved))
