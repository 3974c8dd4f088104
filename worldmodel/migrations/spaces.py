"""The first release's reading of environments and datasets, for the runs whose parameters fit no other.

It ignored masks and gymnax's wrappers, read text as numbers, took integer actions for reals, counted a JAX
environment's discrete values from 0, sorted a Minari dataset's entries by name, and knew fewer names of columns.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from environments.contract import Box, Discrete, Flattened, Other, as_space
from environments.spaces.actions import Actions
from environments.spaces.nesting import as_box, count_of, leaves, nested, side_by_side
from environments.spaces.observations import has_goals
from worldmodel.errors import InputError

if TYPE_CHECKING:
    from worldmodel.datasets.recording import Recording
    from worldmodel.datasets.source import Source

FIRST_SPACES = "spaces of the first release"  # the value of a config's `migrated`
FORMERLY = "formerly "  # begins any other, which only names a point of a sweep over an option that has gone

_LATER_COLUMNS = ("time_out", "timelimit.truncated", "episode_start", "action_mask", "next_action_mask")
_COLLECTED_COLUMNS = {"observations", "actions", "rewards", "next_observations", "terminals", "timeouts"}


def migrated_environment(env: Any, migrated: str | None) -> Any:
    """The environment, as a run whose config says `migrated` has learned it."""
    if not _is_first(migrated):
        return env
    if hasattr(env, "factory"):
        return _python_environment(env)
    if getattr(env, "wrappers", None) and hasattr(env, "params"):  # gymnax's: `step_env` goes past them
        env = type(env)(_Proxy(env.env), env.params)
    observations, actions = (
        Discrete(space.n) if isinstance(space, Discrete) else space
        for space in map(as_space, (env.observation_space, env.action_space))
    )
    return _Proxy(env, observation_space=observations, action_space=_as_reals(actions), has_masks=False)


def migrated_source(source: Source, migrated: str | None) -> Source:
    """A dataset's file, as a run whose config says `migrated` has learned it."""
    if not _is_first(migrated) or source.table:
        return source
    columns = {name: x for name, x in source.columns.items() if _singular(name) not in _LATER_COLUMNS}
    source = replace(source, columns=columns, action_space=_action_space(source))
    if source.format != "Minari":
        return source
    if isinstance(space := source.observation_space, dict | tuple) and not has_goals(space):
        parts = side_by_side((x for x in leaves(space) if not isinstance(x[1], Other)), count_of)
        parts.sort(key=lambda part: list(map(str, part.path)))
        order = np.concatenate([np.arange(part.place.start, part.place.stop) for part in parts])
        for name in ("observations", "next_observations"):
            columns[name] = columns[name]._replace(read=partial(_reordered, columns[name].read, order))
    return replace(source, observation_space=None)


def migrated_actions(values: np.ndarray, recording: Recording, actions: Actions, notes: list[str]) -> np.ndarray:
    """A recording's actions in the environment's own units.

    The first `collect` stated no spaces, and wrote the agent's actions, in int32 or float32. Today's writes int64.
    """
    if actions.are_plain or recording.action_space is not None:
        return values
    own = actions.own
    is_collected = recording.format == "NPZ" and set(recording.names.values()) == _COLLECTED_COLUMNS
    if isinstance(own, Box) and is_collected and values.dtype == np.float32 and (values % 1).any():
        notes.append("its actions are cut to whole numbers, as the environment was given them")
        return np.trunc(values)
    if not isinstance(own, Discrete) or Actions(Discrete(own.n)).are_outside(values).any():
        return values
    if actions.are_outside(values).any() or (is_collected and values.dtype == np.int32):
        notes.append(f"its actions are taken to count from 0, where the environment's count from {own.start}")
        return values.astype(int) + own.start
    return values


class _Proxy:
    """An object, with some attributes replaced."""

    def __init__(self, original: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_original"], name)


def _is_first(migrated: str | None) -> bool:
    if migrated and migrated != FIRST_SPACES and not migrated.startswith(FORMERLY):
        raise InputError(f"migrated: is written when a stored run is opened, and cannot be {migrated!r}; leave it out")
    return migrated == FIRST_SPACES


def _python_environment(env: Any) -> Any:
    if _dtype_of(env.action_space).kind != "f" or _dtype_of(env.observation_space) in (bool, np.uint8):
        env = env.made_by(partial(_casting, env.factory))
    env.has_masks = False
    env.observation_space = nested(env.observation_space, lambda _, x: Flattened(x.own) if isinstance(x, Other) else x)
    return env


def _casting(factory: Any, **options: Any) -> Any:
    """A copy that cuts real actions, and observations, to the dtypes of its spaces."""
    from gymnasium import spaces, wrappers

    env = factory(**options)
    observations, actions = env.observation_space, env.action_space
    if isinstance(observations, spaces.Box):
        env = wrappers.TransformObservation(env, lambda x: np.asarray(x).astype(observations.dtype), observations)
    if isinstance(actions, spaces.Box):
        reals = spaces.Box(actions.low.astype(np.float32), actions.high.astype(np.float32))
        env = wrappers.TransformAction(env, lambda x: x.astype(actions.dtype), reals)
    return env


def _dtype_of(space: Any) -> np.dtype:
    return np.dtype(space.dtype if isinstance(space, Box) else np.float32)


def _as_reals(space: Any) -> Any:
    return space if _dtype_of(space).kind == "f" else Box(space.low, space.high, space.shape)


def _action_space(source: Source) -> Any:
    """The stated one, if that is plain. Real actions with none had symmetric bounds."""
    stated = source.action_space
    if isinstance(stated, Discrete) and not stated.start:
        return stated
    if isinstance(stated, Box) and np.isfinite(as_box(stated).high - as_box(stated).low).all():
        return _as_reals(stated)
    for values in (x.read() for name, x in source.columns.items() if _singular(name) in ("action", "act")):
        if values[0].size > 1 or (values < 0).any() or (values % 1).any():
            bound = max(float(np.abs(values.astype(np.float32)).max()), 1.0)
            return stated if isinstance(stated, dict) else Box(-bound, bound, values.shape[1:] or (1,))
    return None


def _singular(column: str) -> str:
    return column.lower().rpartition("/")[2].removesuffix("s")


def _reordered(read: Any, order: np.ndarray) -> np.ndarray:
    return read()[:, order]
