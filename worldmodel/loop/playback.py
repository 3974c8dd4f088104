"""Playing episode after episode, and keeping what happens."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from environments.batch import TaskBatch, select
from environments.task import Task, TaskState
from worldmodel.agents.contract import Agent, AgentState
from worldmodel.loop.acting import Episodes, begin_episodes, choose_actions, take_step
from worldmodel.loop.keys import Stream, run_key, stream_key
from worldmodel.replay.ring import Transition
from worldmodel.runtime.failures import guarded

BLOCK_STEPS = 500


class Script(NamedTuple):
    """Actions [T, ...] that replace the agent's in every environment, at the steps where `forced` [T] holds."""

    actions: Array
    forced: Array


def play(
    agent: Agent | None,
    state: Any,
    envs: TaskBatch,
    episodes: Episodes,
    key: Array,
    steps: int,
    explore: bool = False,
    script: Script | None = None,
) -> tuple[Episodes, tuple[Transition, TaskState, TaskState]]:
    """Rows [steps, E, ...], and the simulator's states before and after each. No agent means uniform actions."""

    def step(episodes: Episodes, inputs: tuple[Array, Script | None]) -> tuple[Episodes, Any]:
        keys, line = inputs
        if agent is None:
            action = envs.random_actions(keys[0], episodes.timestep.action_mask)
        else:
            episodes, action = choose_actions(agent, state, episodes, keys[0], explore)
        if line is not None:
            action = select(line.forced, line.actions[None], action)
        following, row, outcome = take_step(envs, episodes, action, keys[1])
        return following, (row, episodes.simulator, outcome.state)

    return jax.lax.scan(step, episodes, (jax.random.split(key, (steps, 2)), script))


class Player:
    """Plays one environment. Without a set-up, it takes uniform actions."""

    def __init__(self, setup: Any, task: Task, explore: bool = False) -> None:
        self.setup = setup
        self.task = task
        self._agent = setup.agent if setup else None
        self._envs = task.batch(1)
        self._play_block = jax.jit(partial(play, self._agent, envs=self._envs, steps=BLOCK_STEPS, explore=explore))

    @staticmethod
    def key(seed: int, index: int) -> Array:
        return stream_key(run_key(np.uint32(seed), index), Stream.PLAYBACK)  # type: ignore[arg-type]

    def play(self, agent: AgentState | None, key: Array) -> Iterator[tuple[Transition, TaskState, TaskState]]:
        """Endless blocks [BLOCK_STEPS, ...] of rows, and of the simulator's states before and after each."""
        key, reset_key = jax.random.split(key)
        episodes = guarded(partial(begin_episodes, self._agent, self._envs, reset_key), self.task)
        agent = jax.device_put(agent)
        try:
            while True:
                key, block_key = jax.random.split(key)
                episodes, block = guarded(partial(self._play_block, agent, episodes=episodes, key=block_key), self.task)
                yield jax.tree.map(lambda x: np.asarray(x)[:, 0], block)
        finally:
            self._envs.release(episodes.simulator)
