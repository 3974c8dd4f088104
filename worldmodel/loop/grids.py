"""Whether observations are grids of zeros and ones, whatever type they are declared as."""

from typing import Any

import jax
import numpy as np
from jax import Array

from environments.task import Task
from worldmodel.loop.acting import begin_episodes
from worldmodel.loop.playback import play
from worldmodel.runtime.failures import guarded

MOST_CELLS, MOST_ENTRIES = 1024, 16_384  # beyond which the grid model is too slow to be chosen unasked
COPIES, STEPS = 8, 32


def is_small_grid(task: Task) -> bool:
    rows, columns, channels = task.grid_shape or (0, 0, 0)
    return min(rows, columns) > 1 and rows * columns <= MOST_CELLS and rows * columns * channels <= MOST_ENTRIES


def is_binary(obs: Any) -> bool:
    return bool(((obs == 0) | (obs == 1)).all())


def shows_binary(task: Task) -> bool:
    """By a little random play. A Python environment's steps may be dear, so it must declare bounds of 0 and 1."""
    if task.obs_spec.dtype == bool:
        return True
    envs, (low, high) = task.batch(1 if task.on_host else COPIES), task.observations.bounds
    if task.on_host and (np.any(low != 0) or np.any(high != 1)):
        return False

    def observations(key: Array) -> tuple[Array, Array]:
        first = begin_episodes(None, envs, key)
        last, (rows, _, _) = play(None, None, envs, first, key, 0 if task.on_host else STEPS)
        envs.release(last.simulator)
        return first.timestep.obs, rows.next_obs

    seen = guarded(lambda: jax.device_get(jax.jit(observations)(jax.random.key(0))), task)
    return all(map(is_binary, seen)) and any(x.any() for x in seen)
