"""From a recording to the transitions that an agent trains on."""

from typing import Any, NamedTuple

import numpy as np

from environments import Box, Discrete
from worldmodel.datasets.columns import first_row_where
from worldmodel.datasets.recording import Recording
from worldmodel.errors import InputError

MAX_INFERRED_ACTIONS = 100_000
ROUNDING = 1e-3  # of the bounds' width: an action further outside than this was not rounded there


class Spaces(NamedTuple):
    obs_shape: tuple[int, ...]
    obs_dtype: str
    actions: Box | Discrete


class Transitions(NamedTuple):
    """[M, ...] each, in the task's shapes and dtypes."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    next_action: np.ndarray  # zero where `has_next_action` is false
    has_next_action: np.ndarray
    kept: Any  # indexes the recording's rows


def inferred_spaces(recording: Recording) -> tuple[Spaces, list[str]]:
    """The spaces that the data suggests, for want of an environment; and a note on each guess."""
    obs, actions, space, notes = recording.observations, recording.actions, recording.action_space, []
    counts = first_row_where(actions, lambda x: (x < 0) | (1.0 * x > MAX_INFERRED_ACTIONS) | (x % 1 != 0)) is None
    if space is None and counts and actions[0].size == 1:
        space = Discrete(int(actions.max()) + 1)
        notes.append(f"with no environment, the actions are taken to be {space.n} discrete ones")
    elif space is None:
        bound = max(float(np.abs(actions).max()), 1.0)
        space = Box(-bound, bound, actions.shape[1:] or (1,))
        notes.append(f"with no environment, the actions are taken to be continuous, within ±{bound:.4g}")
    return Spaces(obs.shape[1:], obs.dtype.name if obs.dtype in (bool, np.uint8) else "float32", space), notes


def transitions_of(recording: Recording, spaces: Spaces) -> Transitions:
    """The rows. Where no next observation is stored, a timeout's last row is dropped, and a terminal one repeats."""
    names, ends, terminated = recording.names, recording.ends, recording.terminals
    obs = _observations(recording.observations, names["observations"], spaces)
    action = _actions(recording.actions, names["actions"], spaces.actions)
    next_action = np.roll(action, -1, axis=0)
    next_action[ends] = 0
    kept: Any = slice(None)
    truncated = ends & ~terminated
    if recording.next_observations is not None:
        next_obs = _observations(recording.next_observations, names["next_observations"], spaces)
    else:
        kept = np.flatnonzero(~truncated)
        if not len(kept):
            raise InputError("every episode is a single row with no next observation, so there is no transition")
        next_obs, truncated = obs[kept + ~ends[kept]], np.roll(truncated, -1) & ~ends
    columns = obs[kept], action[kept], recording.rewards[kept], next_obs, terminated[kept], truncated[kept]
    return Transitions(*columns, next_action[kept], ~ends[kept], kept)


def returns_to_go(
    recording: Recording, gamma: float, scale: float, shift: float, failure_reward: float | None
) -> np.ndarray:
    """[N], of the scaled and shifted rewards. An episode of nothing but `failure_reward` is taken to fail for ever."""
    from scipy.signal import lfilter

    # One pass over all episodes at once; what that lets in from the later ones is then taken off again.
    rewards, lengths = scale * recording.rewards.astype(np.float64) + shift, recording.lengths
    running = lfilter([1], [1, -gamma], rewards[::-1])[::-1]
    following = np.repeat(recording.starts + lengths, lengths)
    returns = running - gamma ** (following - np.arange(len(rewards))) * np.append(running, 0)[following]
    if failure_reward is not None:
        failed = np.logical_and.reduceat(recording.rewards == np.float32(failure_reward), recording.starts)
        returns[np.repeat(failed, lengths)] = (scale * failure_reward + shift) / max(1 - gamma, 1e-30)
    return returns.astype(np.float32)


def _shaped(values: np.ndarray, name: str, shape: tuple[int, ...], what: str) -> np.ndarray:
    if [size for size in values.shape[1:] if size != 1] != [size for size in shape if size != 1]:
        raise InputError(
            f"{name} has shape {list(values.shape[1:])} from row 0 on, but the environment's {what} have {list(shape)}"
        )
    return values.reshape(-1, *shape)


def _observations(values: np.ndarray, name: str, spaces: Spaces) -> np.ndarray:
    values = _shaped(values, name, spaces.obs_shape, "observations")
    if (
        spaces.obs_dtype != "float32"
        and (row := first_row_where(values, lambda x: x.astype(spaces.obs_dtype) != x)) is not None
    ):
        raise InputError(
            f"{name} has a value in row {row} that the environment's {spaces.obs_dtype} observations cannot"
        )
    return values.astype(spaces.obs_dtype, copy=False)


def _actions(values: np.ndarray, name: str, space: Box | Discrete) -> np.ndarray:
    if isinstance(space, Discrete):
        values = _shaped(values, name, (), "discrete actions")
        if (row := first_row_where(values, lambda x: (x < 0) | (x >= space.n) | (x % 1 != 0))) is not None:
            raise InputError(f"{name} is {values[row]:g} in row {row}, but the environment's are 0 to {space.n - 1}")
        return values.astype(np.int32, copy=False)
    values = _shaped(values, name, space.shape, "actions")
    low, high = (np.asarray(bound, np.float32) for bound in (space.low, space.high))
    slack = ROUNDING * (high - low)
    if (row := first_row_where(values, lambda x: (x < low - slack) | (x > high + slack))) is not None:
        raise InputError(f"{name} is {values[row]} in row {row}, outside the environment's bounds, {low} to {high}")
    return np.clip(values, low, high, dtype=np.float32)
