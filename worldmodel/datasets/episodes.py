"""Files that keep each episode apart, or that mark them other than with a flag in each row."""

from dataclasses import replace
from typing import Any

import numpy as np

from worldmodel.datasets.columns import matched
from worldmodel.datasets.source import Column, Source, in_memory, joined, last_rows, rows_of
from worldmodel.errors import InputError

BEFORE, AFTER, ALL = slice(-1), slice(1, None), slice(None)
_OF_STEPS = {"is_first", "is_last", "is_terminal", "discount"}  # of a layout with a row for each observation


def check_episodes(columns: dict[str, list[Column]], extra_observations: int) -> list[int]:
    """Their lengths, once the columns of each agree."""
    lengths = [column.shape[0] if column.shape else 0 for column in columns["rewards"]]
    for name, parts in columns.items():
        for number, (part, length) in enumerate(zip(parts, lengths, strict=True)):
            expected = (length + extra_observations * (name == "observations"), *parts[0].shape[1:])
            if part.shape != expected or not length:
                raise InputError(f"{name} of episode {number} has shape {list(part.shape)}, not {list(expected)}")
    return lengths


def from_episodes(kind: str, episodes: dict[str, dict[str, Column]]) -> Source:
    """Each episode's columns, under its name. It may hold one more observation than actions."""
    names = matched(first := next(iter(episodes.values())))
    if "observations" not in names and "image" in first:
        names["observations"] = "image"
    names = {ours: ours for ours in ("observations", "actions", "rewards")} | names
    names |= {own: own for own in sorted(_OF_STEPS) if own in first}
    for label, episode in episodes.items():
        if missing := [own for own in names.values() if own not in episode]:
            raise InputError(f"{label} has no column {missing[0]} (its columns: {', '.join(list(episode)[:20])})")
    parts = {ours: [episode[own] for episode in episodes.values()] for ours, own in names.items()}
    # A flag may be one for the whole episode.
    whole = {ours: parts.pop(ours) for ours in ("terminals", "timeouts") if ours in parts and not parts[ours][0].shape}
    masks = parts.pop("action_masks", None)
    extra = int(parts["observations"][0].shape[:1] > parts["rewards"][0].shape[:1])
    lengths, source = check_episodes(parts, extra), Source(kind, {})
    rows = dict.fromkeys(parts, ALL)
    if (
        not extra
        and "next_observations" not in parts
        and _OF_STEPS & set(parts)
        and (found := _step_rows(parts, source))
    ):
        rows, extra, lengths = found, 1, [length - 1 for length in lengths]
    columns = {ours: joined(each, rows[ours]) for ours, each in parts.items()}
    if extra:
        columns |= before_and_after("observations", parts["observations"])
    if masks and all(x.shape[:1] == (n + 1,) for x, n in zip(masks, lengths, strict=True)):
        columns |= before_and_after("action_masks", masks)
    elif masks:
        columns["action_masks"] = joined(masks)
    if "is_terminal" in columns:
        columns.setdefault("terminals", columns["is_terminal"])
    elif "discount" in columns and extra and not {"terminals", "dones"} & set(columns):
        columns["terminals"] = in_memory(columns["discount"].read() == 0)
    columns |= {ours: last_rows(lengths, [bool(x.read()) for x in each]) for ours, each in whole.items()}
    columns["episode_terminals"] = last_rows(lengths)
    # By the file's own names, for messages.
    source.columns = {names.get(ours, ours) if ours != "observations" else ours: x for ours, x in columns.items()}
    return source


def before_and_after(name: str, parts: list[Column]) -> dict[str, Column]:
    """From episodes that have a row for each observation, the last included."""
    return {name: joined(parts, BEFORE), f"next_{name}": joined(parts, AFTER)}


def with_indices(source: Source) -> Source:
    """Where `indices` holds the rows at which to split, as imitation's files do. Any other is left as it is."""
    names, split = matched(source.columns), source.columns.get("indices")
    if (
        split is None
        or len(split.shape) != 1
        or split.dtype.kind not in "iuf"
        or not {"observations", "rewards"} <= set(names)
    ):
        return source
    columns = dict(source.columns)
    observations, rows = columns[names["observations"]], sum(columns[names["rewards"]].shape[:1])
    flags = [
        names[ours]
        for ours in ("terminals", "dones", "timeouts", "episode_terminals", "episode_starts")
        if ours in names
    ]
    if observations.shape[:1] == (rows,) and any(columns[own].shape[:1] == (rows,) for own in flags):
        return source
    starts: Any = split.read()
    if (starts % 1).any() or (np.diff(starts) <= 0).any() or ((starts < 0) | (starts > rows)).any():
        raise InputError(f"indices must be rising rows from 0 to {rows}, at which episodes begin")
    lengths = np.diff(np.union1d(starts.astype(int), [0, rows])).tolist()
    if observations.shape[:1] == (rows + len(lengths),):
        before = np.arange(rows) + np.repeat(np.arange(len(lengths)), lengths)
        columns[names["observations"]] = rows_of(observations, before)
        columns["next_observations"] = rows_of(observations, before + 1)
    columns |= {own: last_rows(lengths, columns[own].read()) for own in flags if columns[own].shape == (len(lengths),)}
    return replace(source, columns=columns | {"episode_terminals": last_rows(lengths)})


def _step_rows(parts: dict[str, list[Column]], source: Source) -> dict[str, slice] | None:
    """With a row for each observation, one action and one reward of each episode are padding. Zeros show which."""

    def are_zero(name: str, row: int) -> bool:
        return not any(part.read()[row].any() for part in parts[name])

    arrives = are_zero("actions", 0) and are_zero("rewards", 0)
    if not arrives and not {"is_first", "is_last"} & set(parts):
        return None
    reward_arrives = arrives or (are_zero("rewards", 0) and not are_zero("rewards", -1))
    source.notes.append(
        f"each row's action is taken to {'have led to' if arrives else 'follow'} its observation, "
        f"and its reward to {'come with it' if reward_arrives else 'follow it'}"
    )
    rewards = AFTER if reward_arrives else BEFORE
    return dict.fromkeys(parts, AFTER) | {
        "actions": AFTER if arrives else BEFORE,
        "rewards": rewards,
        "discount": rewards,
    }
