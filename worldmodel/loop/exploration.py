"""Random actions in the place of the agent's. Held ones get further than fresh ones, which cancel out.

Time is cut into stretches of `random_hold` steps on average. In the warm-up each of them repeats one random action;
later a fading share of them does (Dabney et al., 2021, temporally-extended ε-greedy).
"""

import jax
import jax.numpy as jnp
from jax import Array

from environments import Box
from environments.task import TaskBatch, select
from worldmodel.config.options.schema import LoopOptions
from worldmodel.models.contract import TimeStep
from worldmodel.networks.actions import ActionScale


class RandomActions:
    def __init__(self, options: LoopOptions, envs: TaskBatch) -> None:
        self.options, self.envs = options, envs

    def none_held(self) -> Array | None:
        """Whether each environment is in a random stretch [E], where that has to be remembered."""
        return jnp.zeros(self.envs.size, bool) if self.options.random_share else None

    def replace(
        self, action: Array, held: Array | None, timestep: TimeStep, warm_up: Array, steps: Array, key: Array
    ) -> tuple[Array, Array | None]:
        """The actions to take [E, ...], and the next `held`."""
        options, size = self.options, self.envs.size
        if not options.random_steps and held is None:
            return action, None
        random, goes_on = self._fresh(key), jnp.zeros(size, bool)
        if options.random_hold > 1:
            goes_on = jax.random.bernoulli(jax.random.fold_in(key, size), 1 - 1 / options.random_hold, (size,))
            goes_on &= ~timestep.first
            random = select(goes_on, timestep.last_action, random)
        if held is None:
            return jnp.where(warm_up, random, action), None
        share = options.random_share * (1 - steps / options.random_fade)
        held = warm_up | jnp.where(
            goes_on, held, jax.random.uniform(jax.random.fold_in(key, size + 1), (size,)) < share
        )
        return select(held, random, action), held

    def _fresh(self, key: Array) -> Array:
        action, space, extremes = (
            self.envs.random_actions(key),
            self.envs.task.action_space,
            self.options.random_extremes,
        )
        if not extremes or not isinstance(space, Box):
            return action
        scale = ActionScale(space)
        return scale.from_unit(jnp.clip(scale.to_unit(action) / max(1 - extremes, 1e-6), -1, 1)).astype(action.dtype)
