"""Pusher: slide a puck over a table to a point, with a round hand."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.drawing import BLUE, GOAL, ORANGE, Canvas
from environments.goal import Goal
from environments.goals.base import GoalEnvironment, on_circle

TABLE, HAND, PUCK, SPEED = 1.2, 0.1, 0.2, 0.1  # half a side, two radii, and the hand's longest step along an axis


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
