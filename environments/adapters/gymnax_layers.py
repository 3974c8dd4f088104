"""gymnax's `step` resets by itself, and loses the last observation. So wrappers are put around one that does not."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments.environment import Environment
from jax import Array

from environments.contract import EnvError

LIMIT = "max_steps_in_episode"


class Core:
    """Stands in for the innermost environment. It never resets, and tells a time-out from a termination."""

    def __init__(self, env: Any, params: Any, action: Any) -> None:
        self._env = env
        self.old_api = False  # whether `step` gives one `done`, as 0.0.x did
        self._raw = _goes_through(env, "step_env")
        self._reset = env.reset_env if _goes_through(env, "reset_env") else env.reset
        # Only gymnax's own are known to keep their time limit out of `step_env`.
        self._asks_twice = not type(env).__module__.startswith("gymnax.")
        self._truncates, self.hides_time_outs = True, False
        if self._asks_twice:
            key = jax.random.key(0)
            state = jax.eval_shape(lambda: self._reset(key, params)[1])
            self._truncates = _traces(lambda state: env.is_truncated(state, params), state)
            self._asks_twice = _traces(lambda state: self._step(key, state, action, _later(params))[:4], state)
            self.hides_time_outs = not self._asks_twice

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_env"], name)

    def reset(self, key: Array, params: Any = None) -> tuple[Any, Any]:
        return self._reset(key, self._or_default(params))

    def step(self, key: Array, state: Any, action: Any, params: Any = None) -> tuple:
        params = self._or_default(params)
        obs, following, reward, terminated, truncated, info = self._step(key, state, action, params)
        if self._asks_twice:  # an ending that a later limit takes away was a time-out
            later_obs, _, _, ends_anyway, _, _ = self._step(key, state, action, _later(params))
            timed_out = jnp.reshape(terminated & ~ends_anyway, ())
            terminated, truncated = terminated & ends_anyway, truncated | timed_out
            if not self._raw:  # it may have reset
                obs = jax.tree.map(lambda late, own: jnp.where(timed_out, late, own), later_obs, obs)
        info = {**info, "terminated": terminated, "truncated": truncated, "final_observation": obs}
        flags = (terminated | truncated,) if self.old_api else (terminated, truncated)
        return obs, following, reward, *flags, info

    def _step(self, key: Array, state: Any, action: Any, params: Any) -> tuple:
        obs, state, reward, *flags, info = (self._env.step_env if self._raw else self._env.step)(
            key, state, action, params
        )
        if len(flags) == 1:
            flags.append(self._env.is_truncated(state, params) if self._truncates else False)
        if not self._raw and "final_observation" in info:
            ended = jnp.logical_or(*flags)
            obs = jax.tree.map(lambda final, own: jnp.where(ended, final, own), info["final_observation"], obs)
        return obs, state, reward, *(jnp.asarray(flag, bool) for flag in flags), info or {}

    def _or_default(self, params: Any) -> Any:
        return getattr(self._env, "default_params", None) if params is None else params


def wrappers_of(env: Any) -> tuple[list[Any], Any]:
    """The wrappers of `reset` and `step`, outermost first, and what is inside them."""
    wrappers = []
    while _inner_name(env) and not _changes_step_env(env):
        wrappers.append(env)
        env = getattr(env, _inner_name(env))
    below = env
    while _inner_name(below):
        if "step" in vars(type(below)) and not _changes_step_env(below):
            raise EnvError(
                f"env: {type(env).__name__} wraps step_env, which goes past the step of {type(below).__name__} "
                "inside it; put those two the other way round"
            )
        below = getattr(below, _inner_name(below))
    return wrappers, env


def rewrapped(wrappers: list[Any], core: Core, params: Any, action: Any) -> Any:
    """Copies of the wrappers around the core, which gives as many values as they unpack."""

    def chain() -> Any:
        env = core
        for wrapper in reversed(wrappers):
            inner, env = env, object.__new__(type(wrapper))  # `copy` would recurse in their `__getattr__`
            vars(env).update(vars(wrapper) | {_inner_name(wrapper): inner})
        return env

    def step_once() -> Any:
        env, key = chain(), jax.random.key(0)
        return env.step(key, env.reset(key, params)[1], action, params)[:2]

    # No signature says how many values a wrapper unpacks. If neither number suits, the first error is the one to show.
    try:
        if wrappers:
            jax.eval_shape(step_once)
    except ValueError:
        core.old_api = True
        if not _traces(step_once):
            raise
    return chain()


def _inner_name(env: Any) -> str:
    """The attribute in which a wrapper keeps its environment; or nothing."""
    held = getattr(env, "__dict__", {})
    return next((name for name in ("_env", "env") if callable(getattr(held.get(name), "action_space", None))), "")


def _goes_through(env: Any, raw: str) -> bool:
    """Whether `step_env` or `reset_env` is all there is to the public method, which a subclass may have changed."""
    return hasattr(env, raw) and (bool(_inner_name(env)) or _depth(env, raw) <= _depth(env, raw.removesuffix("_env")))


def _changes_step_env(env: Any) -> bool:
    return min(_depth(env, "step_env"), _depth(env, "reset_env")) < len(type(env).__mro__)


def _depth(env: Any, name: str) -> int:
    """How many classes up a method is defined. gymnax's own, which only call `step_env` or raise, do not count."""
    classes, stub = type(env).__mro__, vars(Environment)[name]
    found = next((cls for cls in classes if name in vars(cls)), None)
    return len(classes) if found is None or vars(found)[name] is stub else classes.index(found)


def _later(params: Any) -> Any:
    return dataclasses.replace(params, **{LIMIT: 2 * getattr(params, LIMIT) + 2})


def _traces(function: Callable[..., Any], *arguments: Any) -> bool:
    try:
        jax.eval_shape(function, *arguments)
    except Exception:  # it has no such field, or the limit fixes its shapes
        return False
    return True
