"""The spaces that a dataset is fitted to: a task's, or for want of one, those that the file states or suggests."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from environments.contract import Box, Discrete, EnvError
from environments.spaces.actions import Actions
from environments.spaces.frames import Frames
from environments.spaces.masks import Masks, find_masks
from environments.spaces.nesting import Misfit
from environments.spaces.observations import Observations
from environments.spaces.stored import space_from, stored_observations, stored_space
from worldmodel.datasets.columns import first_row_where
from worldmodel.datasets.recording import Recording
from worldmodel.errors import as_input_errors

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
    recording: Recording, discrete: bool | None = None, legacy: bool = False
) -> tuple[Spaces, list[str]]:
    """With a note on each guess. `discrete` is what the agent needs, if it cares."""
    obs, (stated, stated_actions, _), notes = recording.observations, recording.spaces, list[str]()
    if stated is None or isinstance(stated, Box):
        stated = Box(-np.inf, np.inf, obs.shape[1:], obs.dtype)
    if legacy and isinstance(stated_actions, Discrete) and stated_actions.start:
        stated_actions = None
    own: Any = stated_actions if _is_usable(stated_actions, legacy) else _suggested_actions(recording.actions, notes)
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


def _suggested_actions(actions: np.ndarray, notes: list[str]) -> Any:
    counts = first_row_where(actions, lambda x: (x < 0) | (1.0 * x > MAX_INFERRED_ACTIONS) | (x % 1 != 0)) is None
    if counts and actions[0].size == 1:
        notes.append(f"with no environment, the actions are taken to be {int(actions.max()) + 1} discrete ones")
        return Discrete(int(actions.max()) + 1)
    bound = max(float(np.abs(actions).max()), 1.0)
    notes.append(f"with no environment, the actions are taken to be continuous, within ±{bound:.4g}")
    return Box(-bound, bound, actions.shape[1:] or (1,))
