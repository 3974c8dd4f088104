"""A table's cells, from whatever holds them. A file's content decides, not its name.

Pandas parses text, once the delimiter is found, and the quotes and names that would mislead it.
"""

import csv
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from environments.names import suggest
from worldmodel.config.data_frames import data_frame_at
from worldmodel.config.options.replay import DatasetOptions
from worldmodel.datasets.tables.cells import (
    STAMP,
    Cells,
    as_text,
    check_fits,
    header_and_first_row,
    is_value,
    names_among,
    names_held,
)
from worldmodel.errors import InputError, brief, require_extra

ZIP_MARK, OLD_EXCEL_MARK = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
DELIMITERS = "\t;|,"  # the comma last, as it may be a decimal mark
LONGEST_PREAMBLE, SAMPLE = 5000, 100  # lines
BYTES_PER_BYTE = 30  # of memory, while a file's cells are text
_COUNTS_ITSELF = re.compile(r"(?i).*(time|date|step|sample|index|count).*|[tkin]|no|nr|id|row")


def read_cells(source: str, wanted: list[str], options: DatasetOptions) -> Cells:
    if (frame := data_frame_at(source)) is not None:
        return of_data_frame(frame)
    path = Path(source).expanduser()
    with path.open("rb") as file:
        mark = file.read(16)
    if mark.startswith(b"PAR1"):
        return _read_parquet(path)
    if mark.startswith((b"MATLAB 5.0 MAT", b"MATLAB 7.3 MAT")):
        return _read_matlab(path, wanted)
    if mark.startswith((ZIP_MARK, OLD_EXCEL_MARK)):
        return _read_workbook(path, wanted, options.sheet)
    return read_csv(path, wanted, options.encoding)


def of_data_frame(frame: pd.DataFrame, kind: str = "DataFrame") -> Cells:
    """An index is a column too, unless it is nameless numbers. It comes last, so the others keep their numbers."""
    index, frame = frame.index, frame.reset_index(drop=True)
    if any(index.names) or index.dtype.kind not in "biuf":
        columns = index.to_frame(index=False).rename(columns={0: "index" if "time" in frame else "time"})
        frame = pd.concat([frame, columns.drop(columns=frame.columns, errors="ignore")], axis=1)
    return Cells(frame.set_axis([str(name).strip() for name in frame], axis=1), kind)


def _read_parquet(path: Path) -> Cells:
    require_extra("pyarrow", "datasets", "Parquet")
    from pyarrow.parquet import read_metadata

    metadata = read_metadata(path)
    check_fits(24 * metadata.num_rows * metadata.num_columns)
    return of_data_frame(pd.read_parquet(path), "Parquet")


def _read_workbook(path: Path, wanted: list[str], sheet: str | None) -> Cells:
    """The one sheet that has the `wanted` names, unless the `sheet` is named."""
    from python_calamine import CalamineError

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_fits(10 * sum(entry.file_size for entry in archive.infolist()))
    try:
        with path.open("rb") as file:
            read = pd.read_excel(file, sheet_name=None, header=None, dtype=object, na_filter=False, engine="calamine")
    except CalamineError as error:
        raise InputError(f"it is no workbook that can be read ({error})") from error
    sheets = {name: frame.map(_as_written).apply(as_text) for name, frame in read.items() if not frame.empty}
    if not sheets:
        raise InputError("it is empty")
    if sheet is not None and sheet not in sheets:
        raise InputError(f"it has no sheet {brief(sheet)} with cells; {suggest(sheet, list(sheets))}")
    tops = {name: sheets[name][:LONGEST_PREAMBLE].to_numpy().tolist() for name in ([sheet] if sheet else sheets)}
    held = {name: max(names_held(row, wanted) for row in top) for name, top in tops.items()}
    best = [name for name in held if held[name] == max(held.values())]
    if best[1:] and held[best[0]] == len(names_among(wanted)):
        raise InputError(f"its sheets {' and '.join(best[:2])} could each be the log; name one with --sheet")
    frame = sheets[best[0]]
    header, first = header_and_first_row(tops[best[0]], wanted, frame.shape[1])
    names = [*header, *map(str, range(len(header), frame.shape[1]))]
    frame = frame.set_axis(names, axis=1).set_axis(frame.index + 1)
    return Cells(frame.iloc[first:], "workbook")


def _as_written(cell: Any) -> Any:
    """The number 1.125 gets a fourth decimal, so that its point cannot be taken to part thousands."""
    return f"{cell}0" if isinstance(cell, float) and re.search(r"\.\d{3}$", str(cell)) else cell


def _read_matlab(path: Path, wanted: list[str]) -> Cells:
    """Its columns are those that are as long as the `wanted` ones."""
    from scipy.io import loadmat, matlab, whosmat

    try:
        check_fits(32 * sum(int(np.prod(shape)) for _, shape, _ in whosmat(path, appendmat=False)))
        columns = dict(_columns_in(loadmat(path, appendmat=False, simplify_cells=True)))
    except NotImplementedError:
        raise InputError("MATLAB's format 7.3 is not read; save it with the option -v7") from None
    except matlab.MatReadError as error:
        raise InputError(f"the file is cut short or damaged ({error})") from error
    if not columns:
        raise InputError("it holds no vector or matrix of numbers; save a MATLAB table with writetable")
    lengths = {name: len(values) for name, values in columns.items() if name.casefold() in names_among(wanted)}
    if len(set(lengths.values())) > 1:
        raise InputError("its columns differ in length: " + ", ".join(f"{x} has {n:,}" for x, n in lengths.items()))
    length = Counter(lengths.values() or map(len, columns.values())).most_common(1)[0][0]
    frame = pd.DataFrame({name: values for name, values in columns.items() if len(values) == length})
    return Cells(frame.set_axis(frame.index + 1), "MATLAB")


def _columns_in(variables: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """A struct's fields are `name.field`, and a matrix's columns `name.1`, `name.2` and so on."""
    for name, value in variables.items():
        if isinstance(value, dict):
            yield from _columns_in(value, f"{prefix}{name}.")
        elif isinstance(value, np.ndarray) and value.ndim == 1 and value.size and isinstance(value[0], str):
            yield prefix + name, value
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size and value.ndim in (1, 2):
            values = value.astype(float)
            if values.ndim == 1:
                yield prefix + name, values
            else:
                columns = values.T if len(values) >= values.shape[1] else values
                yield from ((f"{prefix}{name}.{number}", column) for number, column in enumerate(columns, 1))


def read_csv(path: Path, wanted: list[str], encoding: str | None) -> Cells:
    check_fits(BYTES_PER_BYTE * path.stat().st_size)
    text = _decoded(path, encoding)
    lines = {number: line for number, line in enumerate(re.split("\r\n|\r|\n", text), 1) if line.strip()}
    if not lines:
        raise InputError("it is empty")
    texts = list(lines.values())
    ending = texts[len(texts) // 2 :][-SAMPLE:]
    delimiter = _delimiter(texts[:LONGEST_PREAMBLE], ending, wanted)
    top = [_split(line, delimiter) for line in texts[:LONGEST_PREAMBLE]]
    header, first = header_and_first_row(top, wanted, _usual_width(ending, delimiter))

    body, numbers = texts[first:], list(lines)[first:]
    usual = _usual_width(body[-SAMPLE:], delimiter)
    width = max(len(header), *(len(_split(line, delimiter)) for line in (*body[:SAMPLE], *ending)))
    body, numbers = _one_for_each_row(body, numbers, delimiter, usual, len(header)) if '"' in text else (body, numbers)
    frame = _parsed(body, numbers, delimiter, width)
    used = max(len(header), 1 + max((i for i in frame if (frame[i] != "").any()), default=0))
    names = [*header, *map(str, range(len(header), used))]
    cells = Cells(frame.iloc[:, :used].set_axis(names, axis=1), "CSV", delimiter)
    if header and used > len(header):
        _name_spare_cells(cells, header, body[0])
    if not text.endswith(("\n", "\r")) and len(_split(body[-1], delimiter)) < min(usual, used):
        cells.leave_out([len(frame) - 1], "that the end of the file cuts short")
    return cells


def _decoded(path: Path, encoding: str | None) -> str:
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


def _usual_width(lines: list[str], delimiter: str) -> int:
    return int(np.quantile([len(_split(line, delimiter)) for line in lines], 0.5, method="higher"))


def _delimiter(top: list[str], ending: list[str], wanted: list[str]) -> str:
    """The one that parts the header's names; for want of names, the first that parts the last lines."""
    named = [line for line in top if any(name.casefold() in line.casefold() for name in wanted if not name.isdecimal())]
    held = {x: max((names_held(_split(line, x), wanted) for line in named), default=0) for x in DELIMITERS}
    if max(held.values()) > 1:
        return max(held, key=held.__getitem__)
    return next((x for x in DELIMITERS if _usual_width(ending, x) > 1), " ")


def _one_for_each_row(
    lines: list[str], numbers: list[int], delimiter: str, width: int, named: int
) -> tuple[list[str], list[int]]:
    """A quote may open a cell of several lines. But where it would swallow whole rows, it is a ditto mark or a slip.

    Rows usually have `width` cells, and the header has `named` ones.
    """

    def plainly(line: str) -> list[str]:
        return line.split() if delimiter == " " else line.split(delimiter)

    def is_row(line: str) -> bool:
        return len(cells := plainly(line)) >= width and any(is_value(cell.strip(' "')) for cell in cells)

    rows: list[str] = []
    starts: list[int] = []
    is_open = False
    for number, line, following in zip(numbers, lines, [*lines[1:], lines[-1]], strict=True):
        is_odd = line.count('"') % 2 == 1
        if is_open:
            if is_row(line) and not is_odd:
                raise InputError(f"the quote in line {starts[-1]:,} is not closed before the next row; remove it")
            rows[-1] += "\n" + line
            is_open = not is_odd
            continue
        cells = plainly(line)
        if len(cells) in (width, named) and (is_row(following) if is_odd else '"' in cells):
            unquoted = (re.sub(r'^ *"(.*)" *$', r"\1", cell) for cell in cells)
            line, is_odd = delimiter.join('"' + cell.replace('"', '""') + '"' for cell in unquoted), False
        rows.append(line)
        starts.append(number)
        is_open = is_odd and _opens(line, delimiter)
    return rows, starts


def _opens(line: str, delimiter: str) -> bool:
    """Whether it ends inside a quoted cell. An inch mark within a cell opens none."""
    lines = [line[: csv.field_size_limit() // 2], "next"]
    return len(list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))) == 1


def _parsed(rows: list[str], numbers: list[int], delimiter: str, width: int) -> pd.DataFrame:
    try:
        frame = pd.read_csv(
            io.StringIO("\n".join(rows)), sep=r"\s+" if delimiter == " " else delimiter, header=None,
            names=range(width), dtype=str, na_filter=False, skipinitialspace=True, skip_blank_lines=False,
        )  # fmt: skip
    except pd.errors.ParserError as error:
        wide = (number for number, row in zip(numbers, rows, strict=True) if len(_split(row, delimiter)) > width)
        line = next(wide, None)
        cause = f"line {line:,} has more than {width} cells" if line else f"a quote in line {numbers[-1]:,} stays open"
        raise InputError(f"its rows are not alike: {cause}") from error
    if len(frame) != len(rows):
        line = next(number for number, row in zip(numbers, rows, strict=True) if _opens(row, delimiter))
        raise InputError(f"the quote in line {line:,} is not closed before the next row; remove it")
    return frame.set_axis(numbers).fillna("")


def _name_spare_cells(cells: Cells, header: list[str], first_line: str) -> None:
    """With fewer names than cells, either the first cells have none, as R's row names do, or the last."""
    frame = cells.frame
    problem = f"its rows have {frame.shape[1]} cells, and its header {len(header)} names"
    if frame.shape[1] == len(header) + 1 and _are_row_names(frame, header[0], first_line):
        cells.frame = frame.set_axis(["", *header], axis=1)
        return
    is_aligned = STAMP.match(frame.iloc[0, 0]) and re.search("time|date", header[0], re.IGNORECASE)
    has_points = cells.delimiter != "," or frame.iloc[:SAMPLE, 1:].map(lambda x: "." in x).any(axis=None)
    if not (is_aligned and has_points):
        raise InputError(f"{problem}, so it is unclear which is which; name them all, or choose columns by number")
    cells.notes.append(f"{problem}; as both begin with the time, the names are those of the first {len(header)}")


def _are_row_names(frame: pd.DataFrame, first_name: str, first_line: str) -> bool:
    """R quotes them, and no number. Bare, they must count the rows, and the first name must fit the second cell."""
    first, second = frame.iloc[:, 0], frame.iloc[:, 1]
    if not first.is_unique or STAMP.match(first.iloc[0]):
        return False
    if first_line.lstrip().startswith('"') and first_line.count('"') < 2 * frame.shape[1]:
        return True
    counts = (pd.to_numeric(first, errors="coerce").diff()[1:] == 1).all()
    second_is_time = STAMP.match(second.iloc[0]) or pd.to_numeric(second, errors="coerce").is_monotonic_increasing
    return bool(counts and (second_is_time or not _COUNTS_ITSELF.fullmatch(first_name)))
