"""ButtonGrid: walk onto buttons to toggle them, until all are on."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field, validate_call

from environments.batch import select
from environments.contract import EnvError, Step
from environments.drawing import BLUE, GREEN, ORANGE, draw_grid
from environments.paper.grid import (
    GRID_ACTIONS,
    GridSize,
    flatten_channels,
    grid_observations,
    move,
    split_channels,
)


class Layout(NamedTuple):
    player: Array  # [] cell
    buttons: Array  # [K] cells
    on: Array  # [K]


class ButtonGrid:
    """Channels: player, button on, button off."""

    continuing = True
    action_space = GRID_ACTIONS

    @validate_call
    def __init__(
        self,
        grid_size: GridSize = 10,
        num_buttons: Annotated[int, Field(ge=1)] = 3,
        spontaneous_reset: bool = True,
        activate_on_reset: bool = True,
    ) -> None:
        if num_buttons > grid_size**2:
            raise EnvError(f"env.num_buttons: {num_buttons} buttons do not fit on {grid_size**2} cells")
        self.size = grid_size
        self.num_buttons = num_buttons
        self.luck = 1 / (10 * grid_size**2) if spontaneous_reset else 0.0
        self.activate_on_reset = activate_on_reset
        self.observation_space = grid_observations(grid_size, 3)
        self.grid_shape = (grid_size, grid_size, 3)

    def reset(self, key: Array) -> tuple[Layout, Array]:
        layout = self._fresh_layout(key)
        return layout, self.observe(layout)

    def step(self, key: Array, state: Layout, action: Array) -> Step:
        luck_key, layout_key = jax.random.split(key)
        solved = state.on.all()
        player = move(state.player, action, self.size)
        on = state.on ^ ((state.buttons == player) & (player != state.player))
        lucky = jax.random.bernoulli(luck_key, self.luck)
        on, start_over = (on | lucky, solved) if self.activate_on_reset else (on, solved | lucky)
        layout = select(start_over, self._fresh_layout(layout_key), Layout(player, state.buttons, on))
        return Step(layout, self.observe(layout), solved.astype(jnp.float32), jnp.asarray(False))

    def observe(self, state: Layout) -> Array:
        cells = jnp.arange(self.size**2)
        here = cells[:, None] == state.buttons[None]
        on, off = (here & state.on[None]).any(-1), (here & ~state.on[None]).any(-1)
        return flatten_channels(cells == state.player, on, off)

    def render(self, state: Layout) -> np.ndarray:
        return self.render_observation(self.observe(state))

    def render_observation(self, obs: Array) -> np.ndarray:
        player, on, off = split_channels(obs, self.size)
        return draw_grid([(off, ORANGE, 1), (on, GREEN, 1), (player, BLUE, 4)])

    def _fresh_layout(self, key: Array) -> Layout:
        player_key, button_key = jax.random.split(key)
        _, buttons = jax.lax.top_k(jax.random.uniform(button_key, (self.size**2,)), self.num_buttons)
        player = jax.random.randint(player_key, (), 0, self.size**2)
        return Layout(player, buttons, jnp.zeros(self.num_buttons, bool))
