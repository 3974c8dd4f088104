"""The tasks of the runs in tests/stored. Releases read their spaces differently, so they must stay as they are."""

import gymnasium
import gymnax
import numpy as np
from gymnasium import spaces
from gymnax.wrappers.purerl import GymnaxWrapper


class Drifting(gymnasium.Env):
    """Its observations are random, and its reward is the action."""

    observation_space = spaces.Box(-1, 1, (3,))
    action_space = spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        self.steps = 0
        return self.observation_space.sample(), self.info()

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), float(np.sum(action)), False, self.steps >= 5, self.info()

    def info(self):
        return {}


class Masked(Drifting):
    action_space = spaces.Discrete(3, start=5)

    def info(self):
        return {"action_mask": np.arange(3) != self.steps % 3}


class Whole(Drifting):
    action_space = spaces.Box(-20, 20, (2,), np.int64)


class WithText(Drifting):
    observation_space = spaces.Dict(a=spaces.Discrete(3, start=1), b=spaces.Box(0, 50, (2,)), c=spaces.Text(2))


class Pictures(Drifting):
    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)


class _Doubled(GymnaxWrapper):
    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return 2 * obs, state

    def step(self, key, state, action, params=None):
        obs, *rest = self._env.step(key, state, action, params)
        return 2 * obs, *rest


def wrapped():
    env, params = gymnax.make("CartPole-v1")
    return _Doubled(env), params
