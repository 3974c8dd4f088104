"""A task seen as a picture, in which the one thing that matters is small and faint."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.contract import Box, Discrete, Step

CELLS, CELL_PIXELS, MARGIN = 6, 10, 2
SIDE = CELLS * CELL_PIXELS + 2 * MARGIN
GOAL_PIXELS = 3
FLOOR, PLAYER, GOAL = np.array([(40, 40, 40), (255, 255, 255), (40, 64, 40)], np.uint8)
MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])


class Places(NamedTuple):
    """Each is (row, column)."""

    player: Array
    goal: Array


class FaintGoal:
    """Move a white square up, right, down or left on a 6 × 6 board, to a dim dot. Each step costs 1."""

    time_limit = 30
    action_space = Discrete(len(MOVES))
    observation_space = Box(0, 255, (SIDE, SIDE, 3), np.uint8)

    def reset(self, key: Array) -> tuple[Places, Array]:
        cells = jax.random.choice(key, CELLS**2, (2,), replace=False)
        places = Places(*jnp.stack(jnp.divmod(cells, CELLS), axis=1))
        return places, _picture(places)

    def step(self, key: Array, state: Places, action: Array) -> Step:
        places = state._replace(player=jnp.clip(state.player + jnp.asarray(MOVES)[action], 0, CELLS - 1))
        return Step(places, _picture(places), jnp.float32(-1), (places.player == places.goal).all())


def _picture(places: Places) -> Array:
    board = jnp.where(_square(places.player, CELL_PIXELS), PLAYER[None, None], FLOOR[None, None])
    return jnp.where(_square(places.goal, GOAL_PIXELS), GOAL[None, None], board)


def _square(cell: Array, pixels: int) -> Array:
    """[SIDE, SIDE, 1]: true in the middle of the cell."""
    first = MARGIN + CELL_PIXELS * cell[:, None] + (CELL_PIXELS - pixels) // 2
    rows, columns = (first <= jnp.arange(SIDE)[None]) & (jnp.arange(SIDE)[None] < first + pixels)
    return (rows[:, None] & columns[None])[..., None]
