"""The spaces that a dataset is fitted to: a task's, or for want of one, those that the file states or suggests."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from environments.contract import Box, BoxWithSwitches, Discrete, EnvError, MultiBinary
from environments.spaces.actions import Actions
from environments.spaces.frames import Frames
from environments.spaces.masks import Masks, find_masks
from environments.spaces.nesting import Misfit
from environments.spaces.observations import Observations
from environments.spaces.stored import space_from, stored_observations, stored_space
from worldmodel.datasets.columns import first_row_where
from worldmodel.datasets.recording import Recording
from worldmodel.errors import InputError, as_input_errors

MAX_INFERRED_ACTIONS = 100_000


@dataclass(frozen=True)
class Spaces:
    observations: Observations
    obs_dtype: str
    actions: Actions
    masks: Masks | None = None
    frames: Frames | None = None
    legacy: bool = False

    @staticmethod
    def plain(shape: tuple[int, ...], dtype: str, actions: Box | Discrete) -> "Spaces":
        return Spaces(
            Observations(Box(-np.inf, np.inf, shape, dtype)), dtype, Actions(actions, rounds=False), legacy=True
        )

    def stored(self) -> dict[str, Any]:
        return {"observations": stored_observations(self.observations), "actions": stored_space(self.actions.own)}


def inferred_spaces(
    recording: Recording, discrete: bool | None = None, legacy: bool = False, low: Any = None, high: Any = None
) -> tuple[Spaces, list[str]]:
    """With a note on each guess. `discrete` is what the agent needs, if it cares. Bounds may be given."""
    obs, (stated, stated_actions, _), notes = recording.observations, recording.spaces, list[str]()
    if recording.table:
        stated = dict.fromkeys(recording.table.labels, Box(-np.inf, np.inf, ()))
    elif stated is None or isinstance(stated, Box):
        stated = Box(-np.inf, np.inf, obs.shape[1:], obs.dtype)
    if legacy and isinstance(stated_actions, Discrete) and stated_actions.start:
        stated_actions = None
    own: Any = stated_actions
    if low or high or not _is_usable(stated_actions, legacy):
        own = None if low or high else _whole_actions(recording, discrete, notes)
        own = own or _real_actions(recording, legacy, low, high, notes)
    with as_input_errors():
        observations, actions, masks = Observations(stated), Actions(own, discrete, not legacy), None
        with contextlib.suppress(Misfit):
            example = None if recording.action_masks is None else recording.action_masks[0]
            masks = None if legacy else find_masks(actions, observations, example)
    return Spaces(observations, observations.dtype.name, actions, masks, legacy=legacy), notes


def described(spaces: Spaces) -> dict[str, Any]:
    """In built-in types, for the results: what the agent saw, and in `own`, the data's own. See `spaces_of`."""
    space, shape = spaces.actions.space, (spaces.frames or spaces.observations).shape
    actions: Any = (
        space.n
        if isinstance(space, Discrete)
        else [np.broadcast_to(np.asarray(bound, np.float32), space.shape).tolist() for bound in (space.low, space.high)]
    )
    found = {"obs_shape": list(shape), "obs_dtype": spaces.obs_dtype, "actions": actions}
    own = spaces.stored() | {"mask": spaces.masks and spaces.masks.shape}
    return found if spaces.legacy else found | {"own": json.dumps(own)}  # a text, as JSON proper has no infinity


def spaces_of(description: dict[str, Any]) -> Spaces:
    """Those of a run with no environment, which has no stack of frames either."""
    shown, shape, dtype = description["actions"], tuple(description["obs_shape"]), description["obs_dtype"]
    if "own" not in description:
        bounds = np.array(shown, np.float32)
        return Spaces.plain(
            shape, dtype, Discrete(shown) if isinstance(shown, int) else Box(bounds[0], bounds[1], bounds.shape[1:])
        )
    own = json.loads(description["own"])
    observations, actions = (
        Observations(space_from(own["observations"])),
        Actions(space_from(own["actions"]), isinstance(shown, int)),
    )
    return Spaces(
        observations, dtype, actions, find_masks(actions, observations, np.zeros(own["mask"])) if own["mask"] else None
    )


def _is_usable(space: Any, legacy: bool) -> bool:
    try:
        return space is not None and bool(Actions(space)) and (not legacy or isinstance(space, Box | Discrete))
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


def _real_actions(recording: Recording, legacy: bool, low: Any, high: Any, notes: list[str]) -> Box:
    """Where they have both signs, and are no table's, they are most likely a simulator's, with symmetric bounds."""
    shape, rows = recording.actions.shape[1:] or (1,), recording.actions.reshape(len(recording.actions), -1)
    least, most = rows.min(axis=0).astype(np.float32), rows.max(axis=0).astype(np.float32)
    if not (low or high or recording.table) and (legacy or least.min() < 0 < most.max()):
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
    most = np.maximum(most, least + 1e-5 * np.maximum(np.abs(least), 1e-3))  # one that never changes stays so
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
