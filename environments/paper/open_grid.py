"""OpenGrid: walk to the bottom right corner of an empty room."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import validate_call

from environments.contract import WINDOW_STEPS, Step
from environments.drawing import BLUE, GREEN, draw_grid
from environments.paper.grid import GRID_ACTIONS, GridSize, grid_observations, move, reach_goal, split_channels


class OpenGrid:
    """The state is the player's cell, and the one channel shows it."""

    action_space = GRID_ACTIONS
    evaluation_steps = WINDOW_STEPS

    @validate_call
    def __init__(
        self,
        grid_size: GridSize = 10,
        spontaneous_termination: bool = True,
        teleport_on_termination: bool = True,
    ) -> None:
        self.size = grid_size
        self.goal = grid_size**2 - 1
        self.luck = 0.1 / grid_size if spontaneous_termination else 0.0
        self.teleport = teleport_on_termination
        self.observation_space = grid_observations(grid_size, 1)
        self.grid_shape = (grid_size, grid_size, 1)

    def reset(self, key: Array) -> tuple[Array, Array]:
        player = jax.random.randint(key, (), 0, self.size**2)
        return player, self.observe(player)

    def step(self, key: Array, state: Array, action: Array) -> Step:
        moved = move(state, action, self.size)
        player, terminated = reach_goal(key, state, moved, self.goal, self.luck, self.teleport)
        return Step(player, self.observe(player), jnp.float32(-1), terminated)

    def observe(self, state: Array | int) -> Array:
        return jnp.arange(self.size**2) == state

    def render(self, state: Array) -> np.ndarray:
        return self.render_observation(self.observe(state))

    def render_observation(self, obs: Array) -> np.ndarray:
        (goal,), (player,) = split_channels(self.observe(self.goal), self.size), split_channels(obs, self.size)
        return draw_grid([(goal, GREEN, 1), (player, BLUE, 4)])
