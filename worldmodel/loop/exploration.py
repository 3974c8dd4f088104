"""Random actions in the place of the agent's: in the warm-up, and in later bursts.

Held ones get further than fresh ones, which cancel out (Dabney et al., 2021, temporally-extended ε-greedy).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from environments import Box, Discrete
from environments.batch import random_actions, select
from environments.spaces.masks import is_legal
from worldmodel.config.options.schema import BurstOptions
from worldmodel.models.contract import TimeStep
from worldmodel.networks.actions import ActionScale


def held_random_actions(space: Box | Discrete, timestep: TimeStep, hold: float, key: Array) -> Array:
    """Uniform actions [E, ...], each kept for `hold` steps on average."""
    fresh = random_actions(key, space, len(timestep.first), timestep.action_mask)
    return fresh if hold == 1 else select(_goes_on(timestep, hold, key), timestep.last_action, fresh)


class Bursts(NamedTuple):
    """Time is cut into stretches of random length, and a share of those repeat one random action."""

    active: Array  # [E]
    rewards: Array  # how many steps have paid a positive reward

    @staticmethod
    def none(num_envs: int) -> "Bursts":
        return Bursts(jnp.zeros(num_envs, bool), jnp.zeros(()))

    def replace(
        self, options: BurstOptions, space: Box | Discrete, timestep: TimeStep, action: Array, steps: Array, key: Array
    ) -> tuple["Bursts", Array]:
        """The state for this step, and the actions [E, ...] to take in it."""
        action_key, length_key, share_key = jax.random.split(key, 3)
        fresh = random_actions(action_key, space, len(action), timestep.action_mask)
        goes_on = _goes_on(timestep, options.length, length_key)
        if isinstance(space, Box):
            scale = ActionScale(space)
            fresh = scale.from_unit(jnp.where(scale.to_unit(fresh) > 0, 1.0, -1.0)).astype(fresh.dtype)
        share = options.share * (1 - jnp.maximum(steps / options.fade_steps, self.rewards / options.fade_rewards))
        active = jnp.where(goes_on, self.active, jax.random.uniform(share_key, goes_on.shape) < share)
        return self._replace(active=active), select(active, select(goes_on, timestep.last_action, fresh), action)

    def after(self, rewards: Array) -> "Bursts":
        return self._replace(rewards=self.rewards + (rewards > 0).sum())


def _goes_on(timestep: TimeStep, length: float, key: Array) -> Array:
    size = len(timestep.first)
    goes_on = jax.random.bernoulli(jax.random.fold_in(key, size), 1 - 1 / length, (size,)) & ~timestep.first
    return goes_on if timestep.action_mask is None else goes_on & is_legal(timestep.last_action, timestep.action_mask)
