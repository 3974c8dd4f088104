"""The spaces of a dataset that has no task: those that its file states, or else that its values suggest."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np

from environments.contract import Box, BoxWithSwitches, Discrete, EnvError, MultiBinary
from environments.spaces.actions import Actions
from environments.spaces.masks import find_masks
from environments.spaces.nesting import Misfit
from environments.spaces.spaces import Spaces
from worldmodel.datasets.columns import first_row_where
from worldmodel.datasets.recording import Recording
from worldmodel.errors import InputError, as_input_errors

MAX_INFERRED_ACTIONS = 100_000


def inferred_spaces(
    recording: Recording, discrete: bool | None = None, low: Any = None, high: Any = None
) -> tuple[Spaces, list[str]]:
    """With a note on each guess. `discrete` is what the agent needs, if it cares. Bounds may be given."""
    observations, actions, notes = recording.observation_space, recording.action_space, list[str]()
    if recording.table:
        observations = dict.fromkeys(recording.table.labels, Box(-np.inf, np.inf, ()))
    elif observations is None or isinstance(observations, Box):
        observations = Box(-np.inf, np.inf, recording.observations.shape[1:], recording.observations.dtype)
    if recording.table and recording.table.are_immediate:
        actions = _with_inputs(recording, low, high, notes)
    elif low or high:
        actions = _real_actions(recording, low, high, notes)
    elif actions is None or not _is_usable(actions):
        actions = _whole_actions(recording, discrete, notes) or _real_actions(recording, low, high, notes)
    example = None if recording.action_masks is None else recording.action_masks[0]
    with as_input_errors():
        spaces = Spaces.of(observations, actions, discrete)
        with contextlib.suppress(Misfit):
            spaces = replace(spaces, masks=find_masks(spaces.actions, spaces.observations, example))
    return spaces, notes


def _with_inputs(recording: Recording, low: Any, high: Any, notes: list[str]) -> Box:
    """A table's actions, and then its inputs, which have the range that they had."""
    assert recording.table
    chosen, inputs = np.split(recording.actions, [len(recording.table.levels)], axis=1)
    own = _real_actions(replace(recording, actions=chosen), low, high, notes)
    least = inputs.min(axis=0).astype(np.float32)
    low, high = np.append(own.low, least), np.append(own.high, _above(least, inputs.max(axis=0).astype(np.float32)))
    if isinstance(own, BoxWithSwitches):
        return BoxWithSwitches(low, high, low.shape, switches=own.switches + (False,) * len(least))
    return Box(low, high, low.shape)


def _above(least: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Upper bounds, by which a column that never changes stays so."""
    return np.maximum(most, least + 1e-5 * np.maximum(np.abs(least), 1e-3))


def _is_usable(space: Any) -> bool:
    try:
        return bool(Actions(space))
    except EnvError:  # it has no bounds
        return False


def _whole_actions(recording: Recording, discrete: bool | None, notes: list[str]) -> Any:
    """In a table, whole numbers are usually amounts, such as a valve's per cent; so only switches count there."""
    actions, largest = recording.actions, 1 if recording.table and not discrete else MAX_INFERRED_ACTIONS
    if first_row_where(actions, lambda x: (x < 0) | (1.0 * x > largest) | (x % 1 != 0)) is not None:
        return None
    if recording.table and not discrete and not recording.table.are_all_switches:  # also in rows that are held out
        return None
    if actions[0].size == 1 and not (recording.table and discrete is False):
        count = max(int(actions.max()) + 1, 2 if recording.table and recording.table.switches[0] else 1)
        notes.append(f"with no environment, the actions are taken to be {count} discrete ones")
        return Discrete(count)
    if recording.table and actions.max() == 1:
        notes.append("with no environment, the actions are taken to be switches, each 0 or 1")
        return MultiBinary(actions.shape[1])
    return None


def _real_actions(recording: Recording, low: Any, high: Any, notes: list[str]) -> Box:
    """Where they have both signs, and are no table's, they are most likely a simulator's, with symmetric bounds."""
    shape, rows = recording.actions.shape[1:] or (1,), recording.actions.reshape(len(recording.actions), -1)
    least, most = rows.min(axis=0).astype(np.float32), rows.max(axis=0).astype(np.float32)
    if not (low or high or recording.table) and least.min() < 0 < most.max():
        bound = max(float(np.abs(rows).max()), 1.0)
        notes.append(f"with no environment, the actions are taken to be continuous, within ±{bound:.4g}")
        return Box(-bound, bound, shape)
    for name, given in (("action_low", low), ("action_high", high)):
        if given and len(given) not in (1, rows.shape[1]):
            raise InputError(f"dataset.{name} has {len(given)} bounds for {rows.shape[1]} actions")
    least, most = (
        np.resize(given, own.shape).astype(np.float32) if given else own for given, own in ((low, least), (high, most))
    )
    switches = _switches(recording, least, most, low, high)
    least, most = np.where(switches, 0, least), np.where(switches, 1, most)
    if low and high and (least >= most).any():
        raise InputError("dataset.action_low must be below dataset.action_high")
    if (outside := (rows < least[None]) | (rows > most[None])).any():
        raise InputError(f"it holds an action of {rows[outside][0]:g}, outside dataset.action_low and action_high")
    most = _above(least, most)
    if not (low and high):
        ranges = ["0 or 1" if x else f"{a:.4g} to {b:.4g}" for x, a, b in zip(switches[:8], least, most, strict=False)]
        notes.append(f"with no environment, the actions are taken to lie within the data's {', '.join(ranges)}")
    if switches.any():
        return BoxWithSwitches(least, most, shape, switches=tuple(switches.tolist()))
    return Box(least.reshape(shape), most.reshape(shape), shape)


def _switches(recording: Recording, least: np.ndarray, most: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """Another bound makes a switch a real; but one bound for all is meant for the reals, if there are any."""
    switches = np.array(recording.table.switches if recording.table else [False] * len(least))
    if switches.all() and (low or high):
        return ~switches
    is_freed = ((least != 0) & (len(low or ()) > 1)) | ((most != 1) & (len(high or ()) > 1))
    return switches & ~is_freed
