"""Brax's environments, without its training wrappers: those replay the first start at every reset."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from environments.adapters.quiet import quietly
from environments.contract import Box, EnvError, Environment, Step
from environments.names import import_object, match_name, missing_extra, suggest
from environments.options import check_options, options_of
from environments.registry import BRAX_GOAL_TASKS, BRAX_NAMES, call_factory

TIME_LIMIT = 1000  # Brax's default


class BraxEnvironment:
    physics_path = "env.sys"
    time_limit = TIME_LIMIT

    def __init__(self, env: Any) -> None:
        self.env = env
        self.action_space = Box(-1.0, 1.0, (env.action_size,))
        self.observation_space = Box(-np.inf, np.inf, jax.eval_shape(self.reset, jax.random.key(0))[1].shape)

    def reset(self, key: Array) -> tuple[Any, Array]:
        with quietly():
            state = self.env.reset(jax.random.key_data(key))
        return state, state.obs

    def step(self, key: Array, state: Any, action: Array) -> Step:
        with quietly():
            state = self.env.step(state.replace(metrics=dict(state.metrics)), action)  # Brax writes into that dict
        return Step(state, state.obs, state.reward, state.done > 0, dict(state.metrics))


def make_registered(name: str, options: Mapping[str, Any], time_limit: int | None) -> Environment:
    """The options are the constructor's arguments."""
    known = match_name(name, (*BRAX_NAMES, *BRAX_GOAL_TASKS))
    if known is None:
        raise EnvError(f"env.name: Brax has no {name!r}; {suggest(name, (*BRAX_NAMES, *BRAX_GOAL_TASKS))}")
    if problem := missing_extra("brax", "brax", f"env.name: brax/{known}"):
        raise EnvError(problem)
    with quietly():
        from brax import envs

        factory = import_object(BRAX_GOAL_TASKS[known]) if known in BRAX_GOAL_TASKS else envs._envs[known]
        env = call_factory(factory, check_options(options, options_of(factory)[0]))
    return env if known in BRAX_GOAL_TASKS else BraxEnvironment(env)
