"""Playing one environment, episode after episode, and keeping what happens."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from environments.batch import TaskBatch
from environments.task import Task, TaskState
from worldmodel.agents.contract import AgentState
from worldmodel.replay.ring import Transition
from worldmodel.run.acting import Episodes, begin_episodes, choose_actions, take_step
from worldmodel.run.keys import Stream, run_key, stream_key

BLOCK_STEPS = 500


class Player:
    """Without a set-up, it takes uniform actions."""

    def __init__(self, setup: Any, task: Task, explore: bool = False) -> None:
        self.setup = setup
        self.task = task
        self._agent = setup.agent if setup else None
        self._envs = TaskBatch(task, 1)
        self._explore = explore
        self._play_block = jax.jit(self._block)

    @staticmethod
    def key(seed: int, index: int) -> Array:
        return stream_key(run_key(np.uint32(seed), index), Stream.PLAYBACK)  # type: ignore[arg-type]

    def play(self, agent: AgentState | None, key: Array) -> Iterator[tuple[Transition, TaskState, TaskState]]:
        """Endless blocks [BLOCK_STEPS, ...] of rows, and of the simulator's states before and after each."""
        key, reset_key = jax.random.split(key)
        episodes = begin_episodes(self._agent, self._envs, reset_key)
        agent = jax.device_put(agent)
        while True:
            key, block_key = jax.random.split(key)
            episodes, block = self._play_block(agent, episodes, block_key)
            yield jax.tree.map(lambda x: np.asarray(x)[:, 0], block)

    def _block(self, agent: AgentState, episodes: Episodes, key: Array) -> tuple[Episodes, Any]:
        def step(episodes: Episodes, keys: Array) -> tuple[Episodes, Any]:
            if self._agent is None:
                action = self._envs.random_actions(keys[0])
            else:
                episodes, action = choose_actions(self._agent, agent, episodes, keys[0], self._explore)
            following, row, outcome = take_step(self._envs, episodes, action, keys[1])
            return following, (row, episodes.simulator, outcome.state)

        return jax.lax.scan(step, episodes, jax.random.split(key, (BLOCK_STEPS, 2)))
