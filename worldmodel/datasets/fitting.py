"""From a recording to the transitions that an agent trains on."""

from typing import Any, NamedTuple

import numpy as np

from environments.contract import Box, Discrete, MultiDiscrete
from environments.spaces.nesting import Misfit, Part, count_of, leaves, name_of, side_by_side
from environments.spaces.observations import Observations
from environments.spaces.spaces import Spaces, stored_space
from worldmodel.datasets.columns import first_row_where
from worldmodel.datasets.journal import FORMAT_NAME
from worldmodel.datasets.recording import Recording, steps_into_episode
from worldmodel.errors import InputError
from worldmodel.migrations.spaces import migrated_actions

ROUNDING = 1e-3  # of the bounds' width: an action further outside than this was not rounded there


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
    action_mask: np.ndarray | None = None  # where the agent is told which actions are legal
    next_action_mask: np.ndarray | None = None


def transitions_of(
    recording: Recording, spaces: Spaces, notes: list[str] | None = None, bounded: bool = True
) -> Transitions:
    """The rows. Where no next observation is stored, a timeout's last row is dropped, and a terminal one repeats.

    What has to be guessed is added to the `notes`. Unless they are `bounded`, continuous actions may be any.
    """
    ends, terminated, notes = recording.ends | recording.jumps, recording.terminals, [] if notes is None else notes
    obs, action = _observations(recording, "observations", spaces), _actions(recording, spaces, notes, bounded)
    next_obs = None if recording.next_observations is None else _observations(recording, "next_observations", spaces)
    if spaces.frames and obs.shape[1:] != spaces.frames.shape:
        obs = spaces.frames.of_episodes(obs, steps_into_episode(ends))
        next_obs = None if next_obs is None else spaces.frames.pushed(obs, next_obs)
    next_action = np.roll(action, -1, axis=0)
    next_action[ends] = 0
    kept: Any = slice(None)
    truncated = ends & ~terminated
    if next_obs is None:
        kept = np.flatnonzero(~truncated)
        if not len(kept):
            raise InputError("every episode is a single row with no next observation, so there is no transition")
        next_obs, truncated = obs[kept + ~ends[kept]], np.roll(truncated, -1) & ~ends
    columns = (obs := obs[kept]), action[kept], recording.rewards[kept], next_obs, terminated[kept], truncated[kept]
    return Transitions(
        *columns, next_action[kept], ~ends[kept], kept, *_masks(recording, spaces, obs, next_obs, kept, notes)
    )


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


def _observations(recording: Recording, column: str, spaces: Spaces) -> np.ndarray:
    values, name, wanted = getattr(recording, column), recording.names[column], spaces.observations
    stated = recording.observation_space
    one_hot = recording.format in ("NPZ", FORMAT_NAME)  # as we write discrete entries; Minari has each as its number
    try:
        if stated is None or isinstance(stated, Box):
            values = values if (encoded := wanted.from_numbers(values)) is None else encoded
        elif not isinstance(wanted.space, Box):
            values = _by_name(values, Observations(stated), one_hot, wanted)
        elif values[0].size != wanted.size:  # the environment flattens what was recorded
            values = _by_name(values, Observations(stated), one_hot, Observations(stated))
    except Misfit as misfit:
        raise InputError(f"{name} holds an observation {misfit}") from None
    is_stack = spaces.frames and values.shape[1:] == spaces.frames.shape
    values = values if is_stack else _shaped(values, name, wanted.shape, "observations")
    dtype = wanted.dtype
    if dtype != np.float32 and (row := first_row_where(values, lambda x: x.astype(dtype) != x)) is not None:
        raise InputError(f"{name} has a value in row {row} that the environment's {dtype} observations cannot")
    return values.astype(dtype, copy=False)


def _by_name(values: np.ndarray, stated: Observations, one_hot: bool, wanted: Observations) -> np.ndarray:
    """[N, O], with each entry where the environment has it."""
    parts = stated.parts if one_hot else side_by_side((part[:2] for part in stated.parts), count_of)
    pieces = []
    for part, (own, piece) in zip(wanted.parts, _pieces(values, parts, wanted.parts, "observations"), strict=True):
        is_encoded = one_hot and isinstance(own.space, Discrete | MultiDiscrete)
        if isinstance(part.space, Discrete | MultiDiscrete) and not is_encoded:
            piece = Observations({name_of(part.path): part.space}).encode(
                {name_of(part.path): piece}, np, (len(piece),)
            )
        if piece.shape[1] != part.size or (is_encoded and _values_of(own) != _values_of(part)):
            raise Misfit(f"whose {name_of(part.path)} is {own.space}, where the environment's is {part.space}")
        pieces.append(piece)
    return np.concatenate(pieces, axis=1, dtype=np.float32)


def _values_of(part: Part) -> list[Any]:
    return [stored_space(part.space).get(key) for key in ("n", "nvec", "start")]


def _pieces(values: np.ndarray, stated: list[Part], wanted: list[Part], what: str) -> list[tuple[Part, np.ndarray]]:
    """For each wanted part, the stated one of its name, and its columns."""
    rows, known = values.reshape(len(values), -1), {_key(part): part for part in stated}
    if rows.shape[1] != stated[-1].place.stop:
        raise InputError(f"its {what} have {rows.shape[1]} numbers, where its stated space has {stated[-1].place.stop}")
    if missing := [name_of(part.path) for part in wanted if _key(part) not in known]:
        has = ", ".join(name_of(part.path) for part in stated)
        raise InputError(f"its {what} have no entry {missing[0]}, which the environment's have (its entries: {has})")
    return [(own, rows[:, own.place]) for own in (known[_key(part)] for part in wanted)]


def _key(part: Part) -> tuple[str, ...]:
    """HDF5 names a tuple's entries `_index_0` and so on."""
    return tuple(str(key).removeprefix("_index_") for key in part.path)


def _actions(recording: Recording, spaces: Spaces, notes: list[str], bounded: bool) -> np.ndarray:
    values, name, actions = recording.actions, recording.names["actions"], spaces.actions
    if isinstance(stated := recording.action_space, dict) and isinstance(actions.own, dict):
        pieces = _pieces(values, side_by_side(leaves(stated), count_of), actions.parts, "actions")
        values = np.concatenate([piece for _, piece in pieces], axis=1)
    is_discrete = isinstance(actions.own, Discrete)
    values = _shaped(values, name, actions.shape, "discrete actions" if is_discrete else "actions")
    values = migrated_actions(values, recording, actions, notes)
    if not (bounded or actions.counts):
        return actions.from_numbers(values)
    if (row := first_row_where(values, lambda x: actions.are_outside(x, ROUNDING))) is not None:
        is_whole = actions.whole.all()
        low, high = (np.squeeze(x.astype(int if is_whole else np.float32)) for x in (actions.low, actions.high))
        where = "but the environment's are" if is_whole else "outside the environment's bounds,"
        value = f"{values[row]:g}" if is_discrete else values[row]
        raise InputError(f"{name} is {value} in row {row}, {where} {low} to {high}")
    if not actions.whole.all():
        low, high = (x.reshape(actions.shape).astype(np.float32) for x in (actions.low, actions.high))
        values = np.clip(values, low, high, dtype=np.float32)
    return actions.from_numbers(values)


def _masks(
    recording: Recording, spaces: Spaces, obs: np.ndarray, next_obs: np.ndarray, kept: Any, notes: list[str]
) -> list[np.ndarray]:
    """[M, A] before and after each kept row, with nothing set where it is unknown; or none, if the agent gets none."""
    masks, space, rows = spaces.masks, spaces.actions.space, len(recording.ends)
    if masks is None or not isinstance(space, Discrete):
        return []
    if masks.place:
        return [masks.of_agent(masks.in_observations(spaces.newest_frame(x))) for x in (obs, next_obs)]
    if recording.action_masks is None:
        notes.append("it has no column action_masks, so every action counts as legal in its rows")
        return [np.zeros((len(obs), space.n), bool)] * 2
    try:
        before = masks.read(recording.action_masks, np, (rows,))
        after = np.roll(before, -1, axis=0) & ~recording.ends[:, None]
        after = after if recording.next_action_masks is None else masks.read(recording.next_action_masks, np, (rows,))
    except Misfit as misfit:
        raise InputError(f"{recording.names['action_masks']} holds a mask {misfit}") from None
    return [masks.of_agent(x[kept]) for x in (before, after)]
