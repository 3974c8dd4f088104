"""Tiny environments whose values are known."""

import jax
import jax.numpy as jnp

from environments import Box, Discrete, Step


class Constant:
    """Reward 1 for ever, cut off by a time limit: Q = 1 / (1 − γ)."""

    observation_space = Box(0, 1, (1,), bool)
    action_space = Discrete(2)
    time_limit = 3

    def reset(self, key):
        return (), jnp.ones(1, bool)

    def step(self, key, state, action):
        return Step((), jnp.ones(1, bool), 1.0, False)


class Corridor:
    """Two rooms. The second pays 1 for action 1 and ends: Q = (γ, γ) in the first, and (0, 1) in the second."""

    observation_space = Box(0, 1, (3,), bool)
    action_space = Discrete(2)

    def reset(self, key):
        return jnp.int32(0), jnp.arange(3) == 0

    def step(self, key, state, action):
        return Step(state + 1, jnp.arange(3) == state + 1, (state >= 1) & (action == 1), state >= 1)


class Counter:
    """Shows its step count and its last action, pays the count, and terminates at `length`."""

    observation_space = Box(0, 1000, (2,))
    action_space = Discrete(3)

    def __init__(self, length: int = 1000):
        self.length = length

    def reset(self, key):
        return 0, jnp.zeros(2)

    def step(self, key, state, action):
        count = state + 1
        return Step(count, jnp.array([count, action], jnp.float32), count, count >= self.length, {"one": 1})


class Drift:
    """A point that moves by 0.001 for action 0 and 0.003 for action 1: far below unit noise."""

    observation_space = Box(-1, 2, (1,))
    action_space = Discrete(2)
    time_limit = 20

    def reset(self, key):
        position = jax.random.uniform(key, (1,))
        return position, position

    def step(self, key, state, action):
        position = state + 0.001 + 0.002 * action
        return Step(position, position, 0.0, False)


class Bandit:
    """One step, which pays 1 for action 1."""

    observation_space = Box(0, 1, (1,), bool)
    action_space = Discrete(3)

    def reset(self, key):
        return (), jnp.ones(1, bool)

    def step(self, key, state, action):
        return Step((), jnp.ones(1, bool), action == 1, True)


class Dial(Bandit):
    """One step, best at 3. An action outside the bounds gives NaN."""

    action_space = Box(0, 4, (1,))

    def step(self, key, state, action):
        return Step((), jnp.ones(1, bool), jnp.where(abs(action[0] - 2) <= 2, -((action[0] - 3) ** 2), jnp.nan), True)
