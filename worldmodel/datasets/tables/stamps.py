"""The ways in which a column can be read as times. Pandas parses."""

import re
import warnings
from collections.abc import Iterator
from typing import Literal

import numpy as np
import pandas as pd

from worldmodel.datasets.tables.cells import MISSING, STAMP, Cells, as_text
from worldmodel.datasets.tables.numbers import numbers_of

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


def has_stamps(column: pd.Series, pattern: re.Pattern[str] = STAMP) -> bool:
    """Whether most of its first cells begin so."""
    sample = as_text(column[:SAMPLE])
    sample = sample[~sample.str.lower().isin(MISSING)]
    return 2 * sum(bool(pattern.match(cell)) for cell in sample) > len(sample)


def respelt(column: pd.Series) -> pd.Series:
    for spelling, usual in _SPELLINGS.items() if column.dtype.kind == "O" else ():
        if has_stamps(column[:20], pattern := re.compile(spelling)):
            column = as_text(column).str.replace(pattern, usual, regex=True)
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
    text = _tidy(text).str.replace(r" (?![AaPp][Mm]$)[A-Z]{2,5}$", "", regex=True)  # a zone's name is ambiguous
    year_first, year_last = text.str.match(r"\d{4}[-/.]"), text.str.match(r"\d\d?[-/.]\d\d?[-/.]\d{4}")
    orders = _ORDERS[:2] if year_last.any() else _ORDERS if text[~year_first].str.match(_THREE_NUMBERS).any() else [""]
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
    text = _tidy(text)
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


def _tidy(text: pd.Series) -> pd.Series:
    """Fractions of a second may follow a comma or a colon."""
    return text.str.replace(r"(\d:\d\d:\d\d)[,:](\d+)", r"\1.\2", regex=True)


def _parsed(text: pd.Series) -> np.ndarray:
    """As ISO 8601; what is left, as its first cell is written; and only what is left then, one by one."""
    seconds, ends_day = np.full(len(text), np.nan), text.str.contains("[ T]24:00", na=False).to_numpy()
    text = text.str.replace(r"([ T])24:00", r"\g<1>00:00", regex=True) if ends_day.any() else text
    has_no_month = text.str.match(r"\d{4}-(1[3-9]|[2-9]\d)|\d{1,3}-\d+-", na=False)  # pandas would turn it around
    is_wanted = (text.str.contains(r"\d", na=False) & ~has_no_month).to_numpy()
    with warnings.catch_warnings(action="ignore"):
        for form in ("ISO8601", *_TWELVE_HOURS * bool(text.str.contains("[AP]M$", na=False).any()), None, "mixed"):
            if (rest := is_wanted & np.isnan(seconds)).any():
                seconds[rest] = since_1970(pd.to_datetime(text[rest], format=form, utc=True, errors="coerce"))
    return seconds + DAY * ends_day
