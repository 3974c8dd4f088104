"""Which of a table's rows follow each other. The file's order holds, unless its time plainly contradicts it."""

import zoneinfo
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from worldmodel.datasets.source import label_of
from worldmodel.datasets.tables.cells import Cells, as_text
from worldmodel.datasets.tables.steps import (
    FEW,
    GAP,
    MOSTLY,
    OUTAGE,
    are_even,
    are_near_median,
    intervals_of,
    median_interval,
    starts_of,
)
from worldmodel.datasets.tables.times import HOUR, Time, Unit
from worldmodel.errors import InputError


class Order(NamedTuple):
    """Each array is [N], for the rows that are data."""

    rows: np.ndarray  # the table's, in time order
    times: np.ndarray  # which never fall within an episode
    unit: Unit
    starts: np.ndarray  # true where an episode begins
    clock_changes: np.ndarray  # true after the clocks were put forward or back

    def at(self, places: np.ndarray) -> "Order":
        return Order(self.rows[places], self.times[places], self.unit, self.starts[places], self.clock_changes[places])


def episode_numbers(column: pd.Series) -> np.ndarray:
    """In the order of their names, which are text: 1.1 is not 1.10. A name holds for the empty cells below it."""
    codes, names = pd.factorize(as_text(column).replace("", np.nan).ffill().fillna(""), sort=True)
    numbers = pd.to_numeric(names, errors="coerce")
    return codes if numbers.isna().any() else np.argsort(np.argsort(numbers, kind="stable"))[codes]


def order_of(cells: Cells, time: Time | None, episodes: np.ndarray, values: np.ndarray) -> Order:
    """`values` [N, C] are the rows' numbers. What is inferred is added to the notes of the `cells`."""
    if time is None:
        return _as_they_lie(cells, episodes)
    name = label_of(time.name)
    rows = np.flatnonzero(cells.is_data & ~(np.isnan(time.values) & np.isnan(values).all(axis=1)))
    cells.leave_out(np.setdiff1d(np.arange(len(values)), rows), "with no values")
    rows = rows[np.argsort(pd.factorize(episodes[rows])[0], kind="stable")]  # each episode's together
    intervals = np.diff(time.values[rows])[np.diff(episodes[rows]) == 0]
    if (intervals > 0).sum() < FEW * (intervals < 0).sum():
        cells.notes.append(f"it has its newest rows first, so they are put in the order of {name}")
        rows = rows[::-1]
    starts = starts_of(episodes[rows])
    times = _completed(time.values[rows], starts)
    shifts = _clock_shifts(times, starts) if time.unit == "local dates" else np.zeros(len(rows))
    if shifts.any():
        cells.notes.append(f"the clocks change by an hour before {cells.where(rows[np.flatnonzero(shifts)[0]])}")
    order = Order(rows, times - np.cumsum(shifts), time.unit, starts, shifts != 0)
    if _goes_back(order).any():
        order = _sorted_or_restarted(cells, name, order)
    if len(np.unique(episodes)) < starts_of(episodes).sum():
        order = order.at(by_first_time(order.times, order.starts))
    return _with_finer_times(cells, name, order, values[order.rows])


def by_first_time(times: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The places [N] that put whole episodes in the order of their beginnings."""
    return np.argsort(times[starts][np.cumsum(starts) - 1], kind="stable")


def _as_they_lie(cells: Cells, episodes: np.ndarray) -> Order:
    """Nothing says how long a row that is no data lasted, so an episode begins after it."""
    rows, is_data = np.arange(len(episodes)), cells.is_data
    runs = starts_of(episodes).sum()
    if runs > max(len(np.unique(episodes)), len(rows) / 2):  # machines that take turns
        rows = np.argsort(episodes, kind="stable")
    starts = starts_of(episodes[rows])
    starts[1:] |= ~is_data[rows[:-1]]
    return Order(rows, np.arange(len(rows), dtype=float), "rows", starts, np.zeros(len(rows), bool)).at(is_data[rows])


def _completed(times: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """A row with no time lies evenly between those that have one, or a usual step beyond the last."""
    if not np.isnan(times).any():
        return times
    places = np.arange(len(times), dtype=float)
    known = pd.DataFrame({"time": times, "place": np.where(np.isnan(times), np.nan, places)})
    by_episode = known.groupby(np.cumsum(starts))
    before, after = by_episode.ffill(), by_episode.bfill()
    per_row = np.nan_to_num(median_interval(np.diff(before.time) / np.diff(before.place).clip(1)), nan=1)
    slope = ((after.time - before.time) / (after.place - before.place)).fillna(per_row)
    nearest = before.fillna(after).fillna(0)
    return (nearest.time + slope * (places - nearest.place)).to_numpy()


def _intervals(times: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return intervals_of(times, np.cumsum(starts))


def _goes_back(order: Order) -> np.ndarray:
    return _intervals(order.times, order.starts) < 0


def _clock_shifts(times: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """[N]: ±1 hour where a step is off by as much, just when summer time begins or ends somewhere."""
    intervals = _intervals(times, starts)
    step, shifts = median_interval(intervals), np.zeros(len(times))
    at_night = (times / HOUR + 2) % 24 < 7 + step / HOUR
    for shift in (HOUR, -HOUR):
        real = intervals - shift
        is_nearer = (real >= 0) & (np.abs(real - step) < np.abs(intervals - step)) & (real <= OUTAGE * step)
        for row in np.flatnonzero(is_nearer & at_night & (step <= 2 * HOUR)):
            shifts[row] += shift * _is_clock_change(times[row - 1], times[row], shift)
    return shifts


def _is_clock_change(before: float, after: float, shift: int) -> bool:
    first, second = (datetime.fromtimestamp(time, UTC).replace(tzinfo=None) for time in (before, after))
    offsets = ((zone.utcoffset(first), zone.utcoffset(second.replace(fold=int(shift < 0)))) for zone in _zones())
    return any(old is not None and new is not None and (new - old).total_seconds() == shift for old, new in offsets)


@cache
def _zones() -> list[zoneinfo.ZoneInfo]:
    return [zoneinfo.ZoneInfo(name) for name in zoneinfo.available_timezones()]


def _sorted_or_restarted(cells: Cells, name: str, order: Order) -> Order:
    """Rows are sorted only into the places that they left empty, so two runs are never shuffled together."""
    back, inside = _goes_back(order), ~order.starts[1:]
    places = np.lexsort((order.times, np.cumsum(order.starts)))
    as_written, if_sorted = np.diff(order.times)[inside], np.diff(order.times[places])[inside]
    first = cells.where(order.rows[back.argmax()])
    is_in_runs = back.mean() <= FEW or (
        back.mean() < 0.4 and are_near_median(as_written[as_written > 0]).mean() > MOSTLY
    )
    if (if_sorted > 0.6 * median_interval(as_written if is_in_runs else if_sorted)).all() and (
        is_in_runs or are_even(if_sorted)
    ):
        cells.notes.append(f"its rows are put in the order of {name}")
        return order.at(places)._replace(starts=order.starts)
    if not is_in_runs:
        raise InputError(
            f"{name} goes back in {first} and often after, and sorting would not space it evenly; sort the rows, "
            "name their machines or runs with --episode, or if this is no time, give --time none"
        )
    cells.notes.append(f"{name} starts again {back.sum():,} times, first in {first}; each begins an episode")
    return order._replace(starts=order.starts | back)


def _with_finer_times(cells: Cells, name: str, order: Order, values: np.ndarray) -> Order:
    """Where stamps are coarser than the steps, the rows that share one are equal steps apart."""
    intervals = _intervals(order.times, order.starts)
    changes = np.diff(values, axis=0, prepend=np.nan)
    shares = (intervals == 0) & ~np.isnan(changes).all(axis=1)  # and does not merely add other columns
    if shares.sum() < 3 or not np.nan_to_num(changes[shares]).any():
        return order
    if shares.mean() < (FEW if are_even(intervals) else 0.5):
        return order
    resolution = median_interval(intervals)
    begins_run = order.starts | (intervals > GAP * resolution)
    firsts = np.flatnonzero(intervals != 0)
    counts = np.diff(firsts, append=len(intervals))
    is_inside = ~(begins_run[firsts] | np.append(begins_run[firsts][1:], True))  # a run's ends may lack rows
    _refuse_machines_in_turn(name, values, int(np.median(counts)))

    whole, step = counts[is_inside], 1.0
    count = np.median(whole) if len(whole) >= 3 else np.nan
    slack = 0 if np.sum(whole == count) >= MOSTLY * len(whole) else max(0.05 * count, 1)
    if is_regular := np.sum(np.abs(whole - count) <= slack) >= max(MOSTLY * len(whole), 1):
        step = resolution / whole[whole >= count - slack].mean()
        lacks_rows = np.repeat(is_inside & (counts < count - slack), counts)  # and nothing tells which
        begins_run |= lacks_rows | np.roll(lacks_rows, 1)
    cells.notes.append(f"{name} is the same in several rows at a time, which are taken to be equal steps apart")
    strides = np.where(begins_run, np.fmax(intervals, 10 * step) if is_regular else 10, step)
    times = order.times[0] + np.cumsum(strides)
    return order._replace(times=times, unit=order.unit if is_regular else "rows")


def _refuse_machines_in_turn(name: str, values: np.ndarray, count: int) -> None:
    """Then a row is more like the one a whole stamp before it than like its neighbour."""
    if 1 < count < len(values) / 4:
        near, far = (pd.DataFrame(values).diff(lag).abs().mean().to_numpy() for lag in (1, count))
        if (far < 0.7 * near).any() and not (far > 1.3 * near).any():
            raise InputError(
                f"{count} rows have each {name}, and look like several machines in turn; "
                "name the column that tells them apart with --episode, or if they are one's, give --time none"
            )
