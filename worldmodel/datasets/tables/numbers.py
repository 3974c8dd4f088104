"""From cells to numbers: decimal marks, switches, and the markers that stand for no reading."""

import re

import numpy as np
import pandas as pd

from worldmodel.datasets.tables.cells import FLAGS, MISSING, Cells, as_text
from worldmodel.errors import InputError, brief

FAR_OUT = 100  # times the range of a column's other values
RARE = 0.05  # of the rows
_MARKER = re.compile(r"-99(\.9+)?|-?9{3,}(\.(9+|25))?|-?32767|-32768|65535|-?214748364[78]|4294967295")
_SPACES = "[ '\xa0\u202f]"  # between thousands


def _spelling(mark: str) -> str:
    """The pattern of a number with this decimal mark. The other one, or a space, may part its thousands."""
    thousands = f"(?:[{'.' if mark == ',' else ','}]|{_SPACES})"
    return rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?"


def read_numbers(cells: Cells, names: list[str], decimal: str | None, missing: list[str] | None) -> np.ndarray:
    """[N, columns], with NaN for an empty cell, and for one that `missing` names."""
    markers = {marker.lower().replace("−", "-") for marker in missing or ()}
    marked = pd.to_numeric(pd.Series(list(markers), dtype=str), errors="coerce")
    values, is_data = np.empty((len(cells.frame), len(names))), cells.is_data
    for index, name in enumerate(names):
        column = cells.column(name)
        values[:, index] = np.where(is_data, numbers_of(cells, column, decimal), np.nan)
        unread = np.flatnonzero(np.isnan(values[:, index]) & is_data)
        if (wrong := unread[~_tidy(column.iloc[unread]).isin(MISSING | markers)]).size:
            raise InputError(
                f"{name} is {brief(str(column.iloc[wrong[0]]))} in {cells.where(wrong[0])}, which is no number like "
                "the others; if it stands for no reading, name it with --missing"
            )
    return np.where(np.isin(values, marked), np.nan, values)


def numbers_of(cells: Cells, column: pd.Series, decimal: str | None) -> np.ndarray:
    """[N], with NaN for whatever is no number."""
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)
    text = _tidy(column)
    mark = _own_mark(text) or decimal or _files_mark(cells, text)
    if mark == "," or text.str.contains(f",|{_SPACES}").any():
        text = text.where(text.str.fullmatch(_spelling(mark)), "")
        text = text.str.replace(rf"[^-+\de{mark}]", "", regex=True).str.replace(",", ".")
    return pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)


def markers_in(values: np.ndarray) -> np.ndarray:
    """Which of a column's values [N] stand for no reading: such as −999 apart from all others, and glitches."""
    found = np.abs(values) >= 1e30
    distinct = np.unique(values[~found & ~np.isnan(values)])
    ends = np.unique(np.concatenate([distinct[:4], distinct[-4:]]))
    usual = [value for value in ends if _MARKER.fullmatch(f"{value:.10g}")]
    others = np.setdiff1d(distinct, usual)
    for value in usual:
        if _lies_apart(value, others):
            found |= values == value
    return found | _glitches(np.where(found, np.nan, values))


def _lies_apart(value: float, others: np.ndarray) -> bool:
    if not others.size:
        return value < 0
    low, high = others[0], others[-1]
    if value < 0:
        return low >= 0 or low - value > (high - low) / 2
    spread = high - low if len(others) >= 5 else max(high, high - low)  # a few levels may well end at 999
    return spread > 0 and value - high > 3 * spread


def _glitches(values: np.ndarray) -> np.ndarray:
    """Rare values far from all others, which are alone or stuck. A real excursion has several values in a row."""
    distinct = np.unique(values[~np.isnan(values)])
    trimmed = max(len(distinct) // 100, 2)
    if len(distinct) >= 10:
        low, high = distinct[trimmed], distinct[-1 - trimmed]
    else:  # a few levels
        low, high = np.nanquantile(values, [RARE, 1 - RARE]) if distinct.size else (0, 0)
    far = np.abs(values - (low + high) / 2) > (FAR_OUT * (high - low) or np.inf)
    moves = far[1:] & far[:-1] & (values[1:] != values[:-1])
    runs = np.cumsum(np.diff(far, prepend=False))
    return far & (np.bincount(runs[1:], moves, runs[-1] + 1)[runs] < 2) & (far.mean() <= RARE)


def _tidy(column: pd.Series) -> pd.Series:
    return as_text(column).str.lower().str.replace("−", "-").replace(FLAGS)


def _own_mark(text: pd.Series) -> str | None:
    """The decimal mark that more of a column's cells need. 1.000 and 1,000 could have either."""
    marked = text[text.str.contains("[.,]")]
    if not marked.str.contains(",").any() and marked[:100].str.fullmatch(r"[-+]?(0?\.\d*|\d+\.\d\d?)").any():
        return "."  # the usual case, found quickly
    points, commas = (int(marked.str.fullmatch(_spelling(mark)).sum()) for mark in ".,")
    return None if points == commas else "." if points > commas else ","


def _files_mark(cells: Cells, text: pd.Series) -> str:
    """For a column that does not show its own: the mark of the other columns."""
    unclear = text[text.str.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")]
    if unclear.empty:
        return "."
    written = "," if "," in unclear.iloc[0] else "."
    shown = {_own_mark(_tidy(x)) if x.dtype.kind == "O" else None for _, x in cells.frame.items()} - {None}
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
