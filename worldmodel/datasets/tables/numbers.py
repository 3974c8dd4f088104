"""From cells to numbers: decimal marks, thousands and switches."""

import numpy as np
import pandas as pd

from worldmodel.datasets.tables.cells import FLAGS, MISSING, Cells, as_text
from worldmodel.errors import InputError, brief

_SPACES = "[ '\xa0\u202f]"  # between thousands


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
