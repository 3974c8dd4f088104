"""Reacher: turn the two joints of an arm, to bring its tip to a point."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.drawing import BLUE, GOAL, ORANGE, Canvas
from environments.goal import Goal
from environments.goals.base import GoalEnvironment, on_circle

LINK = 0.5
SECONDS, SUBSTEPS = 0.1, 2
TORQUE, DAMPING, ROTOR_INERTIA = 4.0, 1.5, 0.1


class Reacher(GoalEnvironment):
    """Each link ends in a unit mass, and there is no gravity.

    The state is the angles' cosines and sines, their rates of change, and the tip's (x, y).
    """

    def __init__(self, dense_reward: bool = False, terminate_on_success: bool = False) -> None:
        goal = Goal(8, (6, 7), 0.1, dense_reward=dense_reward, terminate_on_success=terminate_on_success)
        super().__init__(goal, action_size=2, time_limit=50)

    def start(self, key: Array) -> tuple[Any, Array]:
        shoulder, elbow, direction, reach = jax.random.uniform(key, (4,))
        body = 2 * jnp.pi * jnp.array([shoulder, elbow]), jnp.zeros(2)
        return body, on_circle(2 * jnp.pi * direction, 2 * LINK * (0.2 + 0.75 * reach))

    def move(self, body: Any, action: Array) -> Any:
        angles, rates = body
        for _ in range(SUBSTEPS):
            rates += SECONDS / SUBSTEPS * _accelerations(angles[1], rates, TORQUE * action - DAMPING * rates)
            angles += SECONDS / SUBSTEPS * rates
        return angles, rates

    def observe(self, body: Any) -> Array:
        angles, rates = body
        tip = on_circle(angles[0], LINK) + on_circle(angles.sum(), LINK)
        return jnp.concatenate([jnp.cos(angles), jnp.sin(angles), rates, tip])

    def render_observation(self, obs: np.ndarray) -> np.ndarray:
        return draw_arm(LINK, obs[[0, 2]], obs[6:8], obs[8:], self.goal.threshold)


def draw_arm(link: float, upper_direction: np.ndarray, tip: np.ndarray, goal: np.ndarray, radius: float) -> np.ndarray:
    canvas, elbow = Canvas((2.5 * link, 2.5 * link)), link * upper_direction
    canvas.disc(goal, radius, GOAL)
    canvas.line((0, 0), elbow, link / 8, BLUE)
    canvas.line(elbow, tip, link / 8, BLUE)
    canvas.disc(tip, link / 10, ORANGE)
    return canvas.picture()


def _accelerations(elbow: Array, rates: Array, torques: Array) -> Array:
    """Solves M(q)·q̈ = τ − C(q, q̇) for the two joints."""
    coupling, twist = LINK**2 * jnp.cos(elbow), LINK**2 * jnp.sin(elbow)
    upper, shared, lower = 3 * LINK**2 + 2 * coupling + ROTOR_INERTIA, LINK**2 + coupling, LINK**2 + ROTOR_INERTIA
    first = torques[0] + twist * rates[1] * (2 * rates[0] + rates[1])
    second = torques[1] - twist * rates[0] ** 2
    return jnp.array([lower * first - shared * second, upper * second - shared * first]) / (upper * lower - shared**2)
