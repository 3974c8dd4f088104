"""MuJoCo Playground's ports of the DeepMind Control Suite, observed through their states."""

from collections.abc import Mapping
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax import Array

from environments.adapters.camera import Camera
from environments.adapters.physics import PhysicsEnvironment, quietly
from environments.contract import Box, EnvError
from environments.names import match_name, missing_extra, suggest
from environments.options import Option, check_options
from environments.pixels import Pixels
from environments.registry import call_factory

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
    if problem := missing_extra("mujoco_playground", "playground", f"env.name: playground/{name}"):
        raise EnvError(problem)
    with quietly():
        from mujoco_playground import dm_control_suite as suite

    known = match_name(name, suite.ALL_ENVS)
    if known is None:
        raise EnvError(f"env.name: Playground's control suite has no {name!r}; {suggest(name, suite.ALL_ENVS)}")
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
