"""One step of an agent in a batch of environments. Episode boundaries are handled here and nowhere else."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from environments.batch import TaskBatch
from environments.spaces.masks import first_legal
from environments.task import Outcome, Task, TaskState
from worldmodel.agents.contract import Agent, AgentState, decide
from worldmodel.maths.pytrees import Carry
from worldmodel.models.contract import TimeStep
from worldmodel.replay.ring import Transition

# Python environments play this many episodes at a time, so that no more copies of them are made.
HOST_COPIES = 64
FAULTS = ("an observation", "a reward")  # numbered from 1


class Episodes(NamedTuple):
    """The episodes under way in E environments."""

    simulator: TaskState
    timestep: TimeStep
    carry: Carry


def begin_episodes(agent: Agent | None, envs: TaskBatch, key: Array) -> Episodes:
    simulator, obs = envs.reset(key)
    carry = agent.initial_carry(envs.size) if agent else None
    timestep = TimeStep.at_start(obs, envs.task.action_space, envs.task.action_mask(simulator))
    return Episodes(simulator, timestep, carry)


def take_step(
    envs: TaskBatch, episodes: Episodes, action: Array, key: Array, restart: bool = True
) -> tuple[Episodes, Transition, Outcome]:
    """The row keeps the last observation of an episode that ends; the agent next sees the new one's first."""
    step_key, reset_key = jax.random.split(key)
    seen, mask_of = episodes.timestep, envs.task.action_mask
    action = first_legal(action, seen.action_mask)  # a plug-in or a script may know nothing of masks
    outcome = envs.step(step_key, episodes.simulator, action)
    done = outcome.terminated | outcome.truncated
    simulator, obs = outcome.state, outcome.obs
    if restart:
        simulator, obs = envs.reset_where(reset_key, done, simulator, obs)
    row = Transition(seen.obs, action, outcome.reward, outcome.obs, outcome.terminated, outcome.truncated, seen.extras)
    row = row._replace(action_mask=seen.action_mask, next_action_mask=mask_of(outcome.state))
    timestep = TimeStep(obs, action, done, action_mask=mask_of(simulator))
    return Episodes(simulator, timestep, episodes.carry), row, outcome


def choose_actions(
    agent: Agent, state: AgentState, episodes: Episodes, key: Array, explore: bool
) -> tuple[Episodes, Array]:
    timestep = episodes.timestep._replace(extras=agent.extras(episodes.simulator))
    carry, action, extras = decide(agent, state, episodes.carry, timestep, key, explore)
    return Episodes(episodes.simulator, timestep._replace(extras=extras), carry), action


def copies_for(task: Task, episodes: int) -> int:
    """How many of the episodes are played at once."""
    rounds = -(-episodes // HOST_COPIES) if task.on_host else 1
    return -(-episodes // rounds)


def fault_in(row: Transition, first: Array) -> Array:
    """Which of `FAULTS` is not finite in rows [E, ...] through no fault of the agent, or 0.

    `first` [E] marks the rows that begin an episode.
    """

    def finite(values: Any) -> Array:
        return jnp.isfinite(values).reshape(len(values), -1).all(axis=1)

    given = finite(row.action) & finite(row.obs)
    bad_obs = (first & ~finite(row.obs)) | (given & ~finite(row.next_obs))
    return jnp.where(bad_obs, 1, jnp.where(given & ~finite(row.reward), 2, 0)).max()
