"""A table's cells under their columns' names. Pandas parses; this finds the delimiter, and where the rows begin."""

import csv
import io
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from environments.names import suggest
from worldmodel.errors import InputError, brief
from worldmodel.extras import require_extra
from worldmodel.host_memory import free_host_memory, in_words

DELIMITERS = "\t;|,"  # the comma last, as it may be a decimal mark
LINES_SEARCHED = 100
BYTES_PER_BYTE = 30  # of memory, while a file's cells are text
STAMP = re.compile(r"\s*(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?:\d\d|(\d\d?[- ][A-Z]\w+|[A-Z]\w+ \d\d?,?)[- ]\d{4})")
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "<na>"}
_FLAGS = {"true": "1", "false": "0"}


@dataclass
class Cells:
    frame: pd.DataFrame  # with names that are text, and indexed by the numbers of its lines or rows
    format: str
    delimiter: str | None = None
    notes: list[str] = field(default_factory=list)

    def where(self, row: int) -> str:
        return f"{'line' if self.delimiter else 'row'} {self.frame.index[row]:,}"

    def position(self, name: str) -> int | None:
        """That of the column with this name, whatever its case, or with this number."""
        names = list(self.frame)
        found = [i for i, own in enumerate(names) if own == name]
        found = found or [i for i, own in enumerate(names) if own.casefold() == name.casefold()]
        if found[1:]:
            raise InputError(f"its columns {found[0]} and {found[1]} are both called {name}; rename one")
        return found[0] if found else int(name) if name.isdecimal() and int(name) < len(names) else None

    def column(self, name: str) -> pd.Series:
        if (position := self.position(name)) is None:
            raise InputError(f"it has no column {brief(name)}; {suggest(name, list(self.frame))}")
        return self.frame.iloc[:, position]

    def numbers(self, names: list[str]) -> np.ndarray:
        """[N, columns], with NaN for an empty cell."""
        columns = [self.column(name) for name in names]
        texts = {i: _tidy(x) for i, x in enumerate(columns) if not pd.api.types.is_numeric_dtype(x)}
        has_commas = self._has_decimal_commas(list(texts.values()))
        values = np.empty((len(self.frame), len(names)))
        for i, column in enumerate(columns):
            if (text := texts.get(i)) is not None:
                swapped = text.str.translate(str.maketrans(",.", ".,")) if has_commas else text
                column = pd.to_numeric(swapped, errors="coerce")
                if (wrong := np.flatnonzero(column.isna() & ~text.isin(_MISSING))).size:
                    cell, why = brief(str(columns[i].iloc[wrong[0]])), " beside decimal commas" * has_commas
                    raise InputError(f"{names[i]} is {cell} in {self.where(wrong[0])}, which is no number{why}")
            values[:, i] = column.to_numpy(float, na_value=np.nan)
        return values

    def _has_decimal_commas(self, columns: list[pd.Series]) -> bool:
        found = pd.concat([pd.Series(dtype=str), *(x[x.str.fullmatch(r"[-+]?\d*,\d+(e[-+]?\d+)?")] for x in columns)])
        if len(found) and self.delimiter != ";" and found.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all():
            raise InputError(f"in {found.iloc[0]}, the comma could mark decimals or thousands; write it without one")
        return bool(len(found))


def of_data_frame(frame: pd.DataFrame, kind: str = "DataFrame") -> Cells:
    """An index that has a name, or holds times, is a column too. It comes last, so the others keep their numbers."""
    is_column = any(frame.index.names) or isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex)
    index = [frame.index.to_frame(index=False).rename(columns={0: "time"})] if is_column else []
    frame = pd.concat(
        [frame.reset_index(drop=True), *(x.drop(columns=frame.columns, errors="ignore") for x in index)], axis=1
    )
    return Cells(frame.set_axis([str(name).strip() for name in frame], axis=1), kind)


def read_parquet(path: Path) -> Cells:
    require_extra("pyarrow", "datasets", "Parquet")
    from pyarrow.parquet import read_metadata

    metadata = read_metadata(path)
    _check_fits(24 * metadata.num_rows * metadata.num_columns)
    return of_data_frame(pd.read_parquet(path), "Parquet")


def read_csv(path: Path, wanted: list[str], encoding: str | None) -> Cells:
    """The header is the first line that holds the `wanted` names. If they are all numbers, there need be none."""
    _check_fits(BYTES_PER_BYTE * path.stat().st_size)
    lines = {n: x for n, x in enumerate(re.split("\r\n|\r|\n", _text(path, encoding)), 1) if x.strip()}
    texts = list(lines.values())
    if not texts:
        raise InputError("it is empty")
    middle = texts[len(texts) // 2 :][:LINES_SEARCHED]
    delimiter = next((x for x in DELIMITERS if np.median([len(_split(line, x)) for line in middle]) > 1), " ")
    top = [_split(line, delimiter) for line in texts[:LINES_SEARCHED]]
    header, first = _header_and_first_row(top, wanted)
    width = max(len(header), *(len(_split(line, delimiter)) for line in (*texts[first:][:LINES_SEARCHED], *middle)))
    body = "\n".join(["\n" * (list(lines)[first] - 1) + texts[first], *texts[first + 1 :]])
    try:
        frame = pd.read_csv(
            io.StringIO(body), sep=r"\s+" if delimiter == " " else delimiter, header=None, names=range(width),
            dtype=str, na_filter=False, skipinitialspace=True,
        )  # fmt: skip
    except pd.errors.ParserError as error:
        raise InputError(f"its rows are not alike: {str(error).rpartition('error: ')[2].strip()}") from None
    if len(frame) == len(texts) - first:  # unless a cell holds a line break
        frame.index = list(lines)[first:]
    frame = frame.fillna("")
    used = max(len(header), 1 + max((i for i in frame if (frame[i] != "").any()), default=0))
    cells = Cells(
        frame.iloc[:, :used].set_axis([*header, *map(str, range(len(header), used))], axis=1), "CSV", delimiter
    )
    if header and used > len(header):
        _check_spare_cells(cells, len(header))
    return cells


def _text(path: Path, encoding: str | None) -> str:
    """Without an `encoding`, a byte order mark decides, and else it is UTF-8."""
    content = path.read_bytes()
    try:
        return content.decode(encoding or json.detect_encoding(content)).removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"there is no encoding {brief(encoding)}") from None
    except UnicodeError:
        raise InputError(
            f"it is no text in {encoding or 'UTF-8'}; name its encoding, such as --encoding cp1252 for Excel"
        ) from None


def _split(line: str, delimiter: str) -> list[str]:
    line = line[: csv.field_size_limit()].strip(" ")
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _header_and_first_row(top: list[list[str]], wanted: list[str]) -> tuple[list[str], int]:
    """Any title above the header is skipped, and so are lines of units below it."""
    names = {name.casefold() for name in wanted if not name.isdecimal()}
    header: list[str] = []
    start = 0
    if names or not wanted:
        lines = [[x.removeprefix("#").strip() for x in row[:1]] + row[1:] for row in top]
        lines = [row[1:] if own[0] == "#" else row for row, own in zip(lines, top, strict=True)]
        at = max(
            range(len(top)),
            key=lambda i: (
                len(names & {x.casefold() for x in lines[i]}),
                not all(map(_is_number, top[i])),
                len(top[i]),
            ),
        )
        header, start = lines[at], at + 1
        while header and not header[-1]:
            header = header[:-1]
        if all(_is_number(x) or not x or STAMP.match(x) for x in header):
            raise InputError(f"it has no header, so choose its columns by number, from 0 to {len(top[-1]) - 1}")
    elif top[0][-2:] == [str(len(top[0]) - 2 - (not top[0][0]) + i) for i in (0, 1)] and top[0][not top[0][0]] == "0":
        header, start = top[0], 1  # as pandas numbers the columns
    least = 1 + max((int(name) for name in wanted if name.isdecimal() and int(name) < len(top[-1])), default=0)
    for number, row in enumerate(top[start:], start):
        chosen = row if header else [row[int(x)] for x in wanted if int(x) < min(least, len(row))]
        if len(row) >= least and (any(map(_is_number, chosen)) or not chosen):
            return header, number
    raise InputError(f"it has no row of numbers in its first {len(top)} lines")


def _check_spare_cells(cells: Cells, named: int) -> None:
    """With fewer names than cells, either the first cells have none, as R's row names do, or the last."""
    first, problem = cells.frame.iloc[0], f"its rows have {cells.frame.shape[1]} cells, and its header {named} names"
    is_aligned = STAMP.match(first.iloc[0]) and re.search("time|date", str(cells.frame.columns[0]), re.IGNORECASE)
    has_points = cells.delimiter != "," or cells.frame.iloc[:LINES_SEARCHED, 1:].map(lambda x: "." in x).any(axis=None)
    if not (is_aligned and has_points):
        raise InputError(f"{problem}, so it is unclear which is which; name them all, or choose columns by number")
    cells.notes.append(f"{problem}; as both begin with the time, the names are taken to be those of the first {named}")


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+−]?[.,]?\d[\d.,]*(e[-+]?\d+)?|true|false", cell.lower()))


def _tidy(column: pd.Series) -> pd.Series:
    return column.astype(str).fillna("").str.strip().str.lower().str.replace("−", "-").replace(_FLAGS)


def _check_fits(size: int) -> None:
    if size > (free := free_host_memory()):
        raise InputError(f"it needs about {in_words(size)} of memory to be read, and {in_words(free)} is free")
