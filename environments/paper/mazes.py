"""Finding a goal: OpenGrid, in the corner of an empty room, and ProcMaze, in a new maze every episode."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import validate_call

from environments.contract import WINDOW_STEPS, Step
from environments.drawing import BLUE, GREEN, WALL, draw_grid
from environments.paper.grid import (
    GRID_ACTIONS,
    GridSize,
    flatten_channels,
    grid_observations,
    move,
    reach_goal,
    split_channels,
)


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


class Maze(NamedTuple):
    player: Array  # [] cell
    goal: Array  # [] cell
    is_open: Array  # [cells]


class ProcMaze:
    """Channels: player, goal, wall, empty."""

    action_space = GRID_ACTIONS
    evaluation_steps = WINDOW_STEPS
    slow_reset = True

    @validate_call
    def __init__(
        self,
        grid_size: GridSize = 10,
        spontaneous_termination: bool = True,
        teleport_on_termination: bool = True,
    ) -> None:
        longest_path = (grid_size + 1) * math.ceil(grid_size / 2) - grid_size % 2
        self.size = grid_size
        self.luck = 0.1 / longest_path if spontaneous_termination else 0.0
        self.teleport = teleport_on_termination
        self.observation_space = grid_observations(grid_size, 4)
        self.grid_shape = (grid_size, grid_size, 4)

    def reset(self, key: Array) -> tuple[Maze, Array]:
        draws = jax.random.uniform(key, (self.size**2 + 2,))
        is_open = carve_maze(draws[2:], self.size)
        maze = Maze(_pick(is_open, draws[0]), _pick(is_open, draws[1]), is_open)
        return maze, self.observe(maze)

    def step(self, key: Array, state: Maze, action: Array) -> Step:
        target = move(state.player, action, self.size)
        moved = jnp.where(state.is_open[target], target, state.player)
        player, terminated = reach_goal(key, state.player, moved, state.goal, self.luck, self.teleport)
        maze = state._replace(player=player)
        return Step(maze, self.observe(maze), jnp.float32(-1), terminated)

    def observe(self, state: Maze) -> Array:
        cells = jnp.arange(self.size**2)
        return flatten_channels(cells == state.player, cells == state.goal, ~state.is_open, state.is_open)

    def render(self, state: Maze) -> np.ndarray:
        return self.render_observation(self.observe(state))

    def render_observation(self, obs: Array) -> np.ndarray:
        player, goal, wall, _ = split_channels(obs, self.size)
        return draw_grid([(wall, WALL, 0), (goal, GREEN, 1), (player, BLUE, 4)])


class _Search(NamedTuple):
    is_open: Array  # [padded cells]
    path: Array  # [cells + 1], from the first cell to the current one
    depth: Array
    opened: Array


def carve_maze(draws: Array, size: int) -> Array:
    """Open cells [size²] from a depth-first search that spends one uniform number [size²] per cell."""
    # A closed border, two cells wide, lets neighbours of neighbours be read without bounds checks.
    width = size + 4
    inside = jnp.asarray(np.pad(np.ones((size, size), bool), 2).ravel())
    offsets = jnp.array([-width, -1, width, 1], jnp.int32)

    def extend_or_backtrack(search: _Search) -> _Search:
        neighbours = search.path[search.depth] + offsets
        open_around = search.is_open[neighbours[:, None] + offsets[None]].sum(-1)
        allowed = inside[neighbours] & ~search.is_open[neighbours] & (open_around == 1)
        chosen, extends = neighbours[_pick(allowed, draws[search.opened])], allowed.any()
        return _Search(
            is_open=search.is_open.at[chosen].set(search.is_open[chosen] | extends),
            path=search.path.at[search.depth + 1].set(chosen),
            depth=search.depth + jnp.where(extends, 1, -1),
            opened=search.opened + extends,
        )

    first = _pick(inside, draws[0])
    start = _Search(jnp.arange(width**2) == first, jnp.full(size**2 + 1, first), jnp.int32(0), jnp.int32(1))
    search = jax.lax.while_loop(lambda search: search.depth >= 0, extend_or_backtrack, start)
    return search.is_open.reshape(width, width)[2:-2, 2:-2].ravel()


def _pick(mask: Array, draw: Array) -> Array:
    """The index of one true entry, uniformly, for a `draw` in [0, 1)."""
    seen = jnp.cumsum(mask)
    rank = jnp.minimum((draw * seen[-1]).astype(jnp.int32), seen[-1] - 1)
    return jnp.argmax(seen > rank).astype(jnp.int32)
