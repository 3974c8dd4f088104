"""A table's cells under their columns' names, and where its header and its rows begin."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from environments.names import suggest
from worldmodel.datasets.tables import columns_called
from worldmodel.errors import InputError, brief
from worldmodel.runtime.host_memory import free_host_memory, in_words

FLAGS = {"true": "1", "false": "0", "on": "1", "off": "0", "yes": "1", "no": "0", "open": "1", "closed": "0"}
MISSING = {"", "nan", "nat", "na", "n/a", "null", "none", "<na>", "-", "--", "---", "?"}
MISSING |= {"#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#null!"}  # a spreadsheet's
NUMBER = r"[-+−]?[.,]?\d[\d.,' \xa0]*(?:e[-+]?\d+)?|" + "|".join(FLAGS)
STAMP = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4})(?!\.?\d)"  # 2024-01-31, 31.01.24
    r"|\d{4}-\d\d$|\d{8}[T _]\d\d:?\d\d"  # 2024-01, 20240131T1200
    r"|\d+:\d\d|\d+ days? "  # 12:00, 0 days 12:00:00
    r"|(\w{3,9},? )?(\d\d?\.?[- /]?[^\W\d]{3,9}\.?|[^\W\d]{3,9}\.? +\d\d?,?)[- /]\d\d"  # 31-Jan-24, Wed Jan 31, 2024
)


@dataclass
class Cells:
    frame: pd.DataFrame  # with names that are text, and indexed by the numbers of its lines or rows
    format: str
    delimiter: str | None = None
    notes: list[str] = field(default_factory=list)
    left_out: dict[int, str] = field(default_factory=dict)  # why, for the rows that are no data

    def where(self, row: int) -> str:
        return f"{'line' if self.delimiter else 'row'} {self.frame.index[row]:,}"

    def position(self, name: str) -> int | None:
        """That of the column with this name, whatever its case, or with this number."""
        names = list(self.frame)
        found = columns_called(name, names)
        if found[1:]:
            raise InputError(f"its columns {found[0]} and {found[1]} are both called {name}; rename one")
        if found:
            return found[0]
        return int(name) if name.isdecimal() and int(name) < len(names) else None

    def column(self, name: str) -> pd.Series:
        if (position := self.position(name)) is None:
            raise InputError(f"it has no column {brief(name)}; {suggest(name, list(self.frame))}")
        return self.frame.iloc[:, position]

    def leave_out(self, rows: Iterable[int], why: str) -> None:
        self.left_out = dict.fromkeys(map(int, rows), why) | self.left_out

    @property
    def is_data(self) -> np.ndarray:
        return ~np.isin(np.arange(len(self.frame)), list(self.left_out))


def as_text(column: pd.Series) -> pd.Series:
    return column.astype(str).fillna("").str.strip()


def is_value(cell: str) -> bool:
    return bool(re.fullmatch(NUMBER, cell.lower()) or STAMP.match(cell))


def names_among(wanted: Iterable[str]) -> set[str]:
    """Those that are no columns' numbers."""
    return {name.casefold() for name in wanted if not name.isdecimal()}


def names_held(row: list[str], wanted: Iterable[str]) -> int:
    return len(names_among(wanted) & {cell.casefold() for cell in _as_header(row)})


def header_and_first_row(rows: Sequence[list[str]], wanted: list[str], width: int) -> tuple[list[str], int]:
    """The header holds the `wanted` names. A preamble above it is skipped, and so are units below it.

    `width` is the number of cells in the last rows. If all that is wanted are numbers, there need be no header.
    """
    if wanted and not names_among(wanted):
        return _without_names(rows, [int(number) for number in wanted], width)

    def fitness(at: int) -> tuple[int, bool, bool]:
        return names_held(rows[at], wanted), not any(map(is_value, rows[at])), len(rows[at]) >= width - 1

    # From the last, as a preamble may list the names too; but a header that returns among the rows is the same.
    best = rows[max(reversed(range(len(rows))), key=fitness)]
    at, header = rows.index(best), _as_header(best)
    if all(is_value(name) or not name for name in header):
        raise InputError(f"it has no header, so choose its columns by number, from 0 to {width - 1}")
    for first in range(at + 1, len(rows)):
        if not _are_units(rows[first], header, wanted):
            return header, first
    raise InputError("it has no row of numbers below its header")


def check_fits(size: int) -> None:
    if size > (free := free_host_memory()):
        raise InputError(f"it needs about {in_words(size)} of memory to be read, and {in_words(free)} is free")


def _are_units(row: list[str], header: list[str], wanted: list[str]) -> bool:
    """They have words and no number; or mostly words, also under a wanted name, as a unit may be 1."""
    is_word = [not is_value(cell) and cell.lower() not in MISSING for cell in row]
    named = any(word and name.casefold() in names_among(wanted) for word, name in zip(is_word, header, strict=False))
    values = sum(map(is_value, row))
    return any(is_word) and (not values or (named and sum(is_word) > values and not any(map(STAMP.match, row))))


def _as_header(row: list[str]) -> list[str]:
    """Without the # that NumPy puts before it, or empty cells after it."""
    names = row[1:] if row[:1] == ["#"] else [*(cell.removeprefix("#").strip() for cell in row[:1]), *row[1:]]
    while names and not names[-1]:
        names = names[:-1]
    return names


def _without_names(rows: Sequence[list[str]], numbers: list[int], width: int) -> tuple[list[str], int]:
    count = [str(number) for number in range(width)]
    if rows[0] in (count, ["", *count[:-1]]):  # as pandas numbers the columns
        return rows[0], 1
    for first, row in enumerate(rows):
        chosen = [row[number] for number in numbers if number < len(row)] or row
        is_row = all(is_value(cell) or cell.lower() in MISSING for cell in chosen) and any(map(is_value, row))
        if is_row and len(row) > min(max(numbers), width - 1):
            return [], first
    raise InputError("it has no row of numbers")
