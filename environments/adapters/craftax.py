"""Craftax (Matthews et al., 2024), with each achievement as a metric."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from environments.adapters.gymnax import fields_of, with_options
from environments.adapters.physics import quietly
from environments.contract import Step, as_space
from environments.names import known_environment, require_extra
from environments.registry import CRAFTAX_NAMES, call_factory

LIMIT = "max_timesteps"


class CraftaxEnvironment:
    physics_path = "params"
    slow_reset = True

    def __init__(self, env: Any, params: Any) -> None:
        self.env = env
        self.params = params
        self.known_options = fields_of(env.default_params)
        self.time_limit = int(getattr(params, LIMIT))
        self.action_space = as_space(env.action_space(params))
        self.observation_space = as_space(env.observation_space(params))
        constants = importlib.import_module(f"craftax.{type(env).__module__.split('.')[1]}.constants")
        self._achievements = {f"achievement_{each.name.lower()}": each.value for each in constants.Achievement}

    def reset(self, key: Array) -> tuple[Any, Array]:
        with quietly():
            obs, state = self.env.reset_env(key, self.params)
        return state, obs

    def step(self, key: Array, state: Any, action: Array) -> Step:
        """An achievement counts 1 at the step that unlocks it, so its mean over episodes is its rate of success."""
        with quietly():
            obs, following, reward, _, _ = self.env.step_env(key, state, action, self.params)
            terminated = self.env.is_terminal(following, dataclasses.replace(self.params, **{LIMIT: 2**31 - 1}))
        unlocked = following.achievements > state.achievements
        return Step(following, obs, reward, terminated, {name: unlocked[at] for name, at in self._achievements.items()})

    def summarised(self, means: Mapping[str, Array]) -> dict[str, Array]:
        """Crafter's score (Hafner, 2022): the geometric mean of the rates, in percent, with an offset of 1."""
        rates = jnp.stack([means[name] for name in self._achievements])
        return {"achievements": rates.sum(), "crafter_score": jnp.expm1(jnp.log1p(100 * rates).mean())}


def adapt(env: Any, params: Any, options: Mapping[str, Any], time_limit: int | None) -> CraftaxEnvironment:
    params = with_options(env.default_params if params is None else params, options, time_limit, LIMIT)
    return CraftaxEnvironment(env, params)


def make_registered(name: str, options: Mapping[str, Any], time_limit: int | None) -> CraftaxEnvironment:
    """The options are the fields of its parameters. A name may leave out `Craftax-` and `-v1`."""
    known = known_environment(name, CRAFTAX_NAMES, "Craftax", "Craftax-", "-v1")
    require_extra("craftax", "craftax", f"env.name: craftax/{known}")
    with quietly():
        from craftax.craftax_env import make_craftax_env_from_name

    env = call_factory(make_craftax_env_from_name, {"name": known, "auto_reset": False})
    return adapt(env, None, options, time_limit)
