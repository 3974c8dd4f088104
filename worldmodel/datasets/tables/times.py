"""Finding the column that holds a table's time, by what it holds."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pandas as pd

from worldmodel.datasets.tables import stamps
from worldmodel.datasets.tables.cells import MISSING, Cells, as_text
from worldmodel.datasets.tables.spacing import FEW, MOSTLY, are_even, are_usual, usual
from worldmodel.datasets.tables.stamps import IN_SECONDS, SAMPLE, Unit, has_stamps
from worldmodel.errors import InputError

STRICTLY = 0.02  # of a step: a meter under a steady load wavers more
# Numbers that rise unevenly may be a meter's, and those that fall a countdown's. Only then does a name count:
# one of the first kind settles it, and one of the second is a reason to ask.
_SAYS_TIME = re.compile(
    r"(?!.*(?i:left|remain|run.?time|up.?time|life))"
    r"(\W*ts?([\W_]+(m?s|sec|min|h)\W*)?|.*(?i:time|zeit|stamp|epoch|elapsed|\b(secs?|seconds|ms)\b|[(\[]s[)\]]).*)"
)
_MAY_BE_TIME = re.compile(rf"^{_SAYS_TIME.pattern}$|(?i:time|\b(minutes?|hours?|days?)\b)")


class Time(NamedTuple):
    name: str
    values: np.ndarray  # [N], with NaN where a row has none
    unit: Unit
    unreadable: np.ndarray  # [N], true where a row has other text there
    is_written_as_time: bool  # and not as bare numbers


class _Course(NamedTuple):
    """How a column goes from each row to the next of its episode."""

    intervals: np.ndarray  # in the direction that most of them have
    falls: bool

    @property
    def moving(self) -> float:
        return float(np.mean(self.intervals != 0)) if self.intervals.size else 0.0

    @property
    def backs(self) -> int:
        return int((self.intervals < 0).sum())

    @property
    def is_steady(self) -> bool:
        return self.moving > 0 and self.backs <= (1 - MOSTLY) * int(np.count_nonzero(self.intervals))


def time_of(
    cells: Cells, given: str | None, used: list[str], episodes: np.ndarray, decimal: str | None, step: float | None
) -> Time | None:
    """That of the `given` columns; or with "auto", the best clock among those that are not `used`, if there is one.

    Dates that can be read in several ways are read in the most even one, and then in the one nearest to `step`.
    """
    if given is None:
        return None
    if given != "auto":
        names = [given] if cells.position(given) is not None else [name.strip() for name in given.split(",")]
        time = _read(cells, given, [stamps.respelt(cells.column(name)) for name in names], decimal, step)
        if time is None:
            raise InputError(f"its column {given} holds neither numbers nor dates")
        return time
    read = [(name, x, _read(cells, name, x, decimal, step)) for name, x in _candidates(cells, used, episodes)]
    clocks = [time for _, _, time in read if time and _could_be_clock(time, episodes, cells.frame.columns[0])]
    best = max(clocks, key=lambda time: _rank(time, episodes), default=None)
    if best and _is_plainly_time(best):
        return best
    if unread := [name for name, columns, time in read if not time and _has_dates(columns[0])]:
        raise InputError(
            f"its column {unread[0]} has dates that cannot be read; write them as 2024-01-31, or give --time none"
        )
    if best and (doubt := _doubt(_course(best.values, episodes))):
        raise InputError(
            f"its column {best.name} {doubt}, and may or may not be the time; "
            "say which with --time and its name, or --time none"
        )
    return best


def _has_dates(column: pd.Series) -> bool:
    """In any spelling. A batch's name may hold one too, but is the same for many rows."""
    return has_stamps(column, stamps.LIKE_A_DATE) and column.nunique() > max(FEW * len(column), 2)


def _doubt(course: _Course) -> str | None:
    if not course.is_steady:
        return "is out of order"
    return "falls" if course.falls else None if are_even(course.intervals) else "rises unevenly"


def _candidates(cells: Cells, used: list[str], episodes: np.ndarray) -> Iterator[tuple[str, list[pd.Series]]]:
    taken, names = {cells.position(name) for name in used}, list(cells.frame)
    free = {
        name if name and names.count(name) == 1 else str(position): stamps.respelt(column)
        for position, (name, column) in enumerate(cells.frame.items())
        if position not in taken
    }
    by_part = {name.lower(): name for name in free}
    if len(parts := [by_part[part] for part in takewhile(by_part.__contains__, stamps.PARTS)]) >= 3:
        yield ",".join(parts), [free.pop(name) for name in parts]
    hours = [name for name, column in free.items() if has_stamps(column, stamps.TIME_OF_DAY)]
    days = [name for name, x in free.items() if name not in hours and has_stamps(x, stamps.WHOLE_DAY)]
    if days and (hours := hours or [name for name, column in free.items() if _counts_hours(column, free[days[0]])]):
        yield f"{days[0]},{hours[0]}", [free[days[0]], free[hours[0]]]
    for name, column in free.items():
        if name in (names[0], "0") or _MAY_BE_TIME.search(name) or _begins_like_time(column, episodes):
            yield name, [column]


def _counts_hours(column: pd.Series, days: pd.Series) -> bool:
    """Whether it is whole numbers up to 24, which go up or down by one through each day."""
    hours = pd.to_numeric(as_text(column[:SAMPLE]), errors="coerce")
    steps = hours.groupby(as_text(days[:SAMPLE])).diff().abs()
    return bool(hours.isin(range(25)).all() and hours.nunique() > 4 and (steps[steps > 0] == 1).mean() > MOSTLY)


def _begins_like_time(column: pd.Series, episodes: np.ndarray) -> bool:
    """A look at the first rows spares reading every column of a wide table."""
    plain = as_text(column[:SAMPLE]).str.replace(r"[.,](?=.*[.,])", "", regex=True).str.replace(",", ".")
    numbers = pd.to_numeric(plain, errors="coerce").to_numpy(float)
    is_steady = _course(numbers, episodes[:SAMPLE]).is_steady
    return is_steady or has_stamps(column, stamps.LIKE_A_DATE) or bool((numbers >= 1e9).any())


def _read(cells: Cells, name: str, columns: list[pd.Series], decimal: str | None, step: float | None) -> Time | None:
    """The best of the ways to read these columns as times; None if there is none."""
    readings = list(stamps.readings_of(cells, columns, decimal))
    values, unit = min(readings, key=lambda reading: _oddness(reading[0], step)) if readings[1:] else readings[0]
    unreadable = np.isnan(values)
    unreadable[unreadable] = ~as_text(columns[-1][unreadable]).str.lower().isin(MISSING)
    if np.isfinite(values).sum() <= unreadable.sum():
        return None
    is_index = unit == "numbers" and re.fullmatch(r"\d+|Unnamed: \d+", name) and usual(np.abs(np.diff(values))) == 1
    is_written_as_time = len(columns) > 1 or columns[0].dtype.kind in "mM" or has_stamps(columns[0])
    return Time(name, values, "rows" if is_index else unit, unreadable, is_written_as_time)


def _oddness(values: np.ndarray, step: float | None) -> tuple[float, ...]:
    """Least for the reading to take. Where two are equally even, their steps are the same but for their length."""
    intervals = np.diff(np.unique(values[~np.isnan(values)]))
    backs = _course(values, np.zeros(len(values), int)).backs
    off_step = round(abs(np.log(usual(intervals) / step))) if step and intervals.size else 0
    return (
        np.isnan(values).sum(),
        (~are_usual(intervals)).sum(),
        backs,
        off_step,
        intervals.sum() * (values > 1e8).any(),
    )


def _course(values: np.ndarray, episodes: np.ndarray) -> _Course:
    rows = np.argsort(episodes, kind="stable")
    rows = rows[np.isfinite(values[rows])]
    intervals = np.diff(values[rows])[np.diff(episodes[rows]) == 0]
    falls = bool((intervals < 0).sum() > (intervals > 0).sum())
    return _Course(-intervals if falls else intervals, falls)


def _is_plainly_time(time: Time) -> bool:
    """Numbers as large as the seconds since 1970 are, if they are even."""
    if time.is_written_as_time or _SAYS_TIME.fullmatch(time.name):
        return True
    return time.unit in IN_SECONDS and are_even(np.diff(np.unique(time.values)))


def _could_be_clock(time: Time, episodes: np.ndarray, first_name: str) -> bool:
    course = _course(time.values, episodes)
    if not course.moving or time.unreadable.mean() > 3 * FEW:
        return False
    if time.is_written_as_time or (time.unit in IN_SECONDS and course.is_steady):
        return True
    if not course.is_steady:  # then it must be one when it is sorted
        intervals = np.diff(np.unique(time.values[~np.isnan(time.values)]))
        rows = np.bincount(episodes).max()
        is_fine = len(intervals) + 1 >= (rows / 2 if _is_plainly_time(time) else max(rows, 20))
        return is_fine and len(intervals) > 5 and are_even(intervals) and are_usual(intervals).mean() > MOSTLY
    if _is_plainly_time(time):  # but a count of running hours stands still for long
        waits = np.diff(np.flatnonzero(course.intervals))
        return (
            course.moving > 1 - FEW
            or waits[np.abs(waits - usual(waits)) <= 1 + waits / 10].sum() > MOSTLY * waits.sum()
        )
    always_moves = course.moving > 1 - FEW and len(course.intervals) > 3
    is_likely = time.name in (first_name, "0") or bool(_MAY_BE_TIME.search(time.name))
    return always_moves and (is_likely or are_usual(course.intervals, STRICTLY).mean() > MOSTLY)


def _rank(time: Time, episodes: np.ndarray) -> tuple[float, ...]:
    course = _course(time.values, episodes)
    counts_rows = time.unit not in IN_SECONDS and usual(course.intervals) == 1
    has_dates = time.unit.endswith("dates")
    return (
        *(_is_plainly_time(time), course.is_steady, round(course.moving, 1), has_dates, time.unit in IN_SECONDS),
        *(
            bool(_MAY_BE_TIME.search(time.name)),
            are_even(course.intervals),
            -course.backs,
            not counts_rows,
            not course.falls,
        ),
    )
