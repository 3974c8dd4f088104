"""MuJoCo Playground's ports of the DeepMind Control Suite, observed through their states."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from environments.adapters.quiet import quietly
from environments.contract import Box, EnvError, Step
from environments.names import match_name, missing_extra, suggest
from environments.options import Option, check_options
from environments.registry import call_factory

# The time limit and repeats are `Task`'s, and the rest belong to the Warp backend and its renderer.
_NOT_OPTIONS = ("episode_length", "action_repeat", "impl", "vision", "vision_config", "naconmax", "njmax")


class PlaygroundEnvironment:
    physics_path = "env._mjx_model"

    def __init__(self, env: Any, time_limit: int) -> None:
        self.env = env
        self.time_limit = time_limit
        low, high = np.transpose(env.mj_model.actuator_ctrlrange)
        self.action_space = Box(low, high, (env.action_size,))
        self.observation_space = Box(-np.inf, np.inf, jax.eval_shape(self.reset, jax.random.key(0))[1].shape)

    def reset(self, key: Array) -> tuple[Any, Array]:
        with quietly():
            state = self.env.reset(jax.random.key_data(key))
        return state, state.obs

    def step(self, key: Array, state: Any, action: Array) -> Step:
        """These tasks end only where the simulation has broken down."""
        with quietly():
            state = self.env.step(state, action)
        return Step(state, state.obs, state.reward, state.done > 0)


def make_registered(name: str, options: Mapping[str, Any], time_limit: int | None) -> PlaygroundEnvironment:
    """The options are those of the task's own config."""
    if problem := missing_extra("mujoco_playground", "playground", f"env.name: playground/{name}"):
        raise EnvError(problem)
    with quietly():
        from mujoco_playground import dm_control_suite as suite

    known = match_name(name, suite.ALL_ENVS)
    if known is None:
        raise EnvError(f"env.name: Playground's control suite has no {name!r}; {suggest(name, suite.ALL_ENVS)}")
    config = suite.get_default_config(known)
    own = {key: Option(type(value), value) for key, value in config.items() if key not in _NOT_OPTIONS}
    overrides = check_options(options, own) | {"impl": "jax"}
    env = call_factory(suite.load, {"env_name": known, "config_overrides": overrides})
    return PlaygroundEnvironment(env, time_limit or config.episode_length)
