"""Goal versions of Brax's reacher, pusher and ant, with the states and thresholds of JaxGCRL's."""

from importlib.resources import files
from typing import Annotated, Any
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
from brax import envs, math
from brax.io import mjcf
from jax import Array
from pydantic import Field

from environments.adapters.brax import TIME_LIMIT
from environments.adapters.physics import quietly
from environments.drawing import BLUE, GOAL, ORANGE, Canvas
from environments.goal import Goal
from environments.goals.base import GoalEnvironment, on_circle
from environments.goals.maze import Maze
from environments.goals.tabletop import draw_arm


class BraxGoalEnvironment(GoalEnvironment):
    """The body is a state of Brax's physics. The goal is no part of it, so it can be changed in hindsight."""

    physics_path = "env.sys"

    def __init__(self, name: str, backend: str, goal: Goal) -> None:
        self.env = envs.get_environment(name, backend=backend)
        super().__init__(goal, self.env.action_size, TIME_LIMIT)

    def move(self, body: Any, action: Array) -> Any:
        low, high = self.env.sys.actuator.ctrl_range.T
        with quietly():
            return self.env.pipeline_step(body, low + (action + 1) * (high - low) / 2)

    def _at_rest(self, key: Array, positions: Array, noise: float) -> Any:
        """Nearly: each velocity is within `noise` of 0."""
        velocities = noise * jax.random.uniform(key, (self.env.sys.qd_size(),), minval=-1)
        with quietly():
            return self.env.pipeline_init(positions, velocities)


class GoalReacher(BraxGoalEnvironment):
    """The state is the angles' cosines and sines, and the tip's position and velocity."""

    def __init__(self, backend: str = "spring", dense_reward: bool = False, terminate_on_success: bool = False) -> None:
        goal = Goal(10, (4, 5, 6), 0.05, dense_reward=dense_reward, terminate_on_success=terminate_on_success)
        super().__init__("reacher", backend, goal)

    def start(self, key: Array) -> tuple[Any, Array]:
        pose_key, goal_key, rest_key = jax.random.split(key, 3)
        positions = self.env.sys.init_q.at[:2].add(0.1 * jax.random.uniform(pose_key, (2,), minval=-1))
        direction, reach = jax.random.uniform(goal_key, (2,))
        goal = on_circle(2 * jnp.pi * direction, 0.2 * reach)
        return self._at_rest(rest_key, positions, 0.005), jnp.append(goal, 0.01)

    def observe(self, body: Any) -> Array:
        forearm = math.rotate(jnp.array([0.11, 0, 0]), body.x.rot[1])
        tip, velocity = body.x.pos[1] + forearm, body.xd.vel[1] + jnp.cross(body.xd.ang[1], forearm)
        return jnp.concatenate([jnp.cos(body.q[:2]), jnp.sin(body.q[:2]), tip, velocity])

    def render_observation(self, obs: np.ndarray) -> np.ndarray:
        return draw_arm(0.1, obs[[0, 2]], obs[4:6], obs[10:12], self.goal.threshold)


class GoalPusher(BraxGoalEnvironment):
    """The state is the 7 joint angles, the hand's position, the object's, and the joints' velocities."""

    ORIGIN = np.array([0.45, -0.05, -0.275], np.float32)  # of the object's sliding joints

    def __init__(
        self, backend: str = "generalized", dense_reward: bool = False, terminate_on_success: bool = False
    ) -> None:
        goal = Goal(
            20,
            (10, 11, 12),
            0.1,
            dense_reward=dense_reward,
            shaping=self._shaping,
            terminate_on_success=terminate_on_success,
        )
        super().__init__("pusher", backend, goal)
        self._hand, self._object = map(self.env.sys.link_names.index, ("r_wrist_flex_link", "object"))

    def start(self, key: Array) -> tuple[Any, Array]:
        place_key, rest_key = jax.random.split(key)
        x, y, direction, distance = jax.random.uniform(place_key, (4,), minval=-1)
        place = jnp.array([0.2 * x, 0.15 * y - 0.15])
        goal = place + on_circle(jnp.pi * direction, 0.22 + 0.05 * distance)
        positions = self.env.sys.init_q.at[7:9].set(place[::-1])  # its joints are y, then x
        return self._at_rest(rest_key, positions, 0.005), jnp.append(goal, 0) + self.ORIGIN

    def observe(self, body: Any) -> Array:
        centre = self.env.sys.link.inertia.transform.pos[self._hand]
        hand = body.x.pos[self._hand] + math.rotate(centre, body.x.rot[self._hand])
        return jnp.concatenate([body.q[:7], hand, body.x.pos[self._object], body.qd[:7]])

    def render_observation(self, obs: np.ndarray) -> np.ndarray:
        canvas = Canvas((0.7, 0.7), self.ORIGIN)
        canvas.disc(obs[20:], self.goal.threshold, GOAL)
        canvas.disc(obs[10:], 0.05, ORANGE)
        canvas.disc(obs[7:], 0.04, BLUE)
        return canvas.picture()

    @staticmethod
    def _shaping(state: Array, action: Array, next_state: Array, goal: Array) -> Array:
        hand, pushed = next_state[7:10], next_state[10:13]
        return -jnp.linalg.norm(pushed - goal) - 0.5 * jnp.linalg.norm(pushed - hand)


class GoalAnt(BraxGoalEnvironment):
    """In an open field, with the goal in a random direction. The state is all positions, then all velocities."""

    HEALTHY_HEIGHTS = (0.2, 1.0)

    def __init__(
        self,
        goal_distance: Annotated[float, Field(gt=0, le=30)] = 10.0,
        backend: str = "spring",
        dense_reward: bool = False,
        terminate_on_success: bool = False,
    ) -> None:
        goal = Goal(29, (0, 1), 0.5, 2.0, dense_reward=dense_reward, terminate_on_success=terminate_on_success)
        super().__init__("ant", backend, goal)
        self.goal_distance = goal_distance

    def start(self, key: Array) -> tuple[Any, Array]:
        place_key, pose_key, rest_key = jax.random.split(key, 3)
        place, goal = self._draw_start_and_goal(place_key)
        positions = self.env.sys.init_q + 0.1 * jax.random.uniform(pose_key, (self.env.sys.q_size(),), minval=-1)
        return self._at_rest(rest_key, positions.at[:2].add(place), 0.1), goal

    def observe(self, body: Any) -> Array:
        return jnp.concatenate([body.q, body.qd])

    def has_failed(self, body: Any) -> Array:
        height = body.x.pos[0, 2]
        return ~((self.HEALTHY_HEIGHTS[0] <= height) & (height <= self.HEALTHY_HEIGHTS[1]))

    def render_observation(self, obs: np.ndarray) -> np.ndarray:
        canvas, (w, x, y, z) = self._ground(), obs[3:7]
        canvas.disc(obs[29:], self.goal.threshold, GOAL)
        for hip, angle in zip(obs[7:15:2], np.pi / 4 + np.pi / 2 * np.arange(4), strict=True):
            angle += hip + np.arctan2(2 * (w * z + x * y), 1 - 2 * (y**2 + z**2))
            canvas.line(obs[:2], obs[:2] + 0.85 * np.array([np.cos(angle), np.sin(angle)]), 0.16, BLUE)
        canvas.disc(obs[:2], 0.25, ORANGE)
        return canvas.picture()

    def _draw_start_and_goal(self, key: Array) -> tuple[Array, Array]:
        return jnp.zeros(2), on_circle(2 * jnp.pi * jax.random.uniform(key), self.goal_distance)

    def _ground(self) -> Canvas:
        return Canvas((self.goal_distance + 2, self.goal_distance + 2))


class GoalAntMaze(GoalAnt):
    CELL_SIZE, WALL_HEIGHT = 4.0, 2.0

    def __init__(
        self,
        layout: Any = "u_corner",
        backend: str = "spring",
        dense_reward: bool = False,
        terminate_on_success: bool = False,
    ) -> None:
        self.maze = Maze(layout, self.CELL_SIZE)
        super().__init__(backend=backend, dense_reward=dense_reward, terminate_on_success=terminate_on_success)
        model: Any = ElementTree.fromstring((files("brax") / "envs/assets/ant.xml").read_text())
        for centre, half_size in self.maze.boxes():
            pos, size = (f"{x} {y} {self.WALL_HEIGHT / 2}" for x, y in (centre, half_size))
            ElementTree.SubElement(model.find("worldbody"), "geom", type="box", pos=pos, size=size, conaffinity="1")
        # The time step, the solver and the motors are as Brax adjusted them for the backend.
        walled = mjcf.loads(ElementTree.tostring(model, encoding="unicode"))
        self.env.sys = walled.replace(opt=self.env.sys.opt, actuator=self.env.sys.actuator)

    def _draw_start_and_goal(self, key: Array) -> tuple[Array, Array]:
        return self.maze.draw_start_and_goal(key)

    def _ground(self) -> Canvas:
        return self.maze.canvas()
