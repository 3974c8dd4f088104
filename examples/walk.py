"""An environment of one's own."""

import jax
import jax.numpy as jnp

import worldmodel
from worldmodel import Box, Discrete, Step


class Walk:
    """Walk to the right end of a line."""

    action_space = Discrete(2)
    time_limit = 30

    def __init__(self, length: int = 6):
        self.length = length
        self.observation_space = Box(0, 1, (length,), bool)

    def reset(self, key):
        position = jax.random.randint(key, (), 0, self.length - 1)
        return position, jnp.arange(self.length) == position

    def step(self, key, state, action):
        position = jnp.maximum(state + 2 * action - 1, 0)
        arrived = position == self.length - 1
        return Step(position, jnp.arange(self.length) == position, reward=-1.0, terminated=arrived)


if __name__ == "__main__":
    print(worldmodel.check_env(Walk))
    worldmodel.train({"extends": "quickstart", "steps": 3000}, "runs/walk", env=Walk)
