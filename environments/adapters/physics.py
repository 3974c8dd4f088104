"""What Brax and MuJoCo Playground share."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from environments.contract import Box, Step
from environments.options import Option


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Quieten the simulators' libraries: they warn about their dependencies, print, and broadcast implicitly.

    Their solvers also need all of float32, where a GPU's default for matrix products is TensorFloat-32.
    """
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision("highest"),
    ):
        yield


class PhysicsEnvironment:
    """One whose state carries its `obs`, `reward`, `done` and `metrics`, and whose `done` is never a time limit."""

    def __init__(self, env: Any, physics_path: str, action_space: Box, time_limit: int) -> None:
        self.env = env
        self.physics_path = physics_path
        self.action_space = action_space
        self.time_limit = time_limit
        self.known_options: dict[str, Option] = {}
        obs = jax.eval_shape(self.reset, jax.random.key(0))[1]
        self.observation_space = jax.tree.map(lambda x: Box(-np.inf, np.inf, x.shape), obs)

    def reset(self, key: Array) -> tuple[Any, Array]:
        with quietly():
            state = self.env.reset(jax.random.key_data(key))
        return state, state.obs

    def step(self, key: Array, state: Any, action: Array) -> Step:
        with quietly():
            state = self.env.step(state.replace(metrics=dict(state.metrics)), action)  # a step writes into that dict
        return Step(state, state.obs, state.reward, state.done > 0, dict(state.metrics))
