"""What the goal tasks share: the observation's layout, and a reward that hindsight can recompute."""

from abc import ABC, abstractmethod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.contract import Box, Step
from environments.goal import Goal


class GoalEnvironment(ABC):
    """Its state is (body, goal). A subclass says how the body starts, moves and looks."""

    def __init__(self, goal: Goal, action_size: int, time_limit: int) -> None:
        self.goal = goal
        self.time_limit = time_limit
        self.action_space = Box(-1.0, 1.0, (action_size,))
        self.observation_space = Box(-np.inf, np.inf, (goal.state_dim + len(goal.indices),))

    @abstractmethod
    def start(self, key: Array) -> tuple[Any, Array]:
        """A new body, and a new goal."""

    @abstractmethod
    def move(self, body: Any, action: Array) -> Any: ...

    def observe(self, body: Any) -> Array:
        """[state_dim]."""
        return body

    def has_failed(self, body: Any) -> Array | bool:
        """An ending that no goal would have changed, such as a fall."""
        return False

    def reset(self, key: Array) -> tuple[Any, Array]:
        body, goal = self.start(key)
        return (body, goal), jnp.concatenate([self.observe(body), goal])

    def step(self, key: Array, state: Any, action: Array) -> Step:
        body, goal = state
        moved = self.move(body, jnp.clip(action, -1, 1))
        obs, next_obs = (jnp.concatenate([self.observe(each), goal])[None] for each in (body, moved))
        terminated = self.goal.terminates(next_obs)[0] | self.has_failed(moved)
        return Step((moved, goal), next_obs[0], self.goal.rewards(obs, action[None], next_obs)[0], terminated)


def on_circle(angle: Array, radius: Array | float = 1.0) -> Array:
    return radius * jnp.stack([jnp.cos(angle), jnp.sin(angle)])
