"""`forecast`: filling in the observations that a table leaves empty."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from worldmodel.analysis.export import inert_text
from worldmodel.config.options.replay import DatasetOptions
from worldmodel.data_frames import as_path
from worldmodel.datasets.reading import blaming_file
from worldmodel.datasets.tables.logs import Log, read_log
from worldmodel.errors import InputError
from worldmodel.forecasting.forecaster import Forecaster, read_fitted
from worldmodel.forecasting.held_out import warn_of_new_actions
from worldmodel.loop.data import spaces_of_task
from worldmodel.replay.ring import Transition
from worldmodel.results.files import replacing
from worldmodel.results.outputs import check_output, files_read
from worldmodel.trained.stored import PathLike, StoredRun

MOST_STEPS = 100_000


def forecast(
    path: PathLike,
    table: PathLike | pd.DataFrame,
    output: PathLike | None = None,
    *,
    plug_ins: Iterable[Any] = (),
    trust_code: bool = False,
    overwrite: bool = False,
) -> pd.DataFrame:
    """The `table`, with a fitted run's forecasts in each episode's rows after the last observed one.

    It is laid out as the fitted one was. `NAME_low` and `NAME_high` are added, for a 90% interval.
    """
    stored = StoredRun(path, trust_code=trust_code, plug_ins=plug_ins)
    if (fitted := read_fitted(stored.folder)) is None:
        raise InputError(f"{path} was not made by `worldmodel fit`, or that did not finish")
    forecaster, source = Forecaster(stored.policy(0), fitted), str(as_path(table))
    options = forecaster.setup.config.dataset
    assert options is not None
    if output is not None:
        read = files_read([path, source, options.path])
        check_output(Path(output).expanduser(), (".csv",), "forecast", overwrite, read)
    if not options.observations:
        raise InputError("this model was fitted on arrays, not on a table; forecast with worldmodel.load_model")
    options = options.model_copy(update={"path": source, "reward": None})
    with blaming_file(source):
        log = read_log(options)
        starts, lengths = _spans(log, options)
        rows = _as_rows(log, starts, lengths, forecaster)
    for note in log.cells.notes:
        warnings.warn(f"{source}: {note}", stacklevel=2)
    taken = np.concatenate([np.arange(start, start + length) for start, length in zip(starts, lengths, strict=True)])
    warn_of_new_actions(rows.action[taken], spaces_of_task(forecaster.task), source)
    if lengths.max() > len(fitted["widths"]):
        warnings.warn(
            f"intervals were measured for {len(fitted['widths'])} steps, and may be too narrow beyond", stacklevel=2
        )

    means, halves = forecaster(rows, starts, int(lengths.max()))
    counted = np.arange(lengths.max()) < lengths[:, None]
    filled = _filled(log, options, taken + 1, means[counted], halves[counted])
    if isinstance(table, pd.DataFrame):
        names = [*table.columns, *filled.columns[log.cells.frame.shape[1] :]]
        filled = filled.drop(columns=filled.columns[table.shape[1] : log.cells.frame.shape[1]])
        filled = filled.set_axis(names, axis=1).set_axis(table.index)
    if output is not None:
        with replacing(Path(output).expanduser(), "forecast") as file:
            inert_text(filled).to_csv(file, index=not isinstance(filled.index, pd.RangeIndex))
    return filled


def _spans(log: Log, options: DatasetOptions) -> tuple[np.ndarray, np.ndarray]:
    """The last observed row of each episode that goes on after it, and by how many rows it does."""
    firsts = np.flatnonzero(log.order.starts)
    lasts, observed = np.append(firsts[1:], len(log.actions)) - 1, ~np.isnan(log.observations).any(axis=1)
    starts = np.maximum.reduceat(np.where(observed, np.arange(len(observed)), -1), firsts)
    if (starts < 0).any():
        where = log.cells.where(log.order.rows[firsts[starts.argmin()]])
        raise InputError(f"the episode that begins in {where} has no row with all its observations to start from")
    if not (open_ended := starts < lasts).any():
        raise InputError(
            f"there is nothing to forecast: add rows with {', '.join(options.actions or ())}, and empty observations"
        )
    if (lasts - starts).max() > MOST_STEPS:
        raise InputError(f"a forecast is limited to {MOST_STEPS:,} steps")
    return starts[open_ended], (lasts - starts)[open_ended]


def _as_rows(log: Log, starts: np.ndarray, lengths: np.ndarray, forecaster: Forecaster) -> Transition:
    """One for each of the table's. What is missing before a start cuts its history there."""
    actions, needed = forecaster.task.actions, np.zeros(len(log.actions), bool)
    for start, length in zip(starts, lengths, strict=True):
        needed[start : start + length] = True
    known, breaks = ~np.isnan(log.actions).any(axis=1), np.append((log.order.starts | log.order.after_gap)[1:], True)
    numbers = np.where(known[:, None], log.actions, actions.low[None]).reshape(-1, *actions.shape)
    illegal = actions.are_outside(numbers).any(axis=1) & bool(actions.counts)
    for wrong, problem in (
        (needed & ~known, "has no action, and the forecast needs it"),
        (needed & breaks, "is followed by a gap in time, which the model cannot step across"),
        (illegal, f"has an action that the model does not know; its are {actions.in_words()}"),
    ):
        if wrong.any():
            raise InputError(f"{log.cells.where(log.order.rows[wrong.argmax()])} {problem}")
    obs, lost = np.nan_to_num(log.observations).astype(np.float32), ~known | np.isnan(log.observations).any(axis=1)
    zeros = np.zeros(len(obs), np.float32)
    columns = obs, actions.from_numbers(numbers), zeros, np.roll(obs, -1, axis=0), zeros > 0, breaks | (lost & ~needed)
    return Transition(*columns)


def _filled(log: Log, options: DatasetOptions, rows: np.ndarray, means: np.ndarray, halves: np.ndarray) -> pd.DataFrame:
    """In the table's own order. Its other columns stay as they were written."""
    frame, back = log.cells.frame.reset_index(drop=True), np.argsort(log.order.rows)
    mean, half = np.full((2, *log.observations.shape), np.nan)
    mean[rows], half[rows] = (
        x.astype(np.float32).astype(str).astype(float) for x in (means, halves)
    )  # no false digits
    for name, values in zip(options.actions or (), log.actions[back].T, strict=True) if log.cells.delimiter else ():
        frame.isetitem(log.cells.position(name), values)
    for name, real, own, width in zip(
        options.observations or (), *(x[back].T for x in (log.observations, mean, half)), strict=True
    ):
        frame.isetitem(position := log.cells.position(name), np.where(np.isnan(real), own, real))
        for end, values in (("low", own - width), ("high", own + width)):
            frame[f"{frame.columns[position]}_{end}"] = values.astype(np.float32)
    return frame
