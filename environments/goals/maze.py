"""Mazes, and PointMaze, which steers a ball through one.

A maze is rows of text: `#` is a wall and `.` is free; episodes start on an `S`, with their goal on a `G`.
"""

import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.contract import EnvError
from environments.drawing import BLUE, GOAL, WALL, Canvas, Sketch
from environments.goal import Goal
from environments.goals.base import GoalEnvironment
from environments.names import match_name

MAX_SIDE = 256
LAYOUTS = {
    "open": ("#####", "#...#", "#...#", "#...#", "#####"),
    "u": ("#####", "#...#", "###.#", "#...#", "#####"),
    "u_corner": ("#####", "#S..#", "###.#", "#...#", "#####"),
    "big": ("########", "#S.##..#", "#..#...#", "##...###", "#..#...#", "#.#..#.#", "#...#..#", "########"),
}
CELL_SIZE, RADIUS, TOP_SPEED, INERTIA = 2.0, 0.2, 0.5, 0.5
CORNERS = RADIUS * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]], np.float32)


class Maze:
    """Centred on the origin. Where it has no `S`, or no `G`, any `.` serves."""

    def __init__(self, layout: Any, cell_size: float) -> None:
        cells = np.array([list(row) for row in _rows_of(layout)])
        self.cell_size = cell_size
        self.walls = cells == "#"
        self.half_size = np.array(cells.shape[::-1]) * cell_size / 2
        starts, goals = (next((x for x in (cells == mark, cells == ".") if x.any()), ~self.walls) for mark in "SG")
        if not starts.any():
            raise EnvError("env.layout: has no free cell")
        if (cut_off := _unreachable_goal(self.walls, starts, goals)) is not None:
            raise EnvError(f"env.layout: the goal in row {cut_off[0] + 1}, column {cut_off[1] + 1} cannot be reached")
        self._starts, self._goals = (self._position(*np.nonzero(where)).T for where in (starts, goals))

    def draw_start_and_goal(self, key: Array) -> tuple[Array, Array]:
        """Each [2], within a quarter of a cell of its cell's centre."""
        start_key, goal_key, noise_key = jax.random.split(key, 3)
        noise = jax.random.uniform(noise_key, (2, 2), minval=-1) * self.cell_size / 4
        start, goal = jax.random.choice(start_key, self._starts), jax.random.choice(goal_key, self._goals)
        return start + noise[0], goal + noise[1]

    def is_wall(self, points: Array) -> Array:
        """[N, 2] to [N]. All that lies outside the layout is wall."""
        columns = jnp.floor((points[:, 0] + self.half_size[0]) / self.cell_size).astype(int)
        rows = jnp.floor((self.half_size[1] - points[:, 1]) / self.cell_size).astype(int)
        return jnp.asarray(np.pad(self.walls, 1, constant_values=True))[rows + 1, columns + 1]

    def boxes(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The walls as few rectangles, each a (centre, half size): physics pays for every one."""
        left = self.walls.copy()
        while left.any():
            row, column = np.argwhere(left)[0]
            width = np.append(left[row, column:], False).argmin()
            height = np.append(left[row:, column : column + width].all(axis=1), False).argmin()
            left[row : row + height, column : column + width] = False
            centre = self._position(row + (height - 1) / 2, column + (width - 1) / 2)
            yield centre, np.array([width, height]) * self.cell_size / 2

    def canvas(self) -> Canvas:
        canvas = Canvas(tuple(self.half_size))
        for centre, half_size in self.boxes():
            canvas.box(centre, half_size, WALL)
        return canvas

    def _position(self, row: Any, column: Any) -> np.ndarray:
        x, y = (column + 0.5) * self.cell_size - self.half_size[0], self.half_size[1] - (row + 0.5) * self.cell_size
        return np.array([x, y], np.float32)


def _rows_of(layout: Any) -> list[str]:
    if isinstance(layout, str) and (name := match_name(layout, LAYOUTS)):
        layout = LAYOUTS[name]
    elif isinstance(layout, str) and not layout.replace("-", "").replace("_", "").isalpha():
        layout = layout.lstrip("\ufeff").splitlines()
    if not isinstance(layout, list | tuple) or not all(isinstance(row, str) for row in layout):
        raise EnvError(f'env.layout: must be one of {", ".join(LAYOUTS)}, or rows of text such as ["S.#", "..G"]')
    rows = [row.strip().upper() for row in layout if row.strip()]
    if not rows or max(len(rows), *map(len, rows)) > MAX_SIDE:
        raise EnvError(f"env.layout: needs 1 to {MAX_SIDE} rows and columns")
    for number, row in enumerate(rows, 1):
        if unknown := re.search(r"[^#.SG]", row):
            raise EnvError(
                f"env.layout: row {number} has {unknown[0]!r}; use # (wall), . (free), S (start) and G (goal)"
            )
        if len(row) != len(rows[0]):
            raise EnvError(f"env.layout: row {number} has {len(row)} cells, but the first has {len(rows[0])}")
    return rows


def _unreachable_goal(walls: np.ndarray, starts: np.ndarray, goals: np.ndarray) -> np.ndarray | None:
    """One that some start has no path to."""
    from scipy.ndimage import label

    rooms = label(~walls)[0]
    rooms_of_starts = np.unique(rooms[starts])
    cut_off = goals & (rooms != rooms_of_starts[0]) if len(rooms_of_starts) == 1 else goals
    return np.argwhere(cut_off)[0] if cut_off.any() else None


class PointMaze(GoalEnvironment):
    """The state is x, y, and the velocity as a share of the top speed. An action pulls the velocity its way."""

    def __init__(self, layout: Any = "u", dense_reward: bool = False, terminate_on_success: bool = False) -> None:
        self.maze = Maze(layout, CELL_SIZE)
        goal = Goal(4, (0, 1), 0.5, 2.0, dense_reward=dense_reward, terminate_on_success=terminate_on_success)
        super().__init__(goal, action_size=2, time_limit=10 * sum(self.maze.walls.shape))

    def start(self, key: Array) -> tuple[Array, Array]:
        position, goal = self.maze.draw_start_and_goal(key)
        return jnp.concatenate([position, jnp.zeros(2)]), goal

    def move(self, body: Array, action: Array) -> Array:
        position, velocity = body[:2], INERTIA * body[2:] + (1 - INERTIA) * action
        for axis in range(2):  # one at a time, so that the ball slides along a wall
            moved = position.at[axis].add(TOP_SPEED * velocity[axis])
            blocked = self.maze.is_wall(moved[None] + CORNERS).any()
            position, velocity = jnp.where(blocked, position, moved), velocity.at[axis].multiply(1.0 - blocked)
        return jnp.concatenate([position, velocity])

    def draw(self, state: tuple[Array, Array], size: int) -> Array:
        sketch = Sketch(size, self.maze.half_size)
        sketch.fill(self.maze.is_wall(jnp.asarray(sketch.points)), WALL)
        sketch.disc(state[1], self.goal.threshold, GOAL)
        sketch.disc(state[0][:2], 2 * RADIUS, BLUE)  # enlarged, to be seen in a few pixels
        return sketch.picture()

    def render_observation(self, obs: np.ndarray) -> np.ndarray:
        canvas = self.maze.canvas()
        canvas.disc(obs[4:], self.goal.threshold, GOAL)
        canvas.disc(obs[:2], RADIUS, BLUE)
        return canvas.picture()
