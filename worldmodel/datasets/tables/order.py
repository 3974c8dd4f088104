"""Which of a table's rows follow each other: by their episodes, and by their time stamps."""

import contextlib
import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from worldmodel.datasets.tables.cells import STAMP, Cells
from worldmodel.errors import InputError

_TIME_NAME = re.compile(r"(t|(?i:(date.?)?time(.?stamp)?))(_m?s| ?[(\[].*)?")
GAP, GAP_IF_UNEVEN = 1.5, 5.0  # usual steps
FEW = 0.05  # of all steps


class Order(NamedTuple):
    rows: np.ndarray  # [N], the table's, in time order
    starts: np.ndarray  # [N], true where one of those begins an episode
    after_gap: np.ndarray  # [N], true where the row before it is too long ago


def order_of(cells: Cells, episode: str | None, time: str | None, used: list[str]) -> Order:
    """What has to be guessed is added to the notes of the `cells`."""
    rows = np.arange(len(cells.frame))
    ids = _episode_numbers(cells.column(episode)) if episode else np.zeros(len(rows), int)
    runs, (name, times) = 1 + np.count_nonzero(np.diff(ids)), _times(cells, time, used)
    recur = runs > len(np.unique(ids))
    if times is None:
        rows = np.argsort(ids, kind="stable") if recur and runs > len(rows) / 2 else rows  # machines that take turns
        return Order(rows, np.diff(ids[rows], prepend=-1) != 0, np.zeros(len(rows), bool))

    back = np.append(False, (np.diff(times) < 0) & (np.diff(ids) == 0))
    if (recur or back.any()) and not pd.DataFrame({"id": ids, "time": times}).duplicated().any():
        rows = np.lexsort((times, ids, pd.Series(times).groupby(ids).transform("min")))
        if _share_even(np.diff(times[rows])[np.diff(ids[rows]) == 0], 0.5) < 0.5:
            _refuse(cells, name, back, "and would not be evenly spaced if it were sorted")
        cells.notes.append(f"its rows are put in the order of {name}")
        back[:] = False
    elif back.mean() > 2 * FEW:
        _refuse(cells, name, back, "and repeats itself")
    elif back.any():
        first = cells.where(int(back.argmax()))
        cells.notes.append(f"{name} starts again {back.sum():,} times, first in {first}; each begins an episode")
    starts = (np.diff(ids[rows], prepend=-1) != 0) | back
    return Order(rows, starts, _gaps(cells, name, np.diff(times[rows], prepend=np.nan), starts, rows))


def _refuse(cells: Cells, name: str, back: np.ndarray, why: str) -> None:
    raise InputError(
        f"{name} goes back in {cells.where(int(back.argmax()))}, {why}; sort the rows, name the column of episodes, "
        "or if this is no time, set time to none"
    )


def _episode_numbers(column: pd.Series) -> np.ndarray:
    """In the order of their names. A name that is written only once holds for the rows below it."""
    names = column.astype(str).str.strip().replace("", np.nan).ffill().fillna("")
    numbers = pd.to_numeric(names, errors="coerce")
    return pd.factorize(names if numbers.isna().any() else numbers, sort=True)[0]


def _gaps(cells: Cells, name: str, steps: np.ndarray, starts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    inside = steps[~starts]
    usual = np.median(inside) if inside.size else 0
    if not usual > 0:  # the stamps are coarser than the steps
        return np.zeros(len(steps), bool)
    if is_uneven := _share_even(inside, GAP - 1) < 1 - FEW or _share_even(inside, 0.2) < 0.8:
        low, high = np.percentile(inside / usual, [1, 99])
        cells.notes.append(
            f"the steps of {name} are uneven, from {low:.2g} to {high:.2g} times the usual, and are learned as if "
            "they were equal; it is better to resample the table"
        )
    elif not inside.all():
        cells.notes.append(f"{(inside == 0).sum():,} rows have the same {name} as the row before, and count as steps")
    gaps = ~starts & (steps > usual * (GAP_IF_UNEVEN if is_uneven else GAP))
    if gaps.any():
        first = cells.where(rows[gaps.argmax()])
        cells.notes.append(f"{name} has {gaps.sum():,} gaps, the first before {first}; nothing is learned across them")
    return gaps


def _share_even(steps: np.ndarray, tolerance: float) -> float:
    return float(np.mean(np.abs(steps - np.median(steps)) <= tolerance * np.median(steps))) if steps.size else 1.0


def _times(cells: Cells, given: str | None, used: list[str]) -> tuple[str, np.ndarray | None]:
    """The column's name, and its times [N] in any unit. A row without one has that of the row before."""
    taken = {cells.position(name) for name in used}
    free = [
        str(i) if list(cells.frame).count(x) > 1 or not x else x for i, x in enumerate(cells.frame) if i not in taken
    ]
    names = [given] if given and given != "auto" else free if given else []
    stamps = [name for name in names if STAMP.match(str(cells.column(name).iloc[0]))][:2]  # a date may stand apart
    names = stamps or [name for name in names if given != "auto" or _TIME_NAME.fullmatch(name)][:1]
    for attempt in (names, names[:1]) if names else ():
        with contextlib.suppress(InputError, ValueError, OverflowError):
            times = pd.Series(_seconds(cells, attempt) if stamps else _plain_times(cells, attempt)).ffill().bfill()
            if np.isfinite(times).all():
                return " ".join(f"column {x}" if x.isdecimal() else x for x in attempt), times.to_numpy(float)
    if names and given != "auto":
        raise InputError(f"its column {given} holds neither numbers nor dates")
    cells.notes += [f"{names[0]} could not be read as times, so the rows are taken as they lie"] if names else []
    return "", None


def _plain_times(cells: Cells, names: list[str]) -> np.ndarray:
    column = cells.column(names[0])
    return column.dt.total_seconds().to_numpy() if column.dtype.kind == "m" else cells.numbers(names)[:, 0]


def _seconds(cells: Cells, names: list[str]) -> np.ndarray:
    """Where 01/02 could be either day, the reading that spans less time is the one."""
    columns = [cells.column(name) for name in names]
    text = columns[0] if len(columns) == 1 else columns[0].astype(str) + " " + columns[1].astype(str)
    readings = []
    for how in ({"format": "ISO8601"}, {"dayfirst": False}, {"dayfirst": True}):
        with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
            stamps = pd.to_datetime(text, utc=True, **how)
            readings.append((stamps - stamps.min()).dt.total_seconds().to_numpy())
            if "format" in how:
                break
    return min(readings, key=np.nanmax)
