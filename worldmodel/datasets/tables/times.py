"""A table's time: finding its column by what it holds, and the ways to read that as times. Pandas parses."""

import re
import warnings
from collections.abc import Iterator
from itertools import takewhile
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from worldmodel.datasets.tables.cells import MISSING, STAMP, Cells, as_text
from worldmodel.datasets.tables.numbers import numbers_of
from worldmodel.datasets.tables.steps import FEW, MOSTLY, are_even, are_near_median, median_interval
from worldmodel.errors import InputError

STRICTLY = 0.02  # of a step: a meter under a steady load wavers more
# Numbers that rise unevenly may be a meter's, and those that fall a countdown's. Only then does a name count:
# one of the first kind settles it, and one of the second is a reason to ask.
_SAYS_TIME = re.compile(
    r"(?!.*(?i:left|remain|run.?time|up.?time|life))"
    r"(\W*ts?([\W_]+(m?s|sec|min|h)\W*)?|.*(?i:time|zeit|stamp|epoch|elapsed|\b(secs?|seconds|ms)\b|[(\[]s[)\]]).*)"
)
_MAY_BE_TIME = re.compile(rf"^{_SAYS_TIME.pattern}$|(?i:time|\b(minutes?|hours?|days?)\b)")
Unit = Literal["rows", "numbers", "seconds", "dates", "local dates"]  # dates are seconds since 1970
IN_SECONDS = ("seconds", "dates", "local dates")
PARTS = ("year", "month", "day", "hour", "minute", "second")
SAMPLE = 500  # rows
HOUR, DAY = 3600, 86_400
TIME_OF_DAY = re.compile(r"\d+:\d\d(:\d\d)?([.,:]\d+)? ?([AaPp][Mm])?$|\d+ days? ")
WHOLE_DAY = re.compile(rf"(?=({STAMP.pattern})|20\d{{6}}$)[^:]*([ T]0?0:00(:00)?)?$")
LIKE_A_DATE = re.compile(rf"{STAMP.pattern}|.*(\d\d:\d\d|20\d\d\D+\d\d?\D+\d|\d\D+\d\d?\D+20\d\d)")
OFFSET = re.compile(r".*:\d\d.*(Z|[-+]\d\d(:?\d\d)?)$")
_THREE_NUMBERS = r"^(\d{1,4})[-/.](\d\d?)[-/.](\d{1,4})\b,?"
_TWELVE_HOURS = ("%Y-%m-%d %I:%M:%S %p", "%Y-%m-%d %I:%M %p")  # which pandas cannot guess from a 12
_ORDERS = (r"\3-\2-\1", r"\3-\1-\2", r"\1-\2-\3")  # with the day first, the month, or the year
_SPELLINGS = {  # that pandas does not know, and what it does
    r"^(?:[\[('\"]|DT#)(.*\d.*?)[\])'\"]?$": r"\1",
    r"^(\d{4})[^\d:]?(\d\d)[^\d:]?(\d\d)[-_ ](\d\d)[-_.]?(\d\d)[-_.]?(\d\d)$": r"\1-\2-\3 \4:\5:\6",
    r"^(\d{4}-\d\d-\d\d)-(?=\d\d:)": r"\1 ",
    r"^(\d{4})[_年](\d\d?)[_月](\d\d?)[_日]? ?": r"\1-\2-\3 ",
    r"^(\d\d[A-Za-z]{3}\d{4}):": r"\1 ",
    r"^(\d\d)([A-Za-z]{3})(\d{4})": r"\1 \2 \3",
}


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
        time = _read(cells, given, [respelt(cells.column(name)) for name in names], decimal, step)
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
    return has_stamps(column, LIKE_A_DATE) and column.nunique() > max(FEW * len(column), 2)


def _doubt(course: _Course) -> str | None:
    if not course.is_steady:
        return "is out of order"
    if course.falls:
        return "falls"
    return None if are_even(course.intervals) else "rises unevenly"


def _candidates(cells: Cells, used: list[str], episodes: np.ndarray) -> Iterator[tuple[str, list[pd.Series]]]:
    taken, names = {cells.position(name) for name in used}, list(cells.frame)
    free = {
        name if name and names.count(name) == 1 else str(position): respelt(column)
        for position, (name, column) in enumerate(cells.frame.items())
        if position not in taken
    }
    by_part = {name.lower(): name for name in free}
    if len(parts := [by_part[part] for part in takewhile(by_part.__contains__, PARTS)]) >= 3:
        yield ",".join(parts), [free.pop(name) for name in parts]
    hours = [name for name, column in free.items() if has_stamps(column, TIME_OF_DAY)]
    days = [name for name, x in free.items() if name not in hours and has_stamps(x, WHOLE_DAY)]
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
    return is_steady or has_stamps(column, LIKE_A_DATE) or bool((numbers >= 1e9).any())


def _read(cells: Cells, name: str, columns: list[pd.Series], decimal: str | None, step: float | None) -> Time | None:
    """The best of the ways to read these columns as times; None if there is none."""
    readings = list(readings_of(cells, columns, decimal))
    values, unit = min(readings, key=lambda reading: _oddness(reading[0], step)) if readings[1:] else readings[0]
    unreadable = np.isnan(values)
    unreadable[unreadable] = ~as_text(columns[-1][unreadable]).str.lower().isin(MISSING)
    if np.isfinite(values).sum() <= unreadable.sum():
        return None
    is_index = (
        unit == "numbers" and re.fullmatch(r"\d+|Unnamed: \d+", name) and median_interval(np.abs(np.diff(values))) == 1
    )
    is_written_as_time = len(columns) > 1 or columns[0].dtype.kind in "mM" or has_stamps(columns[0])
    return Time(name, values, "rows" if is_index else unit, unreadable, is_written_as_time)


def _oddness(values: np.ndarray, step: float | None) -> tuple[float, ...]:
    """Least for the reading to take. Where two are equally even, their steps are the same but for their length."""
    intervals = np.diff(np.unique(values[~np.isnan(values)]))
    backs = _course(values, np.zeros(len(values), int)).backs
    off_step = round(abs(np.log(median_interval(intervals) / step))) if step and intervals.size else 0
    span = intervals.sum() if (values > 1e8).any() else 0  # of dates only
    return np.isnan(values).sum(), (~are_near_median(intervals)).sum(), backs, off_step, span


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
        return is_fine and len(intervals) > 5 and are_even(intervals) and are_near_median(intervals).mean() > MOSTLY
    if _is_plainly_time(time):  # but a count of running hours stands still for long
        waits = np.diff(np.flatnonzero(course.intervals))
        is_regular = np.abs(waits - median_interval(waits)) <= 1 + waits / 10
        return course.moving > 1 - FEW or waits[is_regular].sum() > MOSTLY * waits.sum()
    always_moves = course.moving > 1 - FEW and len(course.intervals) > 3
    is_likely = time.name in (first_name, "0") or bool(_MAY_BE_TIME.search(time.name))
    return always_moves and (is_likely or are_near_median(course.intervals, STRICTLY).mean() > MOSTLY)


def _rank(time: Time, episodes: np.ndarray) -> tuple[float, ...]:
    """Greatest for the best clock. Each entry only breaks the ties of those before it."""
    course, is_in_seconds = _course(time.values, episodes), time.unit in IN_SECONDS
    counts_rows = not is_in_seconds and median_interval(course.intervals) == 1
    strong_signs = _is_plainly_time(time), course.is_steady, round(course.moving, 1), time.unit.endswith("dates")
    weak_signs = is_in_seconds, bool(_MAY_BE_TIME.search(time.name)), are_even(course.intervals)
    return *strong_signs, *weak_signs, -course.backs, not counts_rows, not course.falls


def has_stamps(column: pd.Series, pattern: re.Pattern[str] = STAMP) -> bool:
    """Whether most of its first cells begin so."""
    sample = as_text(column[:SAMPLE])
    sample = sample[~sample.str.lower().isin(MISSING)]
    return 2 * sum(bool(pattern.match(cell)) for cell in sample) > len(sample)


def respelt(column: pd.Series) -> pd.Series:
    for spelling, known in _SPELLINGS.items() if column.dtype.kind == "O" else ():
        if has_stamps(column[:20], pattern := re.compile(spelling)):
            column = as_text(column).str.replace(pattern, known, regex=True)
    return column


def readings_of(cells: Cells, columns: list[pd.Series], decimal: str | None) -> Iterator[tuple[np.ndarray, Unit]]:
    """Times [N], with NaN where there is none. Two columns are a day and its hour; more are a year and its `PARTS`."""
    column = columns[0]
    if len(columns) > 2:
        parts = {part: pd.to_numeric(x, errors="coerce") for part, x in zip(PARTS, columns, strict=False)}
        yield since_1970(pd.to_datetime(pd.DataFrame(parts), errors="coerce")), "local dates"
    elif len(columns) == 2:
        is_stamped = has_stamps(columns[1], TIME_OF_DAY)
        seconds = _times_of_day(as_text(columns[1])) if is_stamped else _hours(numbers_of(cells, columns[1], decimal))
        for days, unit in readings_of(cells, [column], decimal):  # a day may be written only once
            yield pd.Series(days).ffill().to_numpy() + seconds, unit
    elif column.dtype.kind == "M":
        yield since_1970(column), "dates" if getattr(column.dtype, "tz", None) else "local dates"
    elif column.dtype.kind == "m":
        yield column.dt.total_seconds().to_numpy(), "seconds"
    elif has_stamps(column, TIME_OF_DAY):
        has_no_hours = has_stamps(column, re.compile(r"\d+:\d\d[.,]\d+$"))  # as a spreadsheet shows 59:59.9
        text = "00:" + as_text(column) if has_no_hours else as_text(column)
        yield _wrapped_around(_times_of_day(text), HOUR if has_no_hours else DAY), "seconds"
    elif has_stamps(column):
        unit = "dates" if has_stamps(column, OFFSET) else "local dates"
        yield from ((seconds, unit) for seconds in _readings_of_dates(as_text(column)))
    else:
        yield from _readings_of_numbers(numbers_of(cells, column, decimal))


def since_1970(stamps: pd.Series) -> np.ndarray:
    """Seconds [N]. A time with no zone counts as UTC."""
    return (pd.to_datetime(stamps, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds().to_numpy()


def _readings_of_dates(text: pd.Series) -> Iterator[np.ndarray]:
    """Seconds [N], with NaN for what is no date, in each way that all of the column can be read: 01/02/03 has three."""
    text = _with_decimal_points(text).str.replace(
        r" (?![AaPp][Mm]$)[A-Z]{2,5}$", "", regex=True
    )  # a zone's name is ambiguous
    year_first, year_last = text.str.match(r"\d{4}[-/.]"), text.str.match(r"\d\d?[-/.]\d\d?[-/.]\d{4}")
    is_ambiguous = text[~year_first].str.match(_THREE_NUMBERS).any()
    orders = _ORDERS[:2] if year_last.any() else _ORDERS if is_ambiguous else [""]
    for order in orders:
        iso = text.where(year_first, text.str.replace(_THREE_NUMBERS, order, regex=True)) if order else text
        yield _parsed(iso.str.replace(r"^(\d\d-\d\d?-\d)", r"20\1", regex=True))


def _readings_of_numbers(values: np.ndarray) -> Iterator[tuple[np.ndarray, Unit]]:
    """They may count from 1970, or be the digits of a date or of a time of day, as 20240131 and 1345 are."""
    values = np.where(np.isfinite(values), values, np.nan)
    known = values[~np.isnan(values)]
    middle = float(np.median(known)) if known.size else 0.0
    are_digits = known.size and (known % 1 == 0).all() and known.min() >= 0
    if are_digits and re.fullmatch(r"20\d\d[01]\d[0-3]\d(\d\d){0,3}", digits := f"{middle:.0f}"):
        text = pd.Series(values).map("{:.0f}".format)
        form = "%Y%m%d%H%M%S"[: len(digits) - 2]
        yield since_1970(pd.to_datetime(text, format=form, errors="coerce")), "local dates"
    per_second = [size for size in (1, 1e3, 1e6, 1e9) if 1e9 <= middle / size < 2.2e9]
    yield (values / per_second[0], "dates") if per_second else (values, "numbers")
    if are_digits and known.max() < 240_000 and (known % 100 < 60).all():
        yield _wrapped_around(_of_digits(values)), "seconds"


def _of_digits(values: np.ndarray) -> np.ndarray:
    """Seconds, for 1345 or 134500."""
    clock = values * (100 if np.nanmax(values) <= 2400 else 1)
    return clock // 10_000 * HOUR + clock // 100 % 100 * 60 + clock % 100


def _hours(values: np.ndarray) -> np.ndarray:
    return _of_digits(values) if (values > 24).any() else values * HOUR


def _times_of_day(text: pd.Series) -> np.ndarray:
    """Seconds [N]. Hours may also be elapsed ones, beyond 24."""
    text = _with_decimal_points(text)
    if text.str.contains("[AaPp][Mm]").any():
        return _parsed("1970-01-01 " + text.where(text != ""))
    whole = text.str.replace(r"^(\d+:\d\d)$", r"\1:00", regex=True)
    return pd.to_timedelta(whole.where(whole.str.contains(":")), errors="coerce").dt.total_seconds().to_numpy()


def _wrapped_around(seconds: np.ndarray, period: int = DAY) -> np.ndarray:
    """A clock that starts again after each `period`, made to count on."""
    seconds, known = seconds.copy(), ~np.isnan(seconds)
    if (seconds[known] <= period).all():
        seconds[known] = np.unwrap(seconds[known], period=period)
    return seconds


def _with_decimal_points(text: pd.Series) -> pd.Series:
    """Fractions of a second may follow a comma or a colon."""
    return text.str.replace(r"(\d:\d\d:\d\d)[,:](\d+)", r"\1.\2", regex=True)


def _parsed(text: pd.Series) -> np.ndarray:
    """As ISO 8601; what is left, as its first cell is written; and only what is left then, one by one."""
    seconds, ends_day = np.full(len(text), np.nan), text.str.contains("[ T]24:00", na=False).to_numpy()
    text = text.str.replace(r"([ T])24:00", r"\g<1>00:00", regex=True) if ends_day.any() else text
    has_no_month = text.str.match(r"\d{4}-(1[3-9]|[2-9]\d)|\d{1,3}-\d+-", na=False)  # pandas would turn it around
    is_wanted = (text.str.contains(r"\d", na=False) & ~has_no_month).to_numpy()
    with warnings.catch_warnings(action="ignore"):
        twelve_hours = _TWELVE_HOURS if text.str.contains("[AP]M$", na=False).any() else ()
        for form in ("ISO8601", *twelve_hours, None, "mixed"):
            if (rest := is_wanted & np.isnan(seconds)).any():
                seconds[rest] = since_1970(pd.to_datetime(text[rest], format=form, utc=True, errors="coerce"))
    return seconds + DAY * ends_day
