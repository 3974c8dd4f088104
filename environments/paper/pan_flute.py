"""PanFlute: play the pipes from the longest to the shortest, so that all their ends sound at once."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field, validate_call

from environments.contract import Box, Discrete, Step
from environments.drawing import BLUE, FLOOR, WALL, draw_grid


class PanFlute:
    """Pipe i has i + 1 cells. State and observation are the pipes, concatenated: bool [n(n + 1)/2]."""

    continuing = True

    @validate_call
    def __init__(self, num_pipes: Annotated[int, Field(ge=1, le=256)] = 5, spontaneous_reward: bool = True) -> None:
        self.num_pipes = num_pipes
        self.luck = 1 / num_pipes**2 if spontaneous_reward else 0.0
        self._pipe, self._position = np.tril_indices(num_pipes)
        self.action_space = Discrete(num_pipes)
        self.observation_space = Box(0, 1, self._pipe.shape, bool)

    def reset(self, key: Array) -> tuple[Array, Array]:
        cells = jnp.zeros(self._pipe.shape, bool)
        return cells, cells

    def step(self, key: Array, state: Array, action: Array) -> Step:
        is_first, is_last = self._position == 0, self._position == self._pipe
        reward = jnp.all(state | ~is_last)
        cells = jnp.where(is_first, action == self._pipe, jnp.roll(state, 1))
        cells |= jax.random.bernoulli(key, self.luck) & is_last
        return Step(cells, cells, reward.astype(jnp.float32), jnp.asarray(False))

    def render(self, state: Array) -> np.ndarray:
        return self.render_observation(state)

    def render_observation(self, obs: Array) -> np.ndarray:
        """One column per pipe; the ends meet in the bottom row."""
        pipes, sounding = np.zeros((2, self.num_pipes, self.num_pipes))
        row = self.num_pipes - 1 - self._pipe + self._position
        pipes[row, self._pipe] = 1
        sounding[row, self._pipe] = np.asarray(obs)
        return draw_grid([(pipes, WALL, 1), (pipes, FLOOR, 2), (sounding, BLUE, 2)])
