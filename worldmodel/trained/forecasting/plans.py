"""`forecast`: every observation that a plan leaves empty, from all of those that it gives."""

import math
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from environments.contract import Discrete
from worldmodel.analysis.export import inert_text
from worldmodel.config.data_frames import as_path
from worldmodel.config.options.replay import DatasetOptions, parse_dataset
from worldmodel.datasets.tables.cells import FLAGS, as_text
from worldmodel.datasets.tables.logs import Log, read_log
from worldmodel.errors import InputError, blaming_file
from worldmodel.loop.data import COLUMNS
from worldmodel.maths.distributions import DEVIATIONS
from worldmodel.replay.ring import Transition
from worldmodel.results.fitted import read_fitted
from worldmodel.results.outputs import check_output, files_read
from worldmodel.runtime.cache import keep_compilations
from worldmodel.runtime.files import replacing
from worldmodel.trained.forecasting.forecaster import Forecaster
from worldmodel.trained.stored import PathLike, StoredRun

READING = ("time", "missing", "decimal", "sheet", "encoding")
DIGITS = 7  # that float32 has
MOST_STEPS = 100_000
WORTH_SAYING = 0.02  # of a range


class Filled(NamedTuple):
    """At the times of the plan's grid."""

    means: np.ndarray  # [G, O]: the readings, and the forecasts where there are none
    half_widths: np.ndarray  # [G, O]: 0 for a reading
    notes: list[str]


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
    """The `table`, with forecasts in its empty observations, and `NAME_low` and `NAME_high` for 90% intervals.

    Args:
        path: A run folder that `fit` made.
        table: A file or DataFrame laid out as the fitted one was, whose last rows have only actions and inputs.
        output: A .csv to write the result to.
        plug_ins: The classes and functions of yours that the fit was given.
        trust_code: Import any `module:name` that the stored run names.
        overwrite: Replace even a file that `forecast` did not write.
        **reading: `time`, `missing`, `decimal`, `sheet` and `encoding`, as in a config's `dataset`.

    Example:
        worldmodel.forecast("runs/tank", "tomorrow.csv")[["level_low", "level", "level_high"]]
    """
    keep_compilations()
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

    filled, width = _filled_table(log, found, intervals.changes), log.tables[0].cells.frame.shape[1]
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
    kept = {name: getattr(fitted, name) for name in (*COLUMNS, "missing", "encoding")}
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


def _filled_table(log: Log, found: Filled, changes: np.ndarray) -> pd.DataFrame:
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
        mean, low, high = np.where(np.isnan(written), _at_rows(log, found, column, changes[column]), np.nan)
        frame.isetitem(position, np.where(np.isnan(written), mean, written))
        frame[[f"{frame.columns[position]}_{end}" for end in ("low", "high")]] = np.column_stack([low, high])
    return frame


def _at_rows(log: Log, found: Filled, column: int, change: float) -> np.ndarray:
    """[3, the table's rows]: the forecast and its interval's ends. NaN between two readings that are a step apart."""
    times, means = log.rows.times, found.means[:, column]
    is_forecast = np.interp(times, log.grid.times, np.isnan(log.values[:, column])) > 0
    is_forecast &= times >= log.grid.times[np.searchsorted(log.grid.episodes, log.rows.episodes)]
    mean = np.where(is_forecast, np.interp(times, log.grid.times, means), np.nan)
    share = np.interp(times, log.grid.times, np.arange(len(means))) % 1  # of the step that a row lies in
    following = np.searchsorted(log.grid.times, times).clip(max=len(means) - 1)
    unknown_course = DEVIATIONS * change * np.sqrt(share * (1 - share))  # within a step, as of a random walk
    half_width = np.hypot(found.half_widths[following, column], unknown_course)
    at_rows = np.full((3, len(log.tables[0].values)), np.nan)
    at_rows[:, log.rows.rows] = mean, mean - half_width, mean + half_width
    scale = max(np.nanmax(means) - np.nanmin(means), 1e-6 * np.nanmax(np.abs(means)))
    return at_rows.round(DIGITS - math.ceil(math.log10(scale or 1)))  # no false digits


def fill(log: Log, forecaster: Forecaster) -> Filled:
    """A reading between two steps moves the next step's forecast by as much as it differs from its own."""
    found, values = _filled(log, forecaster), log.values.copy()
    following = np.searchsorted(log.grid.times, log.rows.times).clip(max=len(values) - 1)
    is_between = log.grid.follows[following] & (log.rows.times < log.grid.times[following])
    for column, means in enumerate(found.means.T):
        misses = log.rows.values[:, column] - np.interp(log.rows.times, log.grid.times, means)
        is_unused = is_between & ~np.isnan(misses) & np.isnan(log.values[following, column])
        values[following[is_unused], column] = (means[following] + misses)[is_unused]
    if np.array_equal(values, log.values, equal_nan=True):
        return found
    moved = _filled(log._replace(values=values), forecaster, may_be_whole=True)
    return moved._replace(half_widths=np.maximum(found.half_widths, moved.half_widths))


def _filled(log: Log, forecaster: Forecaster, may_be_whole: bool = False) -> Filled:
    """A *stretch* is a run of steps with no gap and no missing action. It is forecast from its first whole row on."""
    readings, numbers = np.split(log.values, [len(forecaster.columns)], axis=1)
    has_action = ~np.isnan(numbers).any(axis=1)
    ends = ~(np.append(log.grid.follows[1:], False) & has_action)
    stretches, places = np.cumsum(np.roll(ends, 1)), np.arange(len(ends))
    last_whole = pd.Series(places).where(~np.isnan(readings).any(axis=1))
    ages = (places - last_whole.groupby(stretches).ffill()).to_numpy()
    _check_reachable(log, ages, last_whole.groupby(log.grid.episodes).transform("max").to_numpy(), has_action)
    if not (may_be_whole or (ages > 0).any()):
        names = ", ".join(np.array(log.tables[0].names)[log.is_action])
        raise InputError(f"there is nothing to forecast: add rows with {names}, and empty observations")
    ages = np.nan_to_num(ages, nan=-1).astype(int)  # -1 before a stretch's first whole row
    is_taken = np.append(ages[1:] > 0, False)
    actions = _actions(log, forecaster, numbers, is_taken)

    means, half_widths = readings.copy(), np.where(np.isnan(readings), np.nan, 0.0)
    zeros: Any = np.zeros(len(ends), np.float32)

    def rows() -> Transition:
        obs, next_obs = np.nan_to_num(means), np.roll(means, -1, axis=0)
        return Transition(obs, actions, zeros, next_obs, terminated=zeros > 0, truncated=ends | (ages < 0))

    forecaster.drop_limits_passed_by(readings)
    last_read = pd.Series(places).where(~np.isnan(readings).all(axis=1)).groupby(stretches).transform("max").to_numpy()
    if (is_between := (ages > 0) & (places <= last_read)).any():
        starts, lasts = _spans(is_between, stretches)
        lasts = last_read[lasts].astype(int)
        covered, counted = _covered(starts, lasts)
        expected = np.full(readings.shape, np.nan)
        expected[covered] = forecaster.following(rows(), starts, counted.shape[1])[counted]
        means[is_between] = _joined_to_readings(expected, readings, stretches)[is_between]
        half_widths[is_between] = _half_widths_between(forecaster, means, actions, ages)[is_between]
    if (is_ahead := (ages > 0) & (places > last_read)).any():
        starts, lasts = _spans(is_ahead, stretches)
        covered, counted = _covered(starts, lasts)
        found = forecaster(rows(), starts, counted.shape[1], ages[starts])
        means[covered], half_widths[covered] = (x[counted] for x in found)
    if not np.isfinite(means[ages > 0]).all():
        raise InputError("its readings lie so far from the fitted ones that the forecast overflows")
    half_widths = np.where(np.isnan(readings), half_widths, 0)
    return Filled(means, half_widths, _notes(log, forecaster, means, actions, ages, is_taken))


def _check_reachable(log: Log, ages: np.ndarray, last_whole: np.ndarray, has_action: np.ndarray) -> None:
    """Each row after its episode's `last_whole` one must have an age, or it would stay empty."""
    if np.isnan(last_whole).any():
        where = log.where(int(np.isnan(last_whole).argmax()))
        hint = f"; if {log.step.time} is no time, give --time none" if log.step.time and log.grid.episodes[-1] else ""
        raise InputError(f"the episode that begins in {where} has no row with all its observations to start from{hint}")
    if (is_lost := np.isnan(ages) & (np.arange(len(ages)) > last_whole)).any():
        before = int(is_lost.argmax()) - 1
        where = log.where(before)
        if not has_action[before]:
            column = int((np.isnan(log.values[before]) & log.is_action).argmax())
            where, name = log.where(before + int(log.is_immediate[column])), log.tables[0].names[column]
            raise InputError(f"{where} has no value for {name}, and the forecast needs it")
        raise InputError(
            f"{where} is followed by a gap in time, which the model cannot cross, as its step is {log.step}; "
            "add the missing rows, or if the rows are equal steps, give --time none"
        )
    if np.nanmax(ages) > MOST_STEPS:
        raise InputError(f"a forecast is limited to {MOST_STEPS:,} steps")


def _actions(log: Log, forecaster: Forecaster, numbers: np.ndarray, is_taken: np.ndarray) -> np.ndarray:
    """The agent's [G, ...]. One that the model can say nothing of is refused."""
    space, intervals, observed = forecaster.task.actions, forecaster.intervals, len(forecaster.columns)
    numbers = np.where(np.isnan(numbers), space.low[None], numbers)
    if isinstance(space.space, Discrete):
        written = log.rows.values[:, observed:]
        if (unknown := (space.are_outside(written) & ~np.isnan(written)).any(axis=1)).any():
            where = log.where_is_row(int(unknown.argmax()))
            raise InputError(f"{where} has an action that the model does not know; its are {space.in_words()}")
        numbers = np.diff(np.floor(np.cumsum(numbers, axis=0) + 0.5), axis=0, prepend=0)  # on for as long in all
    assert intervals is not None
    low, high = intervals.low[observed:], intervals.high[observed:]
    if (is_new := (low == high) & ~np.isclose(numbers, low, 1e-6, 0) & is_taken[:, None]).any():
        place, column = np.argwhere(is_new)[0]
        name = log.tables[0].names[observed + column]
        raise InputError(
            f"{name} is {numbers[place, column]:g} in {log.where(place)}, "
            f"but was always {low[column]:g} in the fitted log, so the model cannot tell what it does"
        )
    return space.from_numbers(numbers.reshape(-1, *space.shape))


def _spans(is_wanted: np.ndarray, stretches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each stretch that has such rows: the one before the first of them, and the last."""
    by_stretch = pd.Series(np.flatnonzero(is_wanted)).groupby(stretches[is_wanted])
    return by_stretch.min().to_numpy() - 1, by_stretch.max().to_numpy()


def _covered(starts: np.ndarray, lasts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows after the `starts` [B] up to the `lasts`, and which of [B, T] they are."""
    places = starts[:, None] + 1 + np.arange((lasts - starts).max())
    counted = places <= lasts[:, None]
    return places[counted], counted


def _joined_to_readings(expected: np.ndarray, readings: np.ndarray, stretches: np.ndarray) -> np.ndarray:
    """Where a sensor returns, the forecast's miss is spread over its absence; a jump would look like speed."""
    misses = pd.DataFrame(np.where(np.isnan(readings), np.nan, np.nan_to_num(readings - expected)))
    places = misses * 0 + np.arange(len(misses))[:, None]
    before, after = places.groupby(stretches).ffill(), places.groupby(stretches).bfill()
    share = (np.arange(len(misses))[:, None] - before) / (after - before)
    correction = (misses.groupby(stretches).bfill() * share).fillna(0).to_numpy()
    return np.where(np.isnan(readings), expected + correction, readings)


def _half_widths_between(
    forecaster: Forecaster, means: np.ndarray, actions: np.ndarray, ages: np.ndarray
) -> np.ndarray:
    """As wide as if nothing had been read since the last whole row."""
    assert forecaster.intervals is not None
    farthest = pd.Series(forecaster.outside(means, actions).max(axis=1)).groupby(np.cumsum(ages <= 0)).cummax()
    outside = farthest.to_numpy()[:, None]
    return forecaster.intervals.half_widths(ages, forecaster.intervals.usual_spreads(ages), outside)


def _notes(
    log: Log, forecaster: Forecaster, means: np.ndarray, actions: np.ndarray, ages: np.ndarray, is_taken: np.ndarray
) -> list[str]:
    intervals, notes = forecaster.intervals, []
    assert intervals is not None
    remembered = pd.Series(is_taken[::-1]).rolling(getattr(forecaster.model, "rows", 1), min_periods=1).max()[::-1] > 0
    matters = (remembered.to_numpy() & (ages >= 0)) | (ages > 0)
    outside = forecaster.outside(means, actions) * np.where(log.is_action, is_taken[:, None], matters[:, None])
    values = np.where(log.is_action, log.values, np.pad(means, ((0, 0), (0, log.is_action.sum()))))
    for column in np.flatnonzero(outside.max(axis=0) > WORTH_SAYING):
        place = int(outside[:, column].argmax())
        verb = "is forecast as" if np.isnan(log.values[place, column]) else "is"
        notes.append(
            f"{log.tables[0].names[column]} {verb} {values[place, column]:.6g} in {log.where(place)}, "
            f"outside the range that the model learned from, {intervals.low[column]:.6g} to "
            f"{intervals.high[column]:.6g}; the intervals are widened for that"
        )
    if ages.max() > len(intervals.widths):
        notes.append(f"intervals were measured for {len(intervals.widths)} steps, and their growth is extended beyond")
    if (is_early := ages < 0).any():
        where = log.where(int(is_early.argmax()))
        notes.append(f"{is_early.sum():,} rows, first {where}, are not filled in, as no whole row leads up to them")
    return notes
