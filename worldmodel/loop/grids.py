"""Whether observations are grids of zeros and ones, or symbols, whatever type they are declared as."""

from typing import Any

import jax
import numpy as np

from environments.spaces.nesting import as_box
from environments.task import Task
from worldmodel.loop.acting import record_windows
from worldmodel.replay.samplers import as_rows
from worldmodel.runtime.signals import guarded

MOST_CELLS, MOST_ENTRIES = 1024, 16_384  # beyond which the grid model is too slow to be chosen unasked
COPIES, STEPS = 8, 32
MANY_FLAGS, FLAGS_SHARE = 256, 0.9


def is_small_grid(task: Task) -> bool:
    rows, columns, channels = task.grid_shape or (0, 0, 0)
    return min(rows, columns) > 1 and rows * columns <= MOST_CELLS and rows * columns * channels <= MOST_ENTRIES


def is_binary(obs: Any) -> bool:
    return bool(((obs == 0) | (obs == 1)).all())


def declares_0_to_1(task: Task) -> bool:
    low, high = task.observations.bounds
    return bool(np.all(low == 0) and np.all(high == 1))


def shows_binary(task: Task, seen: np.ndarray | None = None) -> bool:
    """By a little random play. A Python environment's steps may be dear, so it must declare bounds of 0 and 1."""
    if task.obs_spec.dtype == bool:
        return True
    if task.on_host and not declares_0_to_1(task):
        return False
    seen = _observations(task, 0 if task.on_host else STEPS) if seen is None else seen
    return is_binary(seen) and bool(seen.any())


def has_symbols(task: Task, seen: np.ndarray | None = None) -> bool:
    """Whether most of an observation is a grid of integers, or hundreds of flags, as one-hot symbols are.

    That is told from observations that were `seen` [N, ...], or else from the first ones of episodes.
    """
    observations = task.observations
    grids = [x for x in observations.parts if observations.whole[x.place].any() and len(as_box(x.space).shape) > 1]
    if sum(part.size for part in grids) > observations.size / 2:
        return True
    if observations.size < MANY_FLAGS:
        return False
    seen = _observations(task, 0) if seen is None else seen[: COPIES * STEPS]
    return bool(((seen == 0) | (seen == 1)).all(axis=0).mean() >= FLAGS_SHARE and (seen == 1).any())


def _observations(task: Task, steps: int) -> np.ndarray:
    """[N, ...], of random play."""
    envs, key = task.batch(1 if task.on_host else COPIES), jax.random.key(0)
    if steps:
        windows = record_windows(None, None, envs, key, steps)
        return np.concatenate([windows.obs[:, 0], as_rows(windows).next_obs])
    with guarded(task):
        state, obs = envs.whole(envs.reset)(key)
        envs.release(state)
    return np.asarray(obs)
