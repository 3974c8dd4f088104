"""From cells to numbers: decimal marks, thousands, switches, and numbers that stand for no reading."""

import re

import numpy as np
import pandas as pd

from worldmodel.datasets.tables.cells import FLAGS, MISSING, Cells, as_text
from worldmodel.errors import InputError, brief

_SPACES = "[ '\xa0\u202f]"  # between thousands
OVERLOAD = 1e30
FAR_OUT = 100  # times the range of a column's other values
FAR_OUT_IF_SET = 10_000  # times their size: a short, large dose is an action like any other
RARE, TRIMMED = 0.01, 0.05  # of the rows
_USUAL = re.compile(r"-99(\.9+)?|-?9{3,}(\.(9+|25))?|-?8{4,}|-127|-?32767|-32768|65535|-?214748364[78]|4294967295")


def _spelling(mark: str) -> str:
    """The pattern of a number with this decimal mark. The other one, or a space, may part its thousands."""
    thousands = f"(?:[{'.' if mark == ',' else ','}]|{_SPACES})"
    return rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?"


def read_numbers(
    cells: Cells, names: list[str], decimal: str | None, missing: list[str] | None
) -> tuple[np.ndarray, np.ndarray]:
    """[N, columns], with NaN for an empty cell and for one that `missing` names; and which cells say so in words."""
    markers = {marker.lower().replace("−", "-") for marker in missing or ()}
    numbers = pd.to_numeric(pd.Series(list(markers), dtype=str), errors="coerce")
    values, is_data = np.empty((len(cells.frame), len(names))), cells.is_data
    is_marked = np.zeros(values.shape, bool)
    for index, name in enumerate(names):
        column = cells.column(name)
        is_named = _tidy(column).isin(markers).to_numpy() if markers else np.zeros(len(column), bool)
        values[:, index] = numbers_of(cells, column.where(is_data & ~is_named), decimal)
        unread = np.flatnonzero(np.isnan(values[:, index]) & is_data & ~is_named)
        words = _tidy(column.iloc[unread])
        if (wrong := unread[~words.isin(MISSING)]).size:
            raise InputError(
                f"{name} is {brief(str(column.iloc[wrong[0]]))} in {cells.where(wrong[0])}, which is no number like "
                "the others; if it stands for no reading, name it with --missing"
            )
        is_marked[:, index] = is_named | np.isin(values[:, index], numbers)
        is_marked[unread, index] = words.str.startswith("#")  # a spreadsheet's error
    return np.where(is_marked, np.nan, values), is_marked


def numbers_of(cells: Cells, column: pd.Series, decimal: str | None) -> np.ndarray:
    """[N], with NaN for whatever is no number."""
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)
    text = _tidy(column)
    if (is_flag := text.isin(FLAGS)).any() and not text[~is_flag].str.contains(r"[2-9]|1\d|\d1|[.,]0*1").any():
        text = text.replace(FLAGS)  # only beside 0 and 1: a thermocouple that is OPEN does not read 1
    mark = _own_mark(text) or decimal or _files_mark(cells, text)
    if mark == "," or text.str.contains(f",|{_SPACES}").any():
        text = text.where(text.str.fullmatch(_spelling(mark)), "")
        text = text.str.replace(rf"[^-+\de{mark}]", "", regex=True).str.replace(",", ".")
    return pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)


def _tidy(column: pd.Series) -> pd.Series:
    return as_text(column).str.lower().str.replace("−", "-")


def _own_mark(text: pd.Series) -> str | None:
    """The decimal mark that more of a column's cells need. 1.000 and 1,000 could have either."""
    marked = text[text.str.contains("[.,]")]
    if not marked.str.contains(",").any() and marked[:100].str.fullmatch(r"[-+]?(0?\.\d*|\d+\.\d\d?)").any():
        return "."  # the usual case, found quickly
    points, commas = (int(marked.str.fullmatch(_spelling(mark)).sum()) for mark in ".,")
    return None if points == commas else "." if points > commas else ","


def _mark_shown(text: pd.Series) -> str | None:
    """By a column that is mostly numbers, and has that mark. An address such as 192.168.100.101 shows none."""
    mark = _own_mark(text)
    is_shown = mark and text.str.fullmatch(_spelling(mark)).mean() > 0.5 and text.str.contains(mark, regex=False).any()
    return mark if is_shown else None


def _files_mark(cells: Cells, text: pd.Series) -> str:
    """For a column that does not show its own: the mark of the other columns."""
    unclear = text[text.str.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")]
    if unclear.empty:
        return "."
    written = "," if "," in unclear.iloc[0] else "."
    shown = {_mark_shown(_tidy(column)) for _, column in cells.frame.items() if column.dtype.kind == "O"} - {None}
    if cells.delimiter == "," and written == ".":
        shown.discard(",")  # such a cell is more likely a list
    if len(shown) == 1:
        return str(shown.pop())
    # Semicolons suggest decimal commas. Points are decimal there too, unless 1.000 stands beside 999.
    has_semicolons, has_hundreds = cells.delimiter == ";", text.str.fullmatch(r"[-+]?\d{3}").any()
    is_decimal = has_semicolons if written == "," else not (has_semicolons and has_hundreds)
    if is_decimal and not shown:
        return written
    raise InputError(
        f"in {unclear.iloc[0]}, the {'comma' if written == ',' else 'point'} could mark decimals or thousands; "
        "give the decimal mark with --decimal"
    )


def markers_in(values: np.ndarray, is_action: bool, fitted_range: np.ndarray) -> np.ndarray:
    """Which of a column's values [N] are such as −999, apart from all others, or are glitches.

    `fitted_range` holds values that are known to be real, if any are.
    """
    found = np.isfinite(values) & (np.abs(values) >= OVERLOAD)
    distinct = np.unique(values[np.abs(values) < OVERLOAD])
    usual = [value for value in np.union1d(distinct[:4], distinct[-4:]) if _USUAL.fullmatch(f"{value:.10g}")]
    others = values[np.isin(values, np.setdiff1d(distinct, usual))] if usual else values
    for value in usual:
        if _lies_apart(value, others, fitted_range):
            found |= values == value
    return found | _glitches(np.where(found | np.isinf(values), np.nan, values), is_action, fitted_range)


def _lies_apart(value: float, others: np.ndarray, fitted_range: np.ndarray) -> bool:
    """By far more than the `others` ever change from one row to the next."""
    levels = np.union1d(others, fitted_range)
    if not levels.size:
        return value < 0
    low, high, changes = levels[0], levels[-1], np.abs(np.diff(others))
    gap = max(low - value, value - high)
    if value < 0 and (low >= 0 or gap > (high - low) / 2):
        return -value != high  # or it is the other end of a symmetric range
    if len(np.unique(others)) < 5:  # a few levels may well end at 999
        return gap > 3 * max(high, high - low) > 0
    return gap > 3 * min(high - low, np.quantile(changes[changes > 0], 0.99))


def _glitches(values: np.ndarray, is_action: bool, fitted_range: np.ndarray) -> np.ndarray:
    """Rare values far from all others, which are alone or stuck. A real excursion has several values in a row."""
    distinct = np.unique(values[~np.isnan(values)])
    if not distinct.size:
        return np.zeros(len(values), bool)
    trimmed = max(len(distinct) // 100, 2)
    usual = distinct[[trimmed, -1 - trimmed]] if len(distinct) >= 10 else np.nanquantile(values, [TRIMMED, 1 - TRIMMED])
    low, high = np.union1d(usual, fitted_range)[[0, -1]]
    reach = FAR_OUT_IF_SET * max(-low, high) if is_action else FAR_OUT * (high - low)
    far = np.abs(values - (low + high) / 2) > (reach or np.inf)
    moves = far[1:] & far[:-1] & (values[1:] != values[:-1])
    runs = np.cumsum(np.diff(far, prepend=False))
    is_rare = far.sum() <= max(RARE * len(values), 2)
    return far & is_rare & (np.bincount(runs[1:], moves, runs[-1] + 1)[runs] < 2)
