"""The DeepMind Control Suite (Tassa et al., 2018), given Gymnasium's interface."""

import inspect
import math
import os
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

import gymnasium
import numpy as np
from pydantic import Field

from environments.adapters.gymnasium import GymnasiumEnvironment
from environments.contract import EnvError
from environments.names import cannot_draw, known_environment, require_extra
from environments.options import Option, check_options
from environments.registry import call_factory

VIDEO_PIXELS = 240
UNBOUNDED = 1e10  # MuJoCo's stand-in for infinity
_OPTIONS = {"camera": Option(Annotated[int, Field(ge=0)], 0)}


class ControlTask(gymnasium.Env):
    """It has no clock, so that `Task` can set any time limit."""

    def __init__(self, domain: str, task: str, camera: int, size: int = VIDEO_PIXELS, **_: Any) -> None:
        # The seed makes all copies alike where the body itself is random.
        self._env = _suite().load(domain, task, task_kwargs={"time_limit": math.inf, "random": 0})
        self._camera, self._size = camera, size
        if camera >= (count := self._env.physics.model.ncam):
            raise EnvError(f"env.camera: {domain} has {count} cameras, numbered from 0")
        entries = self._env.observation_spec().items()
        self.observation_space = gymnasium.spaces.Dict(
            [(name, gymnasium.spaces.Box(-np.inf, np.inf, spec.shape)) for name, spec in entries]
        )
        actions = self._env.action_spec()
        bounds = np.array([actions.minimum, actions.maximum], np.float32)
        self.action_space = gymnasium.spaces.Box(
            *np.where(abs(bounds) < UNBOUNDED, bounds, np.copysign(np.inf, bounds))
        )

        signature = inspect.signature(getattr(_suite(), domain).SUITE[task])
        steps = signature.parameters["time_limit"].default / self._env.control_timestep()
        self.usual_time_limit = round(steps) if math.isfinite(steps) else None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._env.task.random.seed(seed)
        return self._env.reset().observation, {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self._env.step(action)
        return step.observation, step.reward, step.last(), False, {}

    def render(self) -> Any:
        try:
            return self._env.physics.render(self._size, self._size, self._camera)
        except Exception as error:
            raise cannot_draw(error) from error

    def close(self) -> None:
        self._env.physics.free()


class ControlEnvironment(GymnasiumEnvironment):
    def as_pixels(self, size: int) -> GymnasiumEnvironment:
        """Drawn at that size, as in published results, and not shrunk to it."""
        self.factory = partial(self.factory, size=size)
        return super().as_pixels(size)


def make_registered(name: str, options: Mapping[str, Any], time_limit: int | None) -> GymnasiumEnvironment:
    require_extra("dm_control", "dm_control", f"env.name: dm_control/{name}")
    tasks = {"-".join(pair): pair for pair in _suite().ALL_TASKS}
    domain, task = tasks[known_environment(name, tasks, "dm_control")]
    factory = partial(ControlTask, domain, task, **{"camera": 0} | check_options(options, _OPTIONS))
    first = call_factory(factory, {})
    env = ControlEnvironment(factory, first)
    env.time_limit, env.known_options = first.usual_time_limit, _OPTIONS
    return env


def _suite() -> Any:
    # OSMesa then draws in the caller's thread, as EGL does. Its own would have ended before the copies are closed.
    os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")
    with warnings.catch_warnings(action="ignore"):  # it warns where there is no screen, which only drawing needs
        from dm_control import suite
    return suite
