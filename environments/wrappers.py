"""JAX environments around another: seen through its picture or poorer sensors, or with new physics in each episode."""

import copy
import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.contract import MASK_KEY, Box, EnvError, Step, as_step
from environments.drawing import resized
from environments.goal import Goal
from environments.host.task import HostEnvironment
from environments.names import import_object
from environments.spaces.sensors import Sensors

_OF_EXACT_OBSERVATIONS = ("goal", "one_hot_places", "render_observation")
_OF_THEIR_LAYOUT = ("grid_shape", "observation_keys", "observation_shapes")


class _Reobserved:
    """The same task, with other observations. Success is still judged by the true ones."""

    _hidden: tuple[str, ...] = ()  # the attributes that no longer hold

    def __init__(self, env: Any) -> None:
        self._env = env
        self._goal = env.goal if isinstance(getattr(env, "goal", None), Goal) else None

    def __getattr__(self, name: str) -> Any:
        if name in self._hidden:
            raise AttributeError(name)
        return getattr(vars(self)["_env"], name)

    def reset(self, key: Array) -> tuple[Any, ...]:
        state, obs, *mask = self._env.reset(key)
        return state, self._shown(key, state, obs), _mask(obs, *mask)

    def step(self, key: Array, state: Any, action: Any) -> Step:
        step = as_step(self._env.step(key, state, action))
        metrics = (step.metrics or {}) | (self._goal.metrics(step.obs) if self._goal else {})
        obs, mask = self._shown(key, step.state, step.obs), _mask(step.obs, step.action_mask)
        return step._replace(obs=obs, metrics=metrics, action_mask=mask)

    def _shown(self, key: Array, state: Any, obs: Any) -> Any:
        raise NotImplementedError


class Sensed(_Reobserved):
    def __init__(self, env: Any, sensors: Sensors) -> None:
        super().__init__(env)
        self._sensors, self.observation_space = sensors, sensors.space
        self._hidden = _OF_EXACT_OBSERVATIONS + _OF_THEIR_LAYOUT * bool(sensors.keep)

    def _shown(self, key: Array, state: Any, obs: Any) -> Any:
        numbers = itertools.count(2**31)  # far from any that the environment splits off or folds in

        def normal(shape: tuple[int, ...]) -> Array:
            return jax.random.normal(jax.random.fold_in(key, next(numbers)), shape)

        return self._sensors.read(obs, normal, jnp)


def sensed(env: Any, sensors: Sensors) -> Any:
    return env.through(sensors) if isinstance(env, HostEnvironment) else Sensed(env, sensors)


class Pixels(_Reobserved):
    """By its `draw`, in the compiled loop; or else by `render` or `render_observation`, through a callback."""

    _hidden = (*_OF_EXACT_OBSERVATIONS, *_OF_THEIR_LAYOUT, "default_frames")

    def __init__(self, env: Any, size: int) -> None:
        if not any(getattr(env, name, None) for name in ("draw", "render", "render_observation")):
            raise EnvError(
                "env.pixels: this environment cannot draw itself; give it draw(state, size) or render(state)"
            )
        super().__init__(env)
        self._size = size
        self.calls_back = not getattr(env, "draw", None)
        self.observation_space = Box(0, 255, (size, size, 3), "uint8")

    def _shown(self, key: Array, state: Any, obs: Any) -> Array:
        if not self.calls_back:
            return self._env.draw(state, self._size)
        render, given = (
            (self._env.render, state) if hasattr(self._env, "render") else (self._env.render_observation, obs)
        )

        def on_the_host(given: Any) -> np.ndarray:
            return resized(render(jax.tree.map(np.asarray, given)), self._size)

        spec = jax.ShapeDtypeStruct(self.observation_space.shape, jnp.uint8)
        return jax.pure_callback(on_the_host, spec, jax.tree.map(_without_keys, given), vmap_method="sequential")


def _mask(obs: Any, given: Any = None) -> Any:
    return obs.get(MASK_KEY, given) if isinstance(obs, Mapping) else given


def _without_keys(x: Any) -> Any:
    """No callback takes a random key, and no picture needs one."""
    return None if jax.dtypes.issubdtype(jnp.result_type(x), jax.dtypes.prng_key) else x


class Randomised:
    """`draw(physics, key)` returns a changed copy of the value at `env.physics_path`, a dotted attribute.

    The state holds only that key: drawing again at each step is cheap, and keeps the physics out of replay.
    """

    def __init__(self, env: Any, draw: Callable[[Any, Array], Any] | str) -> None:
        self._env = env
        self._draw = import_object(draw) if isinstance(draw, str) and ":" in draw else draw
        if not callable(self._draw):
            raise EnvError(f"env.randomize: must name a function (physics, key) as module:name, not {draw!r}")

    def __getattr__(self, name: str) -> Any:
        if name == "as_pixels":
            return self._as_pixels if hasattr(self._env, name) else partial(Pixels, self)
        found = getattr(self.__dict__["_env"], name)
        return partial(self._of_the_episode, found) if found and name in ("draw", "render") else found

    def reset(self, key: Array) -> tuple[Any, ...]:
        physics_key, key = jax.random.split(key)
        state, *seen = self._drawn(physics_key).reset(key)
        return (physics_key, state), *seen

    def step(self, key: Array, state: Any, action: Array) -> Step:
        step = as_step(self._drawn(state[0]).step(key, state[1], action))
        return step._replace(state=(state[0], step.state))

    def _as_pixels(self, size: int) -> Pixels:
        self._env.as_pixels(size)  # which lets it draw
        return Pixels(self, size)

    def _of_the_episode(self, method: Callable[..., Any], state: Any, *arguments: Any) -> Any:
        return method(state[1], *arguments)

    def _drawn(self, key: Array) -> Any:
        def replaced(owner: Any, path: list[str]) -> Any:
            if not path:
                return self._checked(owner, self._draw(owner, key))  # type: ignore[operator]
            owner = copy.copy(owner)
            setattr(owner, path[0], replaced(getattr(owner, path[0]), path[1:]))
            return owner

        return replaced(self._env, self._env.physics_path.split("."))

    @staticmethod
    def _checked(given: Any, drawn: Any) -> Any:
        if type(drawn) is not type(given):
            raise TypeError(
                f"env.randomize must return the {type(given).__name__} it is given, not a {type(drawn).__name__}"
            )
        return drawn
