"""From one table or several to a log, read at equal steps; and from that to the transitions that are learned from."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from worldmodel.config.options.replay import DatasetOptions
from worldmodel.datasets.source import Account, Source, Step, TableFacts, in_memory, label_of
from worldmodel.datasets.tables import steps
from worldmodel.datasets.tables.order import Order, by_first_time
from worldmodel.datasets.tables.steps import GAP, JITTER, Grid, intervals_of, median_interval
from worldmodel.datasets.tables.table import Table, read_table
from worldmodel.datasets.tables.times import IN_SECONDS
from worldmodel.errors import InputError, blaming_file, brief

FEWEST_REPEATED = 16  # rows
FEW_LEVELS = 8
ROUNDING = 0.003  # of a column's usual change: float32 may lose that much


class Rows(NamedTuple):
    """All tables' rows that are data, [R] each."""

    tables: np.ndarray  # which each is from
    rows: np.ndarray  # and its place there
    times: np.ndarray
    episodes: np.ndarray  # counted up from 0
    values: np.ndarray  # [R, C]
    is_marked: np.ndarray  # [R, C]

    def at(self, places: np.ndarray) -> "Rows":
        return Rows(*(column[places] for column in self))


class Log(NamedTuple):
    tables: list[Table]
    rows: Rows
    grid: Grid
    values: np.ndarray  # [G, C]: a table's columns at the grid's times, with NaN for what is missing
    is_action: np.ndarray  # [C], true of the inputs too
    is_immediate: np.ndarray  # [C]. Such a column is moved up a row, to the step that leads to its own.
    step: Step
    notes: list[str]

    def where(self, place: int) -> str:
        """For a message: the line of the last row up to that place of the grid."""
        return self.where_is_row(int(np.searchsorted(self.rows.times, self.grid.times[place], "right")) - 1)

    def where_is_row(self, row: int) -> str:
        table = self.tables[self.rows.tables[row]]
        return table.cells.where(self.rows.rows[row]) + (f" of {table.source}" if self.tables[1:] else "")


def read_log(options: DatasetOptions, like: Step | None = None, ranges: np.ndarray | None = None) -> Log:
    """With `like`, it is read in the steps of the log that a model was fitted on.

    With that log's `ranges` [C, 2] too, it is a plan: its last rows have no observations, and it goes on across a
    change of the clocks.
    """
    tables, is_plan = _tables(options, like, ranges), ranges is not None
    rows = _joined(tables, is_plan, has_named_episodes=bool(options.episode))
    notes = [f"in {table.source}, {note}" if tables[1:] else note for table in tables for note in table.cells.notes]
    observed, acted = len(options.observations or ()), len(options.drives)
    own, between_rows = _own_time(tables), median_interval(intervals_of(rows.times, rows.episodes))
    size = _size_like(like, own, between_rows) if like else _given_size(options, own)
    as_written, rows = rows.times, rows._replace(times=_on_one_axis(rows, size or 0))

    readings = rows.values[:, :observed]
    pacing = np.arange(len(readings)) if is_plan else steps.pacing_rows(rows.times, rows.episodes, readings)
    times, episodes = rows.times[pacing], rows.episodes[pacing]
    _check_fine_enough(intervals_of(times, episodes), own._replace(size=size or np.inf), like is not None)
    anchors = _anchors(readings) if is_plan else None
    grid = steps.grid_of(times, episodes, as_written[pacing], size, like is None or like.is_even, anchors)
    step = own._replace(size=float(np.nan_to_num(grid.step, nan=1)), is_even=grid.is_even)
    step = step._replace(rows=float(round(ratio)) if (ratio := step.size / between_rows) >= GAP else 1.0)

    columns = [steps.interpolated(grid, rows.times, rows.episodes, column) for column in readings.T]
    for column in range(observed, observed + acted):
        actions, is_held = _in_every_row(rows, column, grid, is_plan)
        if is_held:
            notes.append(f"{tables[0].names[column]} is not written in every row, so each value holds until the next")
        columns.append(steps.averaged(grid, rows.times, actions))
    columns += [_rewards(grid, rows.times, column) for column in rows.values.T[observed + acted :]]
    is_action = np.isin(np.arange(len(columns)), range(observed, observed + acted))
    is_immediate = np.pad(options.are_immediate, (observed, len(columns) - observed - acted))
    values = np.column_stack(columns)
    values = np.where(is_immediate & np.append(grid.follows[1:], False)[:, None], np.roll(values, -1, axis=0), values)
    log = Log(tables, rows, grid, values, is_action, is_immediate, step, notes)
    notes += _notes_on_steps(log, len(pacing) < len(rows.times) and step.rows > 1)
    return log


def _tables(options: DatasetOptions, like: Step | None, ranges: np.ndarray | None) -> list[Table]:
    if not options.paths[1:]:
        return [read_table(options.paths[0], options, like, ranges)]
    tables = []
    for path in options.paths:
        with blaming_file(path):
            tables.append(read_table(path, options, like, ranges))
    if other := [table for table in tables if table.names != tables[0].names]:
        raise InputError(f"only one of {tables[0].source} and {other[0].source} has the column {options.reward}")
    return tables


def _own_time(tables: list[Table]) -> Step:
    """Its name and unit."""
    found = [Step(x.time, "seconds" if x.order.unit in IN_SECONDS else x.order.unit) for x in tables]  # type: ignore[arg-type]
    for table, step in zip(tables, found, strict=True):
        has_another_name = str(step.time).lower() != str(found[0].time).lower()
        if step.unit != found[0].unit or (step.unit == "numbers" and has_another_name):
            raise InputError(
                f"the time of {tables[0].source} is {found[0].time or 'absent'}, and that of {table.source} is "
                f"{step.time or 'absent'}, so their steps cannot be compared; if they are equal, give --time none"
            )
    return found[0]


def _joined(tables: list[Table], is_plan: bool, has_named_episodes: bool) -> Rows:
    """Each table begins an episode. With dates, the oldest episodes come first, so that the newest are held out."""
    orders: list[Order] = [table.order for table in tables]
    starts = np.concatenate([x.starts if is_plan else x.starts | x.clock_changes for x in orders])
    rows = Rows(
        np.repeat(np.arange(len(tables)), [len(order.rows) for order in orders]),
        np.concatenate([order.rows for order in orders]),
        np.concatenate([order.times for order in orders]),
        np.cumsum(starts) - 1,
        np.concatenate([table.values[table.order.rows] for table in tables]),
        np.concatenate([table.is_marked[table.order.rows] for table in tables]),
    )
    has_dates = all(order.unit.endswith("dates") for order in orders)
    rows = rows.at(by_first_time(rows.times, starts)) if has_dates else rows
    is_repeated = _are_replaced(rows)
    if has_dates and not (is_plan or has_named_episodes):
        is_repeated |= _are_exported_twice(rows, 1)
    elif tables[1:]:  # two runs may well begin alike, but not for long
        is_repeated |= _are_exported_twice(rows, FEWEST_REPEATED)
    for number, table in enumerate(tables):
        table.cells.leave_out(rows.rows[is_repeated & (rows.tables == number)], "with the same time as another")
    rows = rows.at(~is_repeated)
    return rows._replace(episodes=np.cumsum(steps.starts_of(rows.episodes)) - 1)


def _are_replaced(rows: Rows) -> np.ndarray:
    """By the next row, which has the same time, and every cell that this one has.

    Where several times in a row each have two different rows, two series are mixed, and neither is kept.
    """
    has_all = ~(np.isnan(rows.values[1:]) & ~np.isnan(rows.values[:-1])).any(axis=1)
    is_replaced = np.append((intervals_of(rows.times, rows.episodes)[1:] == 0) & has_all, False)
    differs = is_replaced & np.nan_to_num(np.roll(rows.values, -1, axis=0) - rows.values).any(axis=1)
    is_mixed = differs & (np.roll(differs, 2) | np.roll(differs, -2))
    return is_replaced | np.roll(is_mixed, 1)


def _are_exported_twice(rows: Rows, fewest: int) -> np.ndarray:
    """Where exports overlap, an episode begins with the times and numbers that an earlier one has."""
    returns = pd.DataFrame(np.column_stack([rows.times, rows.values])).duplicated()
    returns = returns.groupby(rows.episodes).cummin()
    return (returns & (returns.groupby(rows.episodes).transform("sum") >= fewest)).to_numpy(bool)


def _on_one_axis(rows: Rows, step: float) -> np.ndarray:
    """Times from 0 on, with the episodes one after another, and more than a step apart."""
    firsts = np.flatnonzero(steps.starts_of(rows.episodes))
    elapsed = rows.times - rows.times[firsts][rows.episodes]
    return elapsed + rows.episodes * 2.0 ** np.ceil(np.log2(4 * max(elapsed.max(), step, 1)))


def _given_size(options: DatasetOptions, own: Step) -> float | None:
    if options.step is None or (isinstance(options.step, float) and (own.time or options.time is None)):
        return options.step
    if own.unit != "seconds":
        if own.time:
            raise InputError(f"--step: {label_of(own.time)} has no known unit, so give a plain number in its own")
        raise InputError("--step: it has no time; name that with --time, or give --time none and a number of rows")
    try:
        size = pd.Timedelta(options.step).total_seconds()
    except ValueError:
        size = 0
    if not size > 0:
        raise InputError(f"--step must be a number, or a length such as 30s or 5min, not {brief(options.step)}")
    return size


def _size_like(like: Step, own: Step, between_rows: float) -> float | None:
    """The model's step, in this table's unit."""
    if own.unit == like.unit != "numbers":
        return like.size
    if "rows" in (own.unit, like.unit) or np.isnan(between_rows):
        return None if like.rows == 1 else like.rows * between_rows
    # Plain numbers may be in another unit than the log's were, so only about the same step is believed.
    ratios = between_rows / like.size * np.array([1, like.rows])
    if np.abs(np.log(ratios)).min() <= np.log(1 + JITTER if like.is_even else 2):
        return like.size
    raise InputError(
        f"the model's step is {like}, and this table's is {own._replace(size=between_rows)}; "
        "if its rows are as far apart as the fitted ones, give --time none"
    )


def _check_fine_enough(intervals: np.ndarray, wanted: Step, is_the_models: bool) -> None:
    positive = intervals[intervals > 0]
    if positive.size and np.quantile(positive, 0.1) > (1 + JITTER) * wanted.size:
        whose = "the model's step" if is_the_models else "--step"
        own = wanted._replace(size=float(f"{median_interval(positive):.3g}"))
        raise InputError(
            f"its readings are {own} apart, and {whose} is {wanted}; "
            "what happened between them is unknown, so give a row for each step"
        )


def _anchors(readings: np.ndarray) -> np.ndarray:
    """A plan's rows at which a step should begin: the whole ones, or for want of those, any that has a reading."""
    is_whole = ~np.isnan(readings).any(axis=1)
    return is_whole if is_whole.any() else ~np.isnan(readings).all(axis=1)


def _in_every_row(rows: Rows, column: int, grid: Grid, is_plan: bool) -> tuple[np.ndarray, bool]:
    """An action [R], held where its table writes it only on change; and whether one does."""
    written = np.where(rows.is_marked[:, column], np.inf, rows.values[:, column])  # a marker ends the last value too
    stretches = np.cumsum(~(intervals_of(rows.times, rows.episodes) <= grid.reach))
    holds_for = np.zeros(len(written))
    for table in np.unique(rows.tables):
        holds_for[rows.tables == table] = steps.rows_held_for(written[rows.tables == table], is_plan)
    is_last = (np.diff(stretches, append=0) != 0) & is_plan  # that action comes too late to matter
    actions = steps.held(written, stretches, np.maximum(holds_for, is_last))
    return np.where(np.isinf(actions), np.nan, actions), bool(holds_for.any())


def _rewards(grid: Grid, times: np.ndarray, column: np.ndarray) -> np.ndarray:
    """The mean of those that are given."""
    share = steps.averaged(grid, times, 1.0 * ~np.isnan(column))
    return steps.averaged(grid, times, np.nan_to_num(column)) / np.where(share > 1e-9, share, np.nan)


def _notes_on_steps(log: Log, has_slow_sensor: bool) -> list[str]:
    grid, name, notes = log.grid, label_of(log.step.time) if log.step.time else "it", []
    if has_slow_sensor:
        why = "not every observation is in every row"
        notes.append(f"{why}, so a step is {log.step}, and actions are averaged over it")
    elif log.step.rows > 1 or not np.isin(grid.times, log.rows.times).all():
        why = "" if grid.is_even else f"the steps of {name} are uneven, so "
        notes.append(f"{why}its rows are resampled at steps of {log.step}")
    if (gaps := np.flatnonzero(~grid.follows & ~steps.starts_of(grid.episodes))).size:
        first = log.where(gaps[0])
        notes.append(f"{name} has {gaps.size:,} gaps, the first before {first}; no step is taken across them")
    return notes


def read_transitions(options: DatasetOptions, like: Step | None = None) -> Source:
    """A step that lacks a cell is left out, which cuts its episode in two."""
    log = read_log(options, like)
    sizes = np.cumsum([len(options.observations or ()), len(options.drives)])
    observations, actions, rewards = np.split(log.values, sizes, axis=1)
    follows = log.grid.follows[1:]
    whole = ~np.isnan(log.values[:-1]).any(axis=1) & ~np.isnan(observations[1:]).any(axis=1)
    if not (kept := np.flatnonzero(follows & whole)).size:
        raise InputError("no two rows follow each other in one episode with all their cells, so it holds no step")
    notes = list(log.notes)
    if (lost := np.flatnonzero(follows & ~whole)).size:
        first = log.where(lost[0] if np.isnan(log.values[lost[0]]).any() else lost[0] + 1)
        notes.append(f"{lost.size:,} steps have an empty cell, the first in {first}, and are left out")
    account = _account(log, kept, notes)

    columns = {
        "observations": observations[kept],
        "actions": actions[kept],
        "next_observations": observations[kept + 1],
    }
    columns |= {"rewards": rewards[kept]} if rewards.size else {}
    columns |= {"terminals": np.zeros(len(kept), bool), "timeouts": np.diff(kept, append=-1) != 1}
    pairs = np.stack([columns["observations"], columns["next_observations"]], axis=1)
    chosen = len(options.actions or ())
    values = [np.unique(x[~np.isnan(x)]) for x in log.rows.values.T[sizes[0] :][:chosen]]
    levels = [x.tolist() if len(x) <= FEW_LEVELS else None for x in values]
    are_all_switches = bool(np.isin(columns["actions"], (0, 1)).all()) and not options.inputs
    facts = TableFacts(
        list(options.observations or ()), levels, options.are_immediate[chosen:], are_all_switches, account
    )
    stored = {name: in_memory(values) for name, values in columns.items()}
    exact = pairs if _float32_blurs(pairs) else None
    return Source(log.tables[0].cells.format, stored, notes=notes, table=facts, exact=exact)


def _float32_blurs(pairs: np.ndarray) -> bool:
    """Of observations and next ones [N, 2, O]. A column that never changes has nothing to lose."""
    change = np.abs(pairs[:, 1] - pairs[:, 0]).mean(axis=0)
    lost = np.abs(pairs.astype(np.float32) - pairs).max(axis=(0, 1))
    return bool(((change > 0) & (lost > ROUNDING * change)).any())


def _account(log: Log, kept: np.ndarray, notes: list[str]) -> Account:
    """For the steps that begin at the places `kept` of the grid. It adds a note for each reason."""
    rows, names = log.rows, log.tables[0].names
    firsts = np.searchsorted(rows.times, log.grid.times[kept], "right") - 1
    firsts = np.searchsorted(rows.times, rows.times[firsts])  # rows with the same time complete each other
    lasts = np.searchsorted(rows.times, rows.times[np.searchsorted(rows.times, log.grid.times[kept + 1])], "right")
    places = np.arange(len(rows.times))
    is_used = np.searchsorted(firsts, places, "right") > np.searchsorted(lasts, places, "right")

    reasons = np.array([*(f"with no value for {name}" for name in names), "with no whole step before or after"])
    lacks = np.column_stack([np.isnan(rows.values), np.ones(len(is_used), bool)]).argmax(axis=1)
    left_out: Counter[str] = Counter()
    for number, table in enumerate(log.tables):
        unused = ~is_used & (rows.tables == number)
        why = dict(zip(rows.rows[unused].tolist(), reasons[lacks[unused]].tolist(), strict=True)) | table.cells.left_out
        for reason, count in Counter(why.values()).items():
            first = table.cells.where(min(row for row, own in why.items() if own == reason))
            whose = f" of {table.source}" if log.tables[1:] else ""
            notes.append(f"rows {reason} are left out: {count:,}, the first in {first}{whose}")
        left_out.update(why.values())
    return Account(log.step, int(is_used.sum()), dict(left_out))
