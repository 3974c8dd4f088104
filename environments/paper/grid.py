"""What the grid tasks share. A cell is one integer, row × size + column."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from environments.contract import Box, Discrete

GridSize = Annotated[int, Field(ge=1, le=256)]

GRID_ACTIONS = Discrete(5)  # stay, up, left, down, right
_ROW_CHANGE = np.array([0, -1, 0, 1, 0])
_COLUMN_CHANGE = np.array([0, 0, -1, 0, 1])


def grid_observations(size: int, channels: int) -> Box:
    return Box(0, 1, (size * size * channels,), bool)


def move(cell: Array, action: Array, size: int) -> Array:
    """The neighbouring cell, or the same one at the edge."""
    row = jnp.clip(cell // size + jnp.asarray(_ROW_CHANGE)[action], 0, size - 1)
    column = jnp.clip(cell % size + jnp.asarray(_COLUMN_CHANGE)[action], 0, size - 1)
    return row * size + column


def flatten_channels(*channels: Array) -> Array:
    """Masks [cells] as one vector in [row, column, channel] order."""
    return jnp.stack(channels, axis=-1).ravel()


def split_channels(obs: Array, size: int) -> np.ndarray:
    """The inverse of `flatten_channels`: [channels, size, size]."""
    return np.moveaxis(np.asarray(obs).reshape(size, size, -1), -1, 0)


def reach_goal(
    key: Array, before: Array, after: Array, goal: Array | int, luck: float, teleport: bool
) -> tuple[Array, Array]:
    """The player's cell and whether the episode ended, for a move from `before` to `after`."""
    lucky = jax.random.bernoulli(key, luck)
    terminated = before == goal
    return (jnp.where(lucky, goal, after), terminated) if teleport else (after, terminated | lucky)
