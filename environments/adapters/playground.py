"""MuJoCo Playground's ports of the DeepMind Control Suite, and pictures of them."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax import Array

from environments.adapters.physics import PhysicsEnvironment, quietly
from environments.contract import Box
from environments.names import cannot_draw, known_environment, require_extra
from environments.options import Option, check_options
from environments.registry import call_factory
from environments.wrappers import Pixels


class Camera:
    """Its first camera, if it has one. OpenGL belongs to one thread, so all pictures are taken in one of our own."""

    def __init__(self, model: Any, size: int) -> None:
        self._model, self._size, self._thread = model, size, ThreadPoolExecutor(1)
        try:
            self._thread.submit(lambda: self._renderer).result()
        except Exception as error:
            raise cannot_draw(error) from error

    def picture(self, qpos: Any, mocap_pos: Any, mocap_quat: Any) -> np.ndarray:
        return self._thread.submit(self._picture, *map(np.asarray, (qpos, mocap_pos, mocap_quat))).result()

    @cached_property
    def _renderer(self) -> Any:
        import mujoco

        self._data = mujoco.MjData(self._model)
        return mujoco.Renderer(self._model, self._size, self._size)

    def _picture(self, qpos: np.ndarray, mocap_pos: np.ndarray, mocap_quat: np.ndarray) -> np.ndarray:
        import mujoco

        self._data.qpos, self._data.mocap_pos, self._data.mocap_quat = qpos, mocap_pos, mocap_quat
        mujoco.mj_fwdPosition(self._model, self._data)
        self._renderer.update_scene(self._data, camera=0 if self._model.ncam else -1)
        return self._renderer.render()


# The time limit and repeats are `Task`'s, and the rest belong to the Warp backend and its renderer.
_NOT_OPTIONS = ("episode_length", "action_repeat", "impl", "vision", "vision_config", "naconmax", "njmax")


class ControlEnvironment(PhysicsEnvironment):
    def as_pixels(self, size: int) -> Pixels:
        camera, spec = Camera(self.env.mj_model, size), jax.ShapeDtypeStruct((size, size, 3), np.uint8)

        def draw(state: Any, size: int) -> Array:
            pose = state.data.qpos, state.data.mocap_pos, state.data.mocap_quat
            return jax.pure_callback(camera.picture, spec, *pose, vmap_method="sequential")

        self.draw = draw
        return Pixels(self, size)


def make_registered(name: str, options: Mapping[str, Any], time_limit: int | None) -> PhysicsEnvironment:
    """The options are those of the task's own config."""
    require_extra("mujoco_playground", "playground", f"env.name: playground/{name}")
    with quietly():
        from mujoco_playground import dm_control_suite as suite

    known = known_environment(name, suite.ALL_ENVS, "Playground's control suite")
    config = suite.get_default_config(known)
    own = {key: Option(type(value), value) for key, value in config.items() if key not in _NOT_OPTIONS}
    overrides = check_options(options, own) | {"impl": "jax"}
    # Playground 0.2.0 compares mujoco's version with "3.3.0" as text, and so takes 3.10 and later for older.
    with mock.patch("mujoco.__version__", "3.9.0"):
        env = call_factory(suite.load, {"env_name": known, "config_overrides": overrides})
    low, high = np.transpose(env.mj_model.actuator_ctrlrange)
    adapted = ControlEnvironment(env, "env._mjx_model", Box(low, high, (env.action_size,)), config.episode_length)
    adapted.known_options = own
    return adapted
