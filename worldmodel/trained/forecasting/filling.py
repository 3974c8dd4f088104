"""`forecast`: filling in the observations that a table leaves empty."""

import math
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from worldmodel.analysis.export import inert_text
from worldmodel.config.data_frames import as_path
from worldmodel.config.options.replay import DatasetOptions, parse_dataset
from worldmodel.datasets.tables.cells import FLAGS, as_text
from worldmodel.datasets.tables.logs import Log, read_log
from worldmodel.errors import InputError, blaming_file
from worldmodel.results.fitted import read_fitted
from worldmodel.results.outputs import check_output, files_read
from worldmodel.runtime.files import replacing
from worldmodel.trained.forecasting.forecaster import Forecaster
from worldmodel.trained.forecasting.intervals import DEVIATIONS
from worldmodel.trained.forecasting.plans import Filled, fill
from worldmodel.trained.stored import PathLike, StoredRun

READING = ("time", "missing", "decimal", "sheet", "encoding")
DIGITS = 7  # that float32 has


def forecast(
    path: PathLike,
    table: PathLike | pd.DataFrame,
    output: PathLike | None = None,
    *,
    plug_ins: Iterable[Any] = (),
    trust_code: bool = False,
    overwrite: bool = False,
    **reading: Any,
) -> pd.DataFrame:
    """The `table`, with a fitted run's forecasts in its empty observations.

    It is laid out as the fitted one was. `NAME_low` and `NAME_high` are added, for a 90% interval. `reading` takes
    `time`, `missing`, `decimal`, `sheet` and `encoding`, as a config's `dataset` does.
    """
    stored = StoredRun(path, trust_code=trust_code, plug_ins=plug_ins)
    if (fitted := read_fitted(stored.folder)) is None:
        raise InputError(f"{path} was not made by `worldmodel fit`, or that did not finish")
    forecaster, source = Forecaster(stored.policy(0), fitted), str(as_path(table))
    options = forecaster.setup.config.dataset
    intervals = forecaster.intervals
    assert options is not None and intervals is not None
    if output is not None:
        read = files_read([path, source, *options.paths])
        check_output(Path(output).expanduser(), (".csv",), "forecast", overwrite, read)
    if not options.observations:
        raise InputError("this model was fitted on arrays, not on a table; forecast with worldmodel.load_model")
    plan_options = _for_a_plan(options, source, reading)
    with blaming_file(source):
        log = read_log(plan_options, fitted["step"], np.column_stack([intervals.low, intervals.high]))
        _check_names_are_free(log)
        found = fill(log, forecaster)
    for note in (*log.notes, *found.notes, *_rows_left_out(log)):
        warnings.warn(f"{source}: {note}", stacklevel=2)

    filled, width = _filled_table(log, found), log.tables[0].cells.frame.shape[1]
    if isinstance(table, pd.DataFrame):  # its index was read as further columns
        filled = filled.iloc[:, np.r_[: table.shape[1], width : filled.shape[1]]]
        filled = filled.set_axis([*table.columns, *filled.columns[table.shape[1] :]], axis=1).set_axis(table.index)
    if output is not None:
        with replacing(Path(output).expanduser(), "forecast") as file:
            inert_text(filled).to_csv(file, index=not isinstance(filled.index, pd.RangeIndex))
    return filled


def _for_a_plan(fitted: DatasetOptions, source: str, reading: dict[str, Any]) -> DatasetOptions:
    """Its columns are the log's, but it may have been saved by another program, and need not have the time."""
    if unknown := sorted(set(reading) - set(READING)):
        raise InputError(f"forecast takes no argument {unknown[0]}")
    kept = {name: getattr(fitted, name) for name in ("observations", "actions", "episode", "missing", "encoding")}
    return parse_dataset(kept | {"path": source, "time": fitted.time and "auto"} | reading)


def _check_names_are_free(log: Log) -> None:
    cells = log.tables[0].cells
    own = [cells.frame.columns[cells.position(name)] for name in log.tables[0].names[: np.sum(~log.is_action)]]
    if taken := [f"{name}_{end}" for name in own for end in ("low", "high") if f"{name}_{end}" in cells.frame]:
        raise InputError(f"its column {taken[0]} has the name that an interval's end gets; rename or remove it")


def _rows_left_out(log: Log) -> list[str]:
    cells = log.tables[0].cells
    firsts = {why: row for row, why in sorted(cells.left_out.items(), reverse=True)}
    return [f"rows {why} are passed over, the first in {cells.where(row)}" for why, row in firsts.items()]


def _filled_table(log: Log, found: Filled) -> pd.DataFrame:
    """In the table's own order. Its other columns stay as they were written."""
    table = log.tables[0]
    frame = table.cells.frame.reset_index(drop=True)
    for column, (name, written) in enumerate(zip(table.names, table.values.T, strict=True)):
        position = table.cells.position(name)
        if log.is_action[column]:
            is_text = frame.dtypes.iloc[position].kind == "O" and table.cells.format != "DataFrame"
            if is_text and not as_text(frame.iloc[:, position]).str.lower().isin(FLAGS).any():
                frame.isetitem(position, written)  # with decimal points, as the forecasts have
            continue
        mean, low, high = np.where(np.isnan(written), _at_rows(log, found, column), np.nan)
        frame.isetitem(position, np.where(np.isnan(written), mean, written))
        frame[[f"{frame.columns[position]}_{end}" for end in ("low", "high")]] = np.column_stack([low, high])
    return frame


def _at_rows(log: Log, found: Filled, column: int) -> np.ndarray:
    """[3, the table's rows]: the forecast and its interval's ends. NaN between two readings that are a step apart."""
    times, means = log.rows.times, found.means[:, column]
    is_forecast = np.interp(times, log.grid.times, np.isnan(log.values[:, column])) > 0
    is_forecast &= times >= log.grid.times[np.searchsorted(log.grid.episodes, log.rows.episodes)]
    mean = np.where(is_forecast, np.interp(times, log.grid.times, means), np.nan)
    share = np.interp(times, log.grid.times, np.arange(len(means))) % 1  # of the step that a row lies in
    following = np.searchsorted(log.grid.times, times).clip(max=len(means) - 1)
    unknown_course = DEVIATIONS * found.changes[column] * np.sqrt(share * (1 - share))
    half_width = np.hypot(found.half_widths[following, column], unknown_course)
    at_rows = np.full((3, len(log.tables[0].values)), np.nan)
    at_rows[:, log.rows.rows] = mean, mean - half_width, mean + half_width
    scale = max(np.nanmax(means) - np.nanmin(means), 1e-6 * np.nanmax(np.abs(means)))
    return at_rows.round(DIGITS - math.ceil(math.log10(scale or 1)))  # no false digits
