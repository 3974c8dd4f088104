"""A JAX environment that is observed through its own picture."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.contract import MASK_KEY, Box, EnvError, Step, as_step
from environments.drawing import resized
from environments.goal import Goal

_OF_ITS_OWN_OBSERVATIONS = (
    *("goal", "one_hot_places", "grid_shape", "observation_keys", "observation_shapes"),
    *("render_observation", "default_frames"),
)


class Pixels:
    """By its `draw`, in the compiled loop; or else by `render` or `render_observation`, through a callback."""

    def __init__(self, env: Any, size: int) -> None:
        if not any(getattr(env, name, None) for name in ("draw", "render", "render_observation")):
            raise EnvError(
                "env.pixels: this environment cannot draw itself; give it draw(state, size) or render(state)"
            )
        self._env, self._size = env, size
        self._goal = env.goal if isinstance(getattr(env, "goal", None), Goal) else None
        self.calls_back = not getattr(env, "draw", None)
        self.observation_space = Box(0, 255, (size, size, 3), "uint8")

    def __getattr__(self, name: str) -> Any:
        if name in _OF_ITS_OWN_OBSERVATIONS:
            raise AttributeError(name)
        return getattr(vars(self)["_env"], name)

    def reset(self, key: Array) -> tuple[Any, ...]:
        state, obs, *mask = self._env.reset(key)
        return state, self._picture(state, obs), _mask(obs, *mask)

    def step(self, key: Array, state: Any, action: Any) -> Step:
        step = as_step(self._env.step(key, state, action))
        metrics = (step.metrics or {}) | (self._goal.metrics(step.obs) if self._goal else {})
        picture, mask = self._picture(step.state, step.obs), _mask(step.obs, step.action_mask)
        return step._replace(obs=picture, metrics=metrics, action_mask=mask)

    def _picture(self, state: Any, obs: Any) -> Array:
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
