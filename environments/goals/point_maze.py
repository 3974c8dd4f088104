"""PointMaze: steer a ball through a maze."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.drawing import BLUE, GOAL, WALL, Sketch
from environments.goal import Goal
from environments.goals.base import GoalEnvironment
from environments.goals.maze import Maze

CELL_SIZE, RADIUS, TOP_SPEED, INERTIA = 2.0, 0.2, 0.5, 0.5
CORNERS = RADIUS * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]], np.float32)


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
