"""Ordinary Python environments, with Gymnasium's interface. `environments.host` steps them."""

import contextlib
import importlib
import importlib.util
import io
import pickle
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import cloudpickle
import gymnasium
import jax
import numpy as np
from jax import Array

from environments.contract import SUCCESS_FLAGS, Box, EnvError, as_space
from environments.drawing import resized
from environments.goal import Goal
from environments.host.copies import Copy, Deferred, Recipe
from environments.host.task import IS_ONE_MACHINE, HostEnvironment
from environments.names import match_name, raised, suggest
from environments.options import Option, check_options, options_of
from environments.registry import call_factory
from environments.spaces.actions import Actions
from environments.spaces.masks import find_masks
from environments.spaces.nesting import Misfit
from environments.spaces.observations import Observations
from environments.spaces.sensors import Sensors

PROBED_STEPS = 1000


class GymnasiumEnvironment(HostEnvironment):
    """What all copies share. Making it neither resets nor steps one, as that may move a machine."""

    default_frames = 1

    def __init__(self, factory: Callable[..., Any] | None, first: Any) -> None:
        self.known_options: dict[str, Option] = {}
        self.notes: list[str] = []
        if IS_ONE_MACHINE.get():
            self.spare, self.factory = [first], lambda **_: first
        else:
            second = first if factory is None else factory()
            self.spare = [] if second.unwrapped is first.unwrapped else [second]
            self.factory = factory if factory and self.spare else self._cloning(first)
        if missing := [name for name in ("observation_space", "action_space") if not hasattr(first, name)]:
            raise EnvError(f"env: {type(first).__name__} has no {' and no '.join(missing)}")
        self.observation_space, self.action_space = as_space(first.observation_space), as_space(first.action_space)
        self.time_limit = first.spec.max_episode_steps if first.spec else None
        self._observations, self._first = Observations(self.observation_space), first
        self.goal = self._goal_of(first) if self._observations.has_goals else None

    def try_out(self) -> None:
        if not self.is_tried:
            call_factory(self._try_first, {})
            self.is_tried, self._first = True, None

    def _try_first(self) -> None:
        copy = Copy(Recipe(self.factory, self._observations, Actions(self.action_space)), self._first)
        if self.goal and hasattr(own := self._first.unwrapped, "compute_terminated"):
            goal = self._first.reset(seed=0)[0]["desired_goal"]
            self.goal = replace(self.goal, terminate_on_success=bool(own.compute_terminated(goal, goal, {})))
        try:
            # Steps may be dear, so only a goal task, which cannot do without its flag, is played on to find it.
            self._try(copy, (self.time_limit or PROBED_STEPS) if self.goal else 1)
        except EnvError as error:
            raise EnvError(f"env: {str(error).removeprefix('env: ')}") from error.__cause__
        if self.goal and not self.reports_success:
            raise EnvError(
                f"""env: a goal environment must put one of these into a step's info: {", ".join(SUCCESS_FLAGS)}"""
            )

    def as_pixels(self, size: int) -> "GymnasiumEnvironment":
        return self.made_by(partial(_drawing, self.factory, size))

    def through(self, sensors: Sensors) -> "GymnasiumEnvironment":
        env = self.made_by(partial(_Sensed.around, self.factory, sensors))
        env.default_frames = self.default_frames
        return env

    def made_by(self, factory: Callable[..., Any]) -> "GymnasiumEnvironment":
        """The same environment, with copies from a factory that wraps them."""
        env = GymnasiumEnvironment(factory, call_factory(factory, {}))
        env.time_limit, env.known_options, env.notes = self.time_limit, self.known_options, self.notes
        return env

    def _cloning(self, only: Any) -> Callable[[], Any]:
        """Episodes that shared one object would step each other on."""
        problem = "many copies are needed, and only one object was given"
        try:
            if isinstance(only.unwrapped, gymnasium.utils.EzPickle):
                raise TypeError("it would lose what was set after it was made")
            clone = partial(pickle.loads, cloudpickle.dumps(only))
            self.spare = [clone()]
        except Exception as error:
            raise EnvError(
                f"env: {problem}, which cannot be copied ({error}); give a function that makes a new one each time"
            ) from error
        self.notes.append(f"{problem}, so they are clones of it, and the object itself sees none of their steps")
        return clone

    def _try(self, copy: Copy, steps: int) -> None:
        """Play legal actions until a flag of success shows, and look for a mask."""
        recipe, random = copy.recipe, np.random.default_rng(0)
        copy.reset(0)
        self.offered_mask = copy.offered_mask()
        with contextlib.suppress(Misfit):  # the task says so
            masks = find_masks(recipe.actions, recipe.observations, self.offered_mask)
            copy.recipe = replace(recipe, masks=masks)
            copy.action_mask("reset")
        space = recipe.actions.space
        for _ in range(steps):
            draw = (
                random.uniform(space.low, space.high, space.shape)
                if isinstance(space, Box)
                else random.integers(space.n)
            )
            seen = copy.step(np.asarray(draw, recipe.actions.resting.dtype))
            self.offered_mask = copy.offered_mask() if self.offered_mask is None else self.offered_mask
            self.reports_success = seen.success is not None
            if self.reports_success or seen.terminated or seen.truncated:
                return

    def _goal_of(self, env: Any) -> Goal:
        own, achieved, desired = (part.size for part in self._observations.parts)
        if achieved != desired or not hasattr(env.unwrapped, "compute_reward"):
            raise EnvError("env: a goal environment needs compute_reward, and achieved and desired goals of one size")
        indices = range(own, own + achieved)
        return HostGoal(own + achieved, indices, np.inf, env=env.unwrapped)


@dataclass(frozen=True)
class HostGoal(Goal):
    """Asks the environment itself what another goal would have paid, and whether it would have ended the episode."""

    env: Any = None
    failures: list[EnvError] = field(default_factory=list)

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
            try:
                return np.asarray(compute(*pairs), dtype).reshape(rows)
            except Exception as error:
                self.failures.append(EnvError(f"computing another goal's outcome raised {raised(error)}"))
                return np.zeros(rows, dtype)

        goals = self.achieved(next_obs), self.commanded(next_obs)
        return jax.pure_callback(call, jax.ShapeDtypeStruct((len(next_obs),), dtype), *goals, vmap_method="sequential")


class _Sensed(gymnasium.ObservationWrapper):
    def __init__(self, env: Any, sensors: Sensors) -> None:
        super().__init__(env)
        self.observation_space, self._sensors = sensors.space, sensors

    @staticmethod
    def around(factory: Callable[..., Any], sensors: Sensors, **options: Any) -> "_Sensed":
        return _Sensed(factory(**options), sensors)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._random = np.random.default_rng([seed or 0, 2])  # apart from the environment's, whose episodes stay
        return super().reset(seed=seed, options=options)

    def observation(self, obs: Any) -> Any:
        return self._sensors.read(obs, self._random.standard_normal)


class _Drawn(gymnasium.ObservationWrapper):
    def __init__(self, env: Any, size: int) -> None:
        super().__init__(env)
        self.observation_space, self._size = gymnasium.spaces.Box(0, 255, (size, size, 3), np.uint8), size

    def observation(self, _: Any) -> Deferred:
        return Deferred(self._resized_picture)

    def _resized_picture(self) -> np.ndarray:
        if (picture := np.asarray(self._picture())).ndim not in (2, 3):
            raise EnvError("env.pixels: render must return a picture, as it does with render_mode='rgb_array'")
        return resized(picture, self._size)

    def _picture(self) -> Any:
        renderer = getattr(self.env.unwrapped, "mujoco_renderer", None)
        if renderer and renderer.viewer:  # Gymnasium would draw with whichever copy's context was made last
            renderer.viewer.make_context_current()
        return self.env.render()


def _drawing(factory: Callable[..., Any], size: int, **_: Any) -> Any:
    try:
        env = factory(render_mode="rgb_array")
    except TypeError:  # it may draw without being asked
        env = factory()
    return _Drawn(env, size)


def adapt(factory: Callable[..., Any] | None, first: Any, time_limit: int | None) -> GymnasiumEnvironment:
    env = call_factory(GymnasiumEnvironment, {"factory": factory, "first": first})
    if (time_limit or 0) > (env.time_limit or np.inf):
        raise EnvError(
            f"env.max_episode_steps: this environment truncates itself at {env.time_limit}; raise that instead"
        )
    return env


def make_registered(name: str, options: Mapping[str, Any], time_limit: int | None) -> GymnasiumEnvironment:
    """The options go to `gymnasium.make`."""
    known = name if ":" in name else _registered(name)
    limit: dict[str, Any] = {} if time_limit is None else {"max_episode_steps": time_limit}

    spec = gymnasium.registry.get(known)
    if spec and (creator := spec.entry_point):
        is_in_main = str(creator).startswith("__main__:")  # which a worker cannot import
        if isinstance(creator, str):
            creator = call_factory(gymnasium.envs.registration.load_env_creator, {"name": creator})
        spec = replace(spec, entry_point=creator) if is_in_main else spec
        named, takes_any = options_of(creator)
        accepted = dict.fromkeys([*named, "disable_env_checker"], Option(Any, None))
        options = check_options(options, accepted, takes_any)

    def factory(**more: Any) -> Any:
        if spec:  # a worker has not run the code that registered it
            gymnasium.registry.setdefault(known, spec)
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
    hints.append(f"for another package's, name the module that registers it, as in gymnasium/MODULE:{name}")
    hints += [] if has_robotics else ['Gymnasium-Robotics\' tasks need the `robotics` extra: pip install ".[robotics]"']
    raise EnvError("; ".join([f"env.name: Gymnasium has no {name!r}", *hints]))
