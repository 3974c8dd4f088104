"""Any gymnax environment, whether it was written for 0.0.x or for 1.x, with any wrappers around it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
from jax import Array

from environments.adapters.gymnax_layers import LIMIT, Core, rewrapped, wrappers_of
from environments.contract import MASK_KEY, Box, EnvError, Step, as_space
from environments.drawing import OF_GYMNAX
from environments.names import known_environment
from environments.options import Option, check_options, options_of
from environments.registry import call_factory
from environments.spaces.actions import Actions


class GymnaxEnvironment:
    physics_path = "params"

    def __init__(self, env: Any, params: Any) -> None:
        self.env = env
        self.params = params
        self.known_options: dict[str, Option] = {}
        self.time_limit = int(limit) if (limit := getattr(params, LIMIT, None)) is not None else None
        self.action_space = as_space(env.action_space(params))
        self.observation_space = as_space(env.observation_space(params))
        self.wrappers, inner = wrappers_of(env)
        # MinAtar's frames are zeros and ones in float32: as bool they take a quarter of the replay.
        self._binary = not self.wrappers and getattr(env, "name", "").endswith("-MinAtar")
        if self._binary and isinstance(self.observation_space, Box):
            self.observation_space = Box(0, 1, self.observation_space.shape, bool)
        actions = Actions(self.action_space)
        self._some_action = actions.to_env(jnp.asarray(actions.resting))
        core = Core(inner, params, self._some_action)
        self.done_includes_limit = core.hides_time_outs
        self._stepped = rewrapped(self.wrappers, core, params, self._some_action)
        self._types: Any = None
        self._sketch = (
            OF_GYMNAX.get(getattr(inner, "name", "")) if type(inner).__module__.startswith("gymnax.") else None
        )
        self.draw = self._sketch and self._draw

    def reset(self, key: Array) -> tuple[Any, Any]:
        obs, state = self._stepped.reset(key, self.params)
        # Some tasks start with other dtypes than they step to, and a compiled loop needs one type.
        if self._types is None:
            self._types = jax.eval_shape(lambda: self._stepped.step(key, state, self._some_action, self.params)[:2])
        obs, state = jax.tree.map(_with_dtype_of, (obs, state), self._types)
        return state, self._observation(obs)

    def step(self, key: Array, state: Any, action: Any) -> Step:
        obs, state, reward, *flags, info = self._stepped.step(key, state, action, self.params)
        if len(flags) == 1:  # one `done`, whose cause the core has left in the info
            timed_out = jnp.logical_and(info.get("truncated", False), jnp.logical_not(info.get("terminated", False)))
            flags = [jnp.logical_and(flags[0], ~timed_out), info.get("truncated", False)]
        reward, terminated, truncated = (jnp.reshape(x, ()) for x in (reward, *flags))
        obs = self._observation(obs)
        return Step(state, obs, reward, terminated, truncated=truncated, action_mask=info.get(MASK_KEY))

    def _draw(self, state: Any, size: int) -> Array:
        while hasattr(state, "env_state"):  # a wrapper's
            state = state.env_state
        assert self._sketch
        return self._sketch(self.env, state, size)

    def _observation(self, obs: Any) -> Any:
        return obs.astype(bool) if self._binary else obs


def adapt(env: Any, params: Any, options: Mapping[str, Any], time_limit: int | None) -> GymnaxEnvironment:
    """Wrap a gymnax object. The options replace fields of its parameters."""
    params = with_options(getattr(env, "default_params", None) if params is None else params, options, time_limit)
    return call_factory(GymnaxEnvironment, {"env": env, "params": params})


def with_options(params: Any, options: Mapping[str, Any], time_limit: int | None, limit_name: str = LIMIT) -> Any:
    changes = check_options(options, fields_of(params))
    if time_limit is not None and limit_name in fields_of(params):
        if changes.get(limit_name, time_limit) != time_limit:
            raise EnvError(f"env.{limit_name} and env.max_episode_steps disagree; give only one")
        changes[limit_name] = time_limit
    # A field that holds a float, as one time limit does, must stay one: gymnax does not convert.
    changes = {
        name: float(value) if isinstance(getattr(params, name), float) and isinstance(value, int) else value
        for name, value in changes.items()
    }
    return dataclasses.replace(params, **changes) if changes else params


def make_registered(name: str, options: Mapping[str, Any], time_limit: int | None) -> GymnaxEnvironment:
    """The options are the constructor's arguments and the fields of the parameters, mixed."""
    known = known_environment(name, gymnax.registered_envs, "gymnax")
    if known == "MNISTBandit-bsuite":
        raise EnvError("env.name: gymnax/MNISTBandit-bsuite downloads data, and is not supported")
    default, params = gymnax.make(known)
    arguments, _ = options_of(type(default))
    own = fields_of(params) | arguments
    checked = check_options(options, own)
    given = {key: checked.pop(key) for key in arguments if key in checked}
    env, params = call_factory(lambda **kwargs: gymnax.make(known, **kwargs), given)
    adapted = adapt(env, params, checked, time_limit)
    adapted.known_options = own
    return adapted


def _with_dtype_of(value: Any, like: Any) -> Any:
    return value if getattr(value, "dtype", None) == like.dtype else jnp.asarray(value, like.dtype)


def fields_of(params: Any) -> dict[str, Option]:
    fields = dataclasses.fields(params) if dataclasses.is_dataclass(params) else ()
    return {field.name: Option(field.type, getattr(params, field.name)) for field in fields}
