"""A table's cells, from whatever holds them. A file's content decides, not its name."""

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
from worldmodel.datasets.tables.cells import Cells, as_text, check_fits, header_and_first_row, names_among, names_held
from worldmodel.datasets.tables.text import LONGEST_PREAMBLE, read_csv
from worldmodel.errors import InputError, brief, require_extra

ZIP_MARK, OLD_EXCEL_MARK = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


def read_cells(source: str, wanted: list[str], options: DatasetOptions) -> Cells:
    if (frame := data_frame_at(source)) is not None:
        return _of_data_frame(frame)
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


def _of_data_frame(frame: pd.DataFrame, kind: str = "DataFrame") -> Cells:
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
    return _of_data_frame(pd.read_parquet(path), "Parquet")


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
