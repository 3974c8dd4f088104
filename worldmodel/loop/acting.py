"""An agent in a batch of environments, step by step. Episode boundaries are handled here and nowhere else.

The same code plays a JAX environment, traced, and a Python one, in NumPy; see `TaskBatch`.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from environments.batch import TaskBatch, random_actions, select
from environments.spaces.masks import first_legal
from environments.task import Outcome, Task, TaskState
from worldmodel.agents.contract import Agent, AgentState, decide
from worldmodel.loop.schedule import Stream, run_key, stream_key
from worldmodel.maths.pytrees import Carry, by_time
from worldmodel.models.contract import TimeStep
from worldmodel.replay.ring import Transition
from worldmodel.runtime.signals import guarded

HOST_COPIES = 64  # a Python environment plays this many episodes at a time, so that no more copies of it are made
BLOCK_STEPS = 500


class Episodes(NamedTuple):
    """Those under way in E environments."""

    simulator: TaskState
    timestep: TimeStep

    @staticmethod
    def begun(envs: TaskBatch, simulator: TaskState, obs: Array) -> "Episodes":
        return Episodes(simulator, TimeStep.at_start(obs, envs.task.action_space, envs.task.action_mask(simulator)))


class Playing(NamedTuple):
    episodes: Episodes
    carry: Carry  # the agent's

    @staticmethod
    def begun(agent: Agent | None, envs: TaskBatch, key: Array) -> "Playing":
        return Playing(Episodes.begun(envs, *envs.reset(key)), agent.initial_carry(envs.size) if agent else None)


class Script(NamedTuple):
    """Actions [T, ...] that replace the agent's in every environment, at the steps where `forced` [T] holds."""

    actions: Array
    forced: Array


def take_step(
    envs: TaskBatch, episodes: Episodes, action: Array, drawn: Any, restart: bool = True
) -> tuple[Episodes, Transition, Outcome]:
    """The row keeps the last observation of an episode that ends; the agent next sees the new one's first.

    `drawn` is from `envs.draw`.
    """
    seen, mask_of = episodes.timestep, envs.task.action_mask
    action = first_legal(envs.fetched(action), seen.action_mask)  # a script may know nothing of masks
    outcome, simulator, obs = envs.advance(drawn, episodes.simulator, action, restart)
    row = Transition(seen.obs, action, outcome.reward, outcome.obs, outcome.terminated, outcome.truncated)
    row = row._replace(action_mask=seen.action_mask, next_action_mask=mask_of(outcome.state))
    timestep = TimeStep(obs, action, outcome.terminated | outcome.truncated, action_mask=mask_of(simulator))
    return Episodes(simulator, timestep), row, outcome


def choose(
    agent: Agent | None,
    explore: bool,
    envs: TaskBatch,
    state: Any,
    playing: Playing,
    key: Array,
    step: Any,
    script: Script | None = None,
) -> tuple[Carry, Array, Any, Any]:
    """The next carry, the actions, their rows' extras, and what the environments draw. No agent acts at random."""
    action_key, step_key = jax.random.split(jax.random.fold_in(key, step))
    (simulator, timestep), carry, extras = *playing, None
    if agent is None:
        action = random_actions(action_key, envs.task.action_space, envs.size, timestep.action_mask)
    else:
        timestep = timestep._replace(extras=agent.extras(simulator))
        carry, action, extras = decide(agent, state, carry, timestep, action_key, explore)
    if script is not None:
        action = select(script.forced[step], script.actions[step][None], action)
    return carry, action, extras, envs.draw(step_key)


def play_step(
    agent: Agent | None,
    state: Any,
    envs: TaskBatch,
    playing: Playing,
    key: Array,
    step: Any,
    explore: bool = False,
    restart: bool = True,
    script: Script | None = None,
) -> tuple[Playing, Transition, Outcome]:
    """Step number `step` of a play with that key."""
    carry, action, extras, drawn = envs.compiled(choose, agent, explore, envs)(state, playing, key, step, script)
    episodes, row, outcome = take_step(envs, playing.episodes, action, drawn, restart)
    return Playing(episodes, carry), row._replace(extras=extras), outcome


def play(
    agent: Agent | None,
    state: Any,
    envs: TaskBatch,
    playing: Playing,
    key: Array,
    steps: int,
    explore: bool = False,
    script: Script | None = None,
) -> tuple[Playing, tuple[Transition, TaskState, TaskState]]:
    """Rows [steps, E, ...], and the simulator's states before and after each."""

    def step(playing: Playing, number: Array) -> tuple[Playing, Any]:
        following, row, outcome = play_step(agent, state, envs, playing, key, number, explore, script=script)
        return following, (row, playing.episodes.simulator, outcome.state)

    return envs.scan(step, playing, np.arange(steps, dtype=np.int32))


def record_windows(
    agent: Agent | None,
    state: Any,
    envs: TaskBatch,
    key: Array,
    steps: int,
    explore: bool = False,
    script: Script | None = None,
) -> Transition:
    """Windows [E, steps, ...] of play in fresh environments, which restart when they end."""

    def record(state: Any, key: Array, script: Script | None) -> Transition:
        reset_key, play_key = jax.random.split(key)
        playing = Playing.begun(agent, envs, reset_key)
        playing, (rows, _, _) = play(agent, state, envs, playing, play_key, steps, explore, script)
        envs.release(playing.episodes.simulator)
        return by_time(rows)

    return envs.whole(record)(state, key, script)


def copies_for(task: Task, episodes: int) -> int:
    """How many of the episodes are played at once."""
    rounds = math.ceil(episodes / HOST_COPIES) if task.on_host else 1
    return math.ceil(episodes / rounds)


class Player:
    """Plays one environment, episode after episode. Without a set-up, it takes uniform actions."""

    def __init__(self, setup: Any, task: Task, explore: bool = False) -> None:
        self.setup = setup
        self.task = task
        self._agent = setup.agent if setup else None
        self._envs = envs = task.batch(1)
        self._play_block = envs.whole(partial(play, self._agent, envs=envs, steps=BLOCK_STEPS, explore=explore))

    @staticmethod
    def key(seed: int, index: int) -> Array:
        return stream_key(run_key(np.uint32(seed), index), Stream.PLAYBACK)

    def play(self, agent: AgentState | None, key: Array) -> Iterator[tuple[Transition, TaskState, TaskState]]:
        """Endless blocks [BLOCK_STEPS, ...] of rows, and of the simulator's states before and after each."""
        key, reset_key = jax.random.split(key)
        with guarded(self.task):
            playing = Playing.begun(self._agent, self._envs, reset_key)
        agent = jax.device_put(agent)
        try:
            while True:
                key, block_key = jax.random.split(key)
                with guarded(self.task):
                    playing, block = self._play_block(agent, playing=playing, key=block_key)
                yield jax.tree.map(lambda x: np.asarray(x)[:, 0], block)
        except GeneratorExit:
            self._envs.release(playing.episodes.simulator)
