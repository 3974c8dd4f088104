"""Any gymnax environment. Its `step` resets by itself, so this wraps `step_env` and `reset_env`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
from jax import Array

from environments.contract import Box, EnvError, Step, as_space
from environments.names import match_name, suggest
from environments.options import Option, check_options, options_of
from environments.registry import GYMNAX_NAMES, call_factory


class GymnaxEnvironment:
    physics_path = "params"

    def __init__(self, env: Any, params: Any) -> None:
        self.env = env
        self.params = params
        self.known_options: dict[str, Option] = {}
        self.time_limit = int(params.max_steps_in_episode)
        self.action_space = as_space(env.action_space(params))
        self.observation_space = as_space(env.observation_space(params))
        # MinAtar's frames are zeros and ones in float32: as bool they take a quarter of the replay.
        self._binary = env.name.endswith("-MinAtar")
        if self._binary and isinstance(self.observation_space, Box):
            self.observation_space = Box(0, 1, self.observation_space.shape, bool)

    def reset(self, key: Array) -> tuple[Any, Array]:
        obs, state = self.env.reset_env(key, self.params)
        # Some tasks start with other dtypes than they step to, and a compiled loop needs one type.
        action = jnp.zeros(self.action_space.shape) if isinstance(self.action_space, Box) else jnp.int32(0)
        stepped = jax.eval_shape(lambda: self.env.step_env(key, state, action, self.params)[:2])
        obs, state = jax.tree.map(_with_dtype_of, (obs, state), stepped)
        return state, self._observation(obs)

    def step(self, key: Array, state: Any, action: Array) -> Step:
        obs, state, reward, terminated, _ = self.env.step_env(key, state, action, self.params)
        return Step(state, self._observation(obs), jnp.reshape(reward, ()), jnp.reshape(terminated, ()))

    def is_truncated(self, state: Any) -> Array:
        return self.env.is_truncated(state, self.params)

    def _observation(self, obs: Array) -> Array:
        return obs.astype(bool) if self._binary else obs


def adapt(env: Any, params: Any, options: Mapping[str, Any], time_limit: int | None) -> GymnaxEnvironment:
    """Wrap a gymnax object. The options replace fields of its parameters."""
    params = env.default_params if params is None else params
    changes = check_options(options, _fields(params))
    if time_limit is not None:
        if changes.get("max_steps_in_episode", time_limit) != time_limit:
            raise EnvError("env.max_steps_in_episode and env.max_episode_steps disagree; give only one")
        changes["max_steps_in_episode"] = time_limit
    # A field that holds a float, as one time limit does, must stay one: gymnax does not convert.
    changes = {
        name: float(value) if isinstance(getattr(params, name), float) and isinstance(value, int) else value
        for name, value in changes.items()
    }
    return call_factory(GymnaxEnvironment, {"env": env, "params": params.replace(**changes)})


def make_registered(name: str, options: Mapping[str, Any], time_limit: int | None) -> GymnaxEnvironment:
    """The options are the constructor's arguments and the fields of the parameters, mixed."""
    known = match_name(name, gymnax.registered_envs)
    if known is None:
        raise EnvError(f"env.name: gymnax has no {name!r}; {suggest(name, GYMNAX_NAMES)}")
    if known == "MNISTBandit-bsuite":
        raise EnvError("env.name: gymnax/MNISTBandit-bsuite downloads data, and is not supported")
    default, params = gymnax.make(known)
    arguments, _ = options_of(type(default))
    own = _fields(params) | arguments
    checked = check_options(options, own)
    given = {key: checked.pop(key) for key in arguments if key in checked}
    env, params = call_factory(lambda **kwargs: gymnax.make(known, **kwargs), given)
    adapted = adapt(env, params, checked, time_limit)
    adapted.known_options = own
    return adapted


def _with_dtype_of(value: Any, like: Any) -> Any:
    return value if getattr(value, "dtype", None) == like.dtype else jnp.asarray(value, like.dtype)


def _fields(params: Any) -> dict[str, Option]:
    return {field.name: Option(field.type, getattr(params, field.name)) for field in dataclasses.fields(params)}
