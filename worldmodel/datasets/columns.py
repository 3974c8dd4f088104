"""From a file's columns, however they are named and typed, to checked arrays."""

from collections.abc import Callable, Iterable

import numpy as np

from worldmodel.datasets.source import Column, Source
from worldmodel.errors import InputError
from worldmodel.runtime.host_memory import free_host_memory, in_words

# Each column's usual names, in lower case and without a plural s.
NAMES = {
    "observations": ("observation", "ob", "state"),
    "actions": ("action", "act"),
    "rewards": ("reward", "rew"),
    "next_observations": ("next_observation", "next_ob", "next_state", "obs_next"),
    "terminals": ("terminal", "termination", "terminated"),
    "dones": ("done",),
    "timeouts": ("timeout", "truncation", "truncated"),
    "episode_terminals": ("episode_terminal",),
}
# Further names for the first of these columns, in a file that has none of them by a usual name.
FURTHER_NAMES = {
    ("timeouts",): ("time_out", "timelimit.truncated", "infos/timelimit.truncated", "info/timelimit.truncated"),
    ("episode_starts", "timeouts", "episode_terminals"): ("episode_start",),
    ("action_masks",): ("action_mask", "infos/action_mask"),
    ("next_action_masks",): ("next_action_mask",),
}
FLAGS = ("terminals", "dones", "timeouts", "episode_terminals", "episode_starts")
MASKS = ("action_masks", "next_action_masks")
CHUNK = 1 << 22  # entries checked at a time, so that checking needs no memory to speak of


def read_columns(source: Source) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays by our names, and what the file calls each."""
    names = matched(source.columns)
    needed = ("observations", "actions")
    ends = () if {"dones", "episode_starts", "episode_terminals"} & set(names) else ("terminals",)
    if missing := [ours for ours in (*needed, *ends) if ours not in names]:
        has = ", ".join(list(source.columns)[:20]) or "none"
        raise InputError(*(f"it has no column {ours} (its columns: {has})" for ours in missing))
    columns = {ours: source.columns[own] for ours, own in names.items()}
    rows = columns["observations"].shape[0] if columns["observations"].shape else 0
    # Few runs need masks, so a column of that name which holds something else is passed over.
    columns = {ours: x for ours, x in columns.items() if ours not in MASKS or not _misfit(ours, x, rows)}
    problems = [
        f"{names[ours]} {problem}" for ours, column in columns.items() if (problem := _misfit(ours, column, rows))
    ]
    shape, following = (
        list(columns.get(name, columns["observations"]).shape[1:]) for name in ("observations", "next_observations")
    )
    if following != shape and not problems:
        problems.append(
            f"{names['next_observations']} has rows of shape {following}, but the observations' have {shape}"
        )
    if problems:
        raise InputError(*problems)
    # Splitting into episodes makes one more copy of the observations, and a few numbers for each row.
    size = (
        sum(column.size_in_memory for column in columns.values()) + columns["observations"].size_in_memory + 40 * rows
    )
    if size > (free := free_host_memory()):
        raise InputError(f"its {rows:,} rows need {in_words(size)} of memory to unpack, and {in_words(free)} is free")
    return {ours: _values(ours, names[ours], column) for ours, column in columns.items()}, names


def first_row_where(
    values: np.ndarray, is_wrong: Callable[[np.ndarray], np.ndarray], entries_per_row: int = 1
) -> int | None:
    """The first row with an entry for which `is_wrong` holds."""
    step = max(CHUNK // max(values[:1].size, entries_per_row), 1)
    for start in range(0, len(values), step):
        wrong = is_wrong(values[start : start + step])
        if wrong.any():
            return start + int(np.argwhere(wrong)[0, 0])
    return None


def matched(names: Iterable[str]) -> dict[str, str]:
    """What a file calls each of the columns that it has."""

    def among(usual: tuple[str, ...]) -> list[str]:
        return [own for own in names if own.lower().removesuffix("s") in usual]

    found = {ours: among(usual) for ours, usual in NAMES.items()}
    for columns, further in FURTHER_NAMES.items():
        if not any(map(found.get, columns)):
            found[columns[0]] = among(further)[:1]
    if found["terminals"] and found["timeouts"]:
        found["dones"] = []
    # Our own name wins: a file with `observations` may well keep the simulator's `states` too.
    found = {ours: [ours] if ours in owns else owns for ours, owns in found.items()}
    if problems := [f"{' and '.join(x)} could each be the {ours}; keep one" for ours, x in found.items() if x[1:]]:
        raise InputError(*problems)
    return {ours: owns[0] for ours, owns in found.items() if owns}


def _misfit(ours: str, column: Column, rows: int) -> str | None:
    if column.dtype.hasobject:
        return "is pickled (its dtype is object), and pickles are never loaded; save it as an array of numbers"
    if column.dtype.kind not in "biuf":
        return f"holds {column.dtype}, not numbers"
    if not column.shape or 0 in column.shape:
        return f"is empty or a single number: its shape is {list(column.shape)}"
    if column.shape[0] != rows:
        return f"has {column.shape[0]} rows, the observations {rows}: row {min(column.shape[0], rows)} is incomplete"
    if ours in ("rewards", *FLAGS) and column.shape[1:] not in ((), (1,)):
        return f"must have one number in each row, not shape {list(column.shape)}"
    return None


def _values(ours: str, own: str, column: Column) -> np.ndarray:
    stored = column.read()
    if ours in FLAGS:
        if (row := first_row_where(stored, lambda x: (x != 0) & (x != 1))) is not None:
            raise InputError(f"{own} must be 0 or 1, but is {stored[row].item():g} in row {row}")
        return stored.ravel().astype(bool)
    if stored.dtype.kind != "f" and ours != "rewards":
        return stored.astype(stored.dtype.newbyteorder("="), copy=False)
    with np.errstate(over="ignore"):
        values = stored.astype(np.float32, copy=False)
    if (row := first_row_where(values, lambda x: ~np.isfinite(x))) is not None:
        cause = "NaN" if np.isnan(values[row]).any() else "infinite, or too large for float32,"
        raise InputError(f"{own} is {cause} in row {row}")
    return values.ravel() if ours == "rewards" else values
