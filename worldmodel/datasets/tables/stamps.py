"""From the ways in which dates and times of day are written to seconds. Pandas parses."""

import re
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

from worldmodel.datasets.tables.cells import STAMP

HOUR, DAY = 3600, 86_400
TIME_OF_DAY = re.compile(r"\d+:\d\d(:\d\d)?([.,:]\d+)? ?([AaPp][Mm])?$|\d+ days? ")
WHOLE_DAY = re.compile(rf"(?=({STAMP.pattern})|20\d{{6}}$)[^:]*([ T]0?0:00(:00)?)?$")
OFFSET = re.compile(r".*:\d\d.*(Z|[-+]\d\d(:?\d\d)?)$")
_THREE_NUMBERS = r"^(\d{1,4})[-/.](\d\d?)[-/.](\d{1,4})\b,?"
_TWELVE_HOURS = ("%Y-%m-%d %I:%M:%S %p", "%Y-%m-%d %I:%M %p")  # which pandas cannot guess from a 12
_ORDERS = (r"\3-\2-\1", r"\3-\1-\2", r"\1-\2-\3")  # with the day first, the month, or the year


def since_1970(stamps: pd.Series) -> np.ndarray:
    """Seconds [N]. A time with no zone counts as UTC."""
    return (pd.to_datetime(stamps, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds().to_numpy()


def readings_of_dates(text: pd.Series) -> Iterator[np.ndarray]:
    """Seconds [N], with NaN for what is no date, in each way that all of the column can be read: 01/02/03 has three."""
    text = _tidy(text).str.replace(r" (?![AaPp][Mm]$)[A-Z]{2,5}$", "", regex=True)  # a zone's name is ambiguous
    year_first, year_last = text.str.match(r"\d{4}[-/.]"), text.str.match(r"\d\d?[-/.]\d\d?[-/.]\d{4}")
    orders = _ORDERS[:2] if year_last.any() else _ORDERS if text[~year_first].str.match(_THREE_NUMBERS).any() else [""]
    for order in orders:
        iso = text.where(year_first, text.str.replace(_THREE_NUMBERS, order, regex=True)) if order else text
        yield _parsed(iso.str.replace(r"^(\d\d-\d\d?-\d)", r"20\1", regex=True))


def times_of_day(text: pd.Series) -> np.ndarray:
    """Seconds [N], which go on counting after midnight. Hours may also be elapsed ones, beyond 24."""
    text = _tidy(text)
    has_no_hours = text.str.fullmatch(r"\d+:\d\d\.\d+").any()  # as a spreadsheet shows 59:59.9
    text = "00:" + text if has_no_hours else text
    if text.str.contains("[AaPp][Mm]").any():
        seconds = _parsed("1970-01-01 " + text.where(text != ""))
    else:
        whole = text.str.replace(r"^(\d+:\d\d)$", r"\1:00", regex=True)
        seconds = pd.to_timedelta(whole.where(whole.str.contains(":")), errors="coerce").dt.total_seconds().to_numpy()
    return wrapped_around(seconds, HOUR if has_no_hours else DAY)


def wrapped_around(seconds: np.ndarray, period: int = DAY) -> np.ndarray:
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
    seconds = np.full(len(text), np.nan)
    has_no_month = text.str.match(r"\d{4}-(1[3-9]|[2-9]\d)|\d{1,3}-\d+-", na=False)  # pandas would turn it around
    is_wanted = (text.str.contains(r"\d", na=False) & ~has_no_month).to_numpy()
    with warnings.catch_warnings(action="ignore"):
        for form in ("ISO8601", *_TWELVE_HOURS * bool(text.str.contains("[AP]M$", na=False).any()), None, "mixed"):
            if (rest := is_wanted & np.isnan(seconds)).any():
                seconds[rest] = since_1970(pd.to_datetime(text[rest], format=form, utc=True, errors="coerce"))
    return seconds
