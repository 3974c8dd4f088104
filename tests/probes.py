"""Tiny environments whose values are known."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from environments import Box, Discrete, Goal, Step
from environments.goals.base import GoalEnvironment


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

    action_space = Discrete(2)

    def __init__(self, rooms=2):
        self.rooms = rooms
        self.observation_space = Box(0, 1, (rooms + 1,), bool)

    def reset(self, key):
        return jnp.int32(0), jnp.arange(self.rooms + 1) == 0

    def step(self, key, state, action):
        last = state >= self.rooms - 1
        return Step(state + 1, jnp.arange(self.rooms + 1) == state + 1, last & (action == 1), last)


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


class Rain:
    """Every fourth step, a drop and its shine appear in one random column, and fall. Catching them pays 10."""

    observation_space = Box(0, 1, (3, 3, 3), bool)
    time_limit = 30

    def __init__(self, continuous: bool = False):
        self.action_space = Box(0, 2, (1,)) if continuous else Discrete(3)

    def reset(self, key):
        return self._shown(jnp.array([0, 1, 0]))

    def step(self, key, state, action):
        time, bucket = state[0] + 1, jnp.clip(state[1] + jnp.rint(action).astype(int).sum() - 1, 0, 2)
        column = jnp.where(time % 4 == 1, jax.random.randint(key, (), 0, 3), state[2])
        return Step(*self._shown(jnp.array([time, bucket, column])), 10.0 * (time % 4 == 3) * (bucket == column), False)

    def _shown(self, state):
        time, bucket, column = state
        drop = (jnp.arange(3)[:, None] == time % 4 - 1) & (jnp.arange(3)[None] == column)
        return state, jnp.stack([jnp.zeros((3, 3), bool).at[2, bucket].set(True), drop, drop], axis=-1)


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


class Line(GoalEnvironment):
    """A point that moves by its action. Its state is its achieved goal."""

    def __init__(self, dense_reward: bool = False, terminate_on_success: bool = False):
        goal = Goal(1, (0,), 0.5, dense_reward=dense_reward, terminate_on_success=terminate_on_success)
        super().__init__(goal, action_size=1, time_limit=10)

    def start(self, key):
        return tuple(jax.random.uniform(key, (2, 1), minval=-4, maxval=4))

    def move(self, body, action):
        return body + action


class PythonCounter(gymnasium.Env):
    """`Counter` as an ordinary Python environment, with a dict observation and a random start."""

    observation_space = gymnasium.spaces.Dict(
        {"count": gymnasium.spaces.Box(0, 1000), "last": gymnasium.spaces.Discrete(2, start=5)}
    )
    action_space = gymnasium.spaces.Discrete(2, start=5)
    made = 0

    def __init__(self, length: int = 1000):
        self.length = length
        PythonCounter.made += 1

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.offset = 0, self.np_random.random()
        return {"count": [self.offset], "last": 5}, {}

    def step(self, action):
        assert self.count < self.length and action in (5, 6)
        self.count += 1
        return {"count": [self.count + self.offset], "last": action}, self.count, self.count == self.length, False, {}


class Shift(gymnasium.Env):
    """Pays 1 a step, and counts its own steps: it truncates itself after `length`, with `flag` in its last info."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length: int = 150, flag: str = ""):
        self.length, self.flag = length, flag

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        last = self.count >= self.length
        return np.zeros(1, np.float32), 1.0, False, last, {self.flag: True} if last and self.flag else {}
