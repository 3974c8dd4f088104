"""Tasks on a table: Reacher brings the tip of an arm to a point, and Pusher slides a puck there."""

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
TABLE, HAND, PUCK, SPEED = 1.2, 0.1, 0.2, 0.1  # half a side, two radii, and the hand's longest step along an axis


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


class Pusher(GoalEnvironment):
    """The state is the hand's (x, y), the puck's, and their difference. The puck moves only while it is pushed."""

    def __init__(self, dense_reward: bool = False, terminate_on_success: bool = False) -> None:
        goal = Goal(
            6, (2, 3), 0.1, dense_reward=dense_reward, shaping=_shaping, terminate_on_success=terminate_on_success
        )
        super().__init__(goal, action_size=2, time_limit=50)

    def start(self, key: Array) -> tuple[Array, Array]:
        """The goal is never within reach of a puck that has not moved."""
        x, y, to_hand, to_goal, distance = jax.random.uniform(key, (5,), minval=-1)
        puck = 0.2 * jnp.array([x, y])
        hand = puck + on_circle(jnp.pi * to_hand, HAND + PUCK + 0.05)
        return jnp.concatenate([hand, puck]), puck + on_circle(jnp.pi * to_goal, 0.4 + 0.15 * distance)

    def move(self, body: Array, action: Array) -> Array:
        hand = jnp.clip(body[:2] + SPEED * action, HAND - TABLE, TABLE - HAND)
        puck = jnp.clip(_pushed(body[2:], hand), PUCK - TABLE, TABLE - PUCK)
        return jnp.concatenate([_pushed(hand, puck), puck])  # a puck at the table's edge stops the hand

    def observe(self, body: Array) -> Array:
        return jnp.concatenate([body, body[2:] - body[:2]])

    def render_observation(self, obs: np.ndarray) -> np.ndarray:
        canvas = Canvas((TABLE, TABLE))
        canvas.disc(obs[2:4], PUCK, ORANGE)
        canvas.disc(obs[6:], self.goal.threshold, GOAL)
        canvas.disc(obs[:2], HAND, BLUE)
        return canvas.picture()


def _pushed(disc: Array, by: Array) -> Array:
    """Moved straight away from the other, until they only touch."""
    return by + (disc - by) * jnp.maximum((HAND + PUCK) / jnp.maximum(jnp.linalg.norm(disc - by), 1e-6), 1)


def _shaping(state: Array, action: Array, next_state: Array, goal: Array) -> Array:
    """Being near the puck pays too, or nothing would until it is first touched."""
    return -jnp.linalg.norm(next_state[2:4] - goal) - 0.5 * (jnp.linalg.norm(next_state[4:]) - HAND - PUCK)
