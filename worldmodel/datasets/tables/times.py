"""Finding the column that holds a table's time, by what it holds."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from worldmodel.datasets.tables import stamps
from worldmodel.datasets.tables.cells import MISSING, STAMP, Cells, as_text
from worldmodel.datasets.tables.numbers import numbers_of
from worldmodel.datasets.tables.spacing import FEW, MOSTLY, are_even, are_usual, usual
from worldmodel.errors import InputError

Unit = Literal["rows", "numbers", "seconds", "dates", "local dates"]  # dates are seconds since 1970
IN_SECONDS = ("seconds", "dates", "local dates")
SAMPLE = 500  # rows
STRICTLY = 0.02  # of a step: a meter under a steady load wavers more
_PARTS = ("year", "month", "day", "hour", "minute", "second")
# Numbers that rise unevenly may be a meter's, and those that fall a countdown's. Only then does the name decide.
_SOUNDS_LIKE_TIME = re.compile(
    r"(?!.*(?i:left|remain))(\W*ts?(\b|_).*|.*(?i:time|zeit|stamp|epoch|elapsed|\b(secs?|seconds|minutes|ms)\b|\[s]|\(s\)).*)"
)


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
        columns = [cells.column(name) for name in names]
        time = _read(cells, given, _joined(columns) if names[1:] else columns[0], decimal, step)
        if time is None:
            raise InputError(f"its column {given} holds neither numbers nor dates")
        return time
    read = [(name, x, _read(cells, name, x, decimal, step)) for name, x in _candidates(cells, used, episodes)]
    clocks = [time for _, _, time in read if time and _could_be_clock(time, episodes, cells.frame.columns[0])]
    best = max(clocks, key=lambda time: _rank(time, episodes), default=None)
    if best and _is_plainly_time(best):
        return best
    if unread := [name for name, column, time in read if not time and _has_stamps(column) and column.nunique() > 2]:
        raise InputError(
            f"its column {unread[0]} has dates that cannot be read; write them as 2024-01-31, or give --time none"
        )
    if best and (doubt := _doubt(_course(best.values, episodes))):
        raise InputError(
            f"its column {best.name} {doubt}, and may or may not be the time; "
            "say which with --time and its name, or --time none"
        )
    return best


def _doubt(course: _Course) -> str | None:
    if not course.is_steady:
        return "is out of order"
    return "falls" if course.falls else None if are_even(course.intervals) else "rises unevenly"


def _candidates(cells: Cells, used: list[str], episodes: np.ndarray) -> Iterator[tuple[str, pd.Series]]:
    taken, names = {cells.position(name) for name in used}, list(cells.frame)
    free = {
        name if name and names.count(name) == 1 else str(position): column
        for position, (name, column) in enumerate(cells.frame.items())
        if position not in taken
    }
    parts = {name.lower(): name for name in free if name.lower() in _PARTS}
    if parts.keys() >= set(_PARTS[:3]):
        yield ",".join(parts.values()), _joined([free.pop(name) for name in parts.values()])
    hours = [name for name, column in free.items() if _has_stamps(column, stamps.TIME_OF_DAY)]
    days = [name for name, x in free.items() if name not in hours and _has_stamps(x, stamps.WHOLE_DAY)]
    if days and hours:
        yield f"{days[0]},{hours[0]}", _joined([free[days[0]], free[hours[0]]])
    for name, column in free.items():
        if name in (names[0], "0") or _SOUNDS_LIKE_TIME.fullmatch(name) or _begins_like_time(column, episodes):
            yield name, column


def _begins_like_time(column: pd.Series, episodes: np.ndarray) -> bool:
    """A look at the first rows spares reading every column of a wide table."""
    plain = as_text(column[:SAMPLE]).str.replace(r"[.,](?=.*[.,])", "", regex=True).str.replace(",", ".")
    numbers = pd.to_numeric(plain, errors="coerce").to_numpy(float)
    return _has_stamps(column) or _course(numbers, episodes[:SAMPLE]).is_steady or bool((numbers >= 1e9).any())


def _sample(column: pd.Series) -> pd.Series:
    text = as_text(column[:SAMPLE])
    return text[~text.str.lower().isin(MISSING)]


def _has_stamps(column: pd.Series, pattern: re.Pattern[str] = STAMP) -> bool:
    return 2 * sum(bool(pattern.match(cell)) for cell in _sample(column)) > len(_sample(column))


def _joined(columns: list[pd.Series]) -> pd.Series:
    """A date and a time of day, or year, month, day and so on, as one column."""
    if len(columns) > 2:
        parts = {str(column.name).lower(): pd.to_numeric(column, errors="coerce") for column in columns}
        return pd.to_datetime(pd.DataFrame(parts), errors="coerce")
    day, hour = map(as_text, columns)
    day = day.str.replace(r"[ T]0?0:00(:00)?$", "", regex=True).replace("", np.nan).ffill().fillna("")
    return (day + " " + hour).where(hour != "", "")


def _read(cells: Cells, name: str, column: pd.Series, decimal: str | None, step: float | None) -> Time | None:
    """The best of the ways to read a column as times; None if there is none."""
    readings = list(_readings(cells, column, decimal))
    values, unit = min(readings, key=lambda reading: _oddness(reading[0], step)) if readings[1:] else readings[0]
    unreadable = np.isnan(values)
    unreadable[unreadable] = ~as_text(column[unreadable]).str.lower().isin(MISSING)
    if np.isfinite(values).sum() <= unreadable.sum():
        return None
    is_index = unit == "numbers" and re.fullmatch(r"\d+|Unnamed: \d+", name) and usual(np.abs(np.diff(values))) == 1
    return Time(
        name, values, "rows" if is_index else unit, unreadable, column.dtype.kind in "mM" or _has_stamps(column)
    )


def _readings(cells: Cells, column: pd.Series, decimal: str | None) -> Iterator[tuple[np.ndarray, Unit]]:
    if column.dtype.kind == "M":
        yield stamps.since_1970(column), "dates" if getattr(column.dtype, "tz", None) else "local dates"
    elif column.dtype.kind == "m":
        yield column.dt.total_seconds().to_numpy(), "seconds"
    elif _has_stamps(column, stamps.TIME_OF_DAY):
        yield stamps.times_of_day(as_text(column)), "seconds"
    elif _has_stamps(column):
        unit: Unit = "dates" if _has_stamps(column, stamps.OFFSET) else "local dates"
        yield from ((seconds, unit) for seconds in stamps.readings_of_dates(as_text(column)))
    else:
        yield from _readings_of_numbers(numbers_of(cells, column, decimal))


def _readings_of_numbers(values: np.ndarray) -> Iterator[tuple[np.ndarray, Unit]]:
    """They may count from 1970, or be the digits of a date or of a time of day, as 20240131 and 1345 are."""
    values = np.where(np.isfinite(values), values, np.nan)
    known = values[~np.isnan(values)]
    middle = float(np.median(known)) if known.size else 0.0
    are_digits = known.size and (known % 1 == 0).all() and known.min() >= 0
    if are_digits and re.fullmatch(r"20\d\d[01]\d[0-3]\d(\d\d){0,3}", digits := f"{middle:.0f}"):
        text = pd.Series(values).map("{:.0f}".format)
        form = "%Y%m%d%H%M%S"[: len(digits) - 2]
        yield stamps.since_1970(pd.to_datetime(text, format=form, errors="coerce")), "local dates"
    per_second = [size for size in (1, 1e3, 1e6, 1e9) if 1e9 <= middle / size < 2.2e9]
    yield (values / per_second[0], "dates") if per_second else (values, "numbers")
    if are_digits and known.max() < 240_000 and (known % 100 < 60).all():
        clock = values * (100 if known.max() < 2400 else 1)
        yield stamps.wrapped_around(clock // 10_000 * 3600 + clock // 100 % 100 * 60 + clock % 100), "seconds"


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
    if time.is_written_as_time or _SOUNDS_LIKE_TIME.fullmatch(time.name):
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
    return always_moves and (time.name in (first_name, "0") or are_usual(course.intervals, STRICTLY).mean() > MOSTLY)


def _rank(time: Time, episodes: np.ndarray) -> tuple[float, ...]:
    course = _course(time.values, episodes)
    counts_rows = time.unit not in IN_SECONDS and usual(course.intervals) == 1
    has_dates = time.unit.endswith("dates")
    return (
        *(_is_plainly_time(time), course.is_steady, round(course.moving, 1), has_dates, time.unit in IN_SECONDS),
        *(are_even(course.intervals), -course.backs, not counts_rows, not course.falls),
    )
