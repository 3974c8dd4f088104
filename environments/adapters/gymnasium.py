"""Ordinary Python environments. They live on the host; `environments.host` steps them from a compiled loop."""

import contextlib
import importlib
import importlib.util
import io
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces
from jax import Array

from environments.contract import GOAL_KEYS, SUCCESS_FLAGS, Box, Discrete, EnvError
from environments.goal import Goal
from environments.guard import Guard
from environments.host import HostEnvironment
from environments.names import match_name, suggest
from environments.options import Option, options_of
from environments.registry import call_factory

PROBED_STEPS = 1000


class GymnasiumEnvironment(HostEnvironment):
    """What all copies share: their factory, their spaces, and the translation of observations and actions."""

    def __init__(self, factory: Callable[..., Any], first: Any) -> None:
        self.factory = factory
        self.guard = Guard()
        self.known_options: dict[str, Option] = {}
        self._observations, self._actions = first.observation_space, first.action_space
        self.time_limit = first.spec.max_episode_steps if first.spec else None
        if isinstance(self._actions, spaces.Discrete):
            self.action_space: Box | Discrete = Discrete(int(self._actions.n))
        elif isinstance(self._actions, spaces.Box):
            self.action_space = Box(self._actions.low, self._actions.high, self._actions.shape)
        else:
            raise EnvError(f"env: actions must be Discrete or Box, not {self._actions}")
        if not self._observations.is_np_flattenable:
            raise EnvError(f"env: observations must have a fixed size, and {self._observations} has none")
        entries = self._observations.spaces if isinstance(self._observations, spaces.Dict) else {}
        self._has_goals = set(entries) == set(GOAL_KEYS) and all(isinstance(x, spaces.Box) for x in entries.values())
        example = self.observation(self._observations.sample())
        own = self._observations
        low, high = (own.low, own.high) if isinstance(own, spaces.Box) else (-np.inf, np.inf)
        self.observation_space = Box(low, high, example.shape, example.dtype)
        self.goal = self._goal_of(first) if self._has_goals else None
        # Steps may be dear, so only a goal task, which cannot do without the flag, is played on to find it.
        self.reports_success = self._meets_success_flag(first, (self.time_limit or PROBED_STEPS) if self.goal else 1)
        if self.goal and not self.reports_success:
            raise EnvError(
                f"""env: a goal environment must put one of these into a step's info: {", ".join(SUCCESS_FLAGS)}"""
            )
        keys = GOAL_KEYS if self._has_goals else list(entries)
        ends = np.cumsum([0, *(spaces.flatdim(self._observations[key]) for key in keys)]).tolist()
        self.observation_keys = dict(zip(keys, map(slice, ends, ends[1:]), strict=True))
        parts = [(entries[key], place) for key, place in self.observation_keys.items()] or [
            (own, slice(0, example.size))
        ]
        self.one_hot_places = [place for space, place in parts if isinstance(space, spaces.Discrete)]
        self.observation_shapes = {key: space.shape for key, space in entries.items() if isinstance(space, spaces.Box)}

    def observation(self, obs: Any) -> np.ndarray:
        """A box keeps its shape; a dict or tuple is flattened in its space's order, with discrete parts one-hot."""
        space = self._observations
        if isinstance(space, spaces.Box):
            return np.asarray(obs, space.dtype if space.dtype in (bool, np.uint8) else np.float32)
        if self._has_goals:
            return np.concatenate([np.ravel(obs[key]) for key in GOAL_KEYS], dtype=np.float32)
        return np.asarray(spaces.flatten(space, obs), bool if isinstance(space, spaces.Discrete) else np.float32)

    def action(self, action: np.ndarray) -> Any:
        if isinstance(self._actions, spaces.Discrete):
            return int(action) + int(self._actions.start)
        return action.astype(self._actions.dtype)

    def _meets_success_flag(self, env: Any, steps: int) -> bool:
        env.reset(seed=0)
        for _ in range(steps):
            _, _, terminated, truncated, info = env.step(self._actions.sample())
            if (found := any(name in info for name in SUCCESS_FLAGS)) or terminated or truncated:
                return found
        return False

    def _goal_of(self, env: Any) -> Goal:
        own, achieved, desired = (spaces.flatdim(self._observations[key]) for key in GOAL_KEYS)
        if achieved != desired or not hasattr(env.unwrapped, "compute_reward"):
            raise EnvError("env: a goal environment needs compute_reward, and achieved and desired goals of one size")
        goal = env.reset(seed=0)[0]["desired_goal"]
        ends = hasattr(env.unwrapped, "compute_terminated") and bool(env.unwrapped.compute_terminated(goal, goal, {}))
        indices = range(own, own + achieved)
        return HostGoal(own + achieved, indices, np.inf, terminate_on_success=ends, env=env.unwrapped, guard=self.guard)


@dataclass(frozen=True)
class HostGoal(Goal):
    """Asks the environment itself what another goal would have paid, and whether it would have ended the episode."""

    env: Any = None
    guard: Guard = field(default_factory=Guard)

    def rewards(self, obs: Array, action: Array, next_obs: Array) -> Array:
        def compute(achieved: np.ndarray, desired: np.ndarray) -> Any:
            return self.env.compute_reward(achieved, desired, np.array([{}] * len(achieved)))

        return self._on_host(compute, np.float32, next_obs)

    def terminates(self, next_obs: Array) -> Array:
        def compute(achieved: np.ndarray, desired: np.ndarray) -> Any:
            return [self.env.compute_terminated(*pair, {}) for pair in zip(achieved, desired, strict=True)]

        return self._on_host(compute, bool, next_obs) if self.terminate_on_success else super().terminates(next_obs)

    def _on_host(self, compute: Callable[..., Any], dtype: Any, next_obs: Array) -> Array:
        def call(*goals: Array) -> np.ndarray:
            pairs, rows = [np.asarray(goal) for goal in goals], len(goals[0])
            return self.guard.call(
                lambda: np.asarray(compute(*pairs), dtype).reshape(rows), lambda: np.ones(rows, dtype)
            )

        goals = self.achieved(next_obs), self.commanded(next_obs)
        return jax.pure_callback(call, jax.ShapeDtypeStruct((len(next_obs),), dtype), *goals, vmap_method="sequential")


def adapt(factory: Callable[..., Any] | None, first: Any, time_limit: int | None) -> GymnasiumEnvironment:
    if factory is None:
        raise EnvError("env: many copies are needed, so give a function that makes this Gymnasium environment")
    env = call_factory(GymnasiumEnvironment, {"factory": factory, "first": first})  # it plays a step
    if (time_limit or 0) > (env.time_limit or np.inf):
        raise EnvError(
            f"env.max_episode_steps: this environment truncates itself at {env.time_limit}; raise that instead"
        )
    return env


def make_registered(name: str, options: Mapping[str, Any], time_limit: int | None) -> GymnasiumEnvironment:
    """The options go to `gymnasium.make`."""
    known = name if ":" in name else _registered(name)
    limit: dict[str, Any] = {} if time_limit is None else {"max_episode_steps": time_limit}

    def factory(**more: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):  # they would be repeated for every copy
            return gymnasium.make(known, **{"disable_env_checker": True, **limit, **options, **more})

    first = call_factory(factory, {})
    env = adapt(factory, first, time_limit)
    registered = {name: Option(Any, value) for name, value in gymnasium.spec(first.spec.id).kwargs.items()}
    env.known_options = options_of(type(first.unwrapped))[0] | registered
    return env


def _registered(name: str) -> str:
    has_robotics = importlib.util.find_spec("gymnasium_robotics") is not None
    if match_name(name, gymnasium.registry) is None and has_robotics:
        with contextlib.redirect_stderr(io.StringIO()):  # it prints notices about tasks of its own
            importlib.import_module("gymnasium_robotics")  # registers its tasks
    if known := match_name(name, gymnasium.registry):
        return known
    hints = [hint] if (hint := suggest(name, gymnasium.registry, "")) else []
    hints += [] if has_robotics else ['Gymnasium-Robotics\' tasks need the `robotics` extra: pip install ".[robotics]"']
    raise EnvError("; ".join([f"env.name: Gymnasium has no {name!r}", *hints]))
