"""From rows at any times to equal steps. Where the rows are equal steps already, their numbers pass unchanged."""

from typing import NamedTuple

import numpy as np
import pandas as pd

JITTER = 0.25  # of the usual interval
GAP, OUTAGE = 1.5, 5.0  # usual intervals
FEW, MOSTLY = 0.1, 0.8  # shares
FEW_GAPS = 10
REACH_IF_UNEVEN = 3.0  # steps
MANY = 20  # values
SAME_STEP = 0.03  # two that differ by no more than this share


def median_interval(intervals: np.ndarray) -> float:
    """The median of those that are positive, or NaN."""
    positive = intervals[intervals > 0]
    return float(np.quantile(positive, 0.5, method="lower")) if positive.size else np.nan


def are_near_median(intervals: np.ndarray, jitter: float = JITTER) -> np.ndarray:
    return np.abs(intervals / median_interval(intervals) - 1) <= jitter


def are_even(intervals: np.ndarray) -> bool:
    """Of positive ones: they are alike, but for outages and a few lost rows."""
    intervals = intervals[intervals > 0]
    is_long = intervals > OUTAGE * median_interval(intervals)
    is_outage = is_long & (is_long.mean() <= 3 * FEW if is_long.size else True)
    odd = intervals[~are_near_median(intervals) & ~is_outage] / median_interval(intervals)
    are_lost_rows = len(odd) <= FEW_GAPS and (np.abs(odd - odd.round().clip(2)) <= JITTER).all()
    return len(odd) <= (3 * FEW if are_lost_rows else FEW) * len(intervals)


class Grid(NamedTuple):
    """The times at which a log is read. They and the rows' lie on one rising axis, through all episodes."""

    times: np.ndarray  # [G]
    episodes: np.ndarray  # [G]
    follows: np.ndarray  # [G], true where the time before is one step earlier
    step: float
    reach: float  # nothing is interpolated or held across a longer interval
    is_even: bool  # whether the rows were


def starts_of(labels: np.ndarray) -> np.ndarray:
    """[N]: true where a run of equal labels, such as an episode's number, begins."""
    return np.diff(labels, prepend=-1) != 0


def intervals_of(times: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """[N]: from the time before; NaN at an episode's start."""
    return np.where(starts_of(episodes), np.nan, np.diff(times, prepend=np.nan))


def pacing_rows(times: np.ndarray, episodes: np.ndarray, observations: np.ndarray) -> np.ndarray:
    """The rows that set the step: those of the sensor that is logged least often, or else all."""
    read = [np.flatnonzero(~np.isnan(column)) for column in observations.T]
    periods = np.nan_to_num([median_interval(intervals_of(times[rows], episodes[rows])) for rows in read])
    between_rows = intervals_of(times, episodes)
    if periods.max() <= GAP * median_interval(between_rows) and are_even(between_rows):
        return np.arange(len(times))
    return read[periods.argmax()]


def grid_of(
    times: np.ndarray,
    episodes: np.ndarray,
    as_written: np.ndarray,
    step: float | None,
    was_even: bool = True,
    anchors: np.ndarray | None = None,
) -> Grid:
    """For the times [N] of the rows that set the step, which is their own unless it is given.

    Resampled steps begin at multiples of the step in the time `as_written` [N], so that any part of a log gives the
    same ones; or at the rows, if most are whole steps apart. With `anchors` [N], a step begins at the last of these in
    each stretch between gaps, and the steps reach past its last row.
    """
    intervals = intervals_of(times, episodes)
    is_even = are_even(intervals)
    own = _even_step(intervals) if is_even else _uneven_step(intervals)
    step = step or own
    reach = (GAP if is_even and was_even else REACH_IF_UNEVEN) * step
    is_same = is_even and abs(own / step - 1) <= SAME_STEP
    if np.isnan(own) or (is_same and (was_even or are_near_median(intervals[intervals > 0]).all())):
        kept = _without_extras(times, episodes, step)
        follows = intervals_of(times[kept], episodes[kept]) <= reach
        return Grid(times[kept], episodes[kept], follows, step, reach, is_even)

    firsts = np.flatnonzero(~(intervals <= reach))
    begin, end = times[firsts], times[np.append(firsts[1:], len(times)) - 1]
    in_steps = intervals[intervals > 0] / step
    if anchors is not None:
        anchor = np.maximum(begin, np.maximum.reduceat(np.where(anchors, times, -1), firsts))
    elif np.mean(np.abs(in_steps - in_steps.round().clip(1)) < SAME_STEP) > MOSTLY:
        anchor = begin
    else:
        anchor = begin + (1e-6 * step - as_written[firsts]) % step - 1e-6 * step
    earlier = np.floor((anchor - begin) / step + 1e-6)
    later = np.floor((end - anchor) / step + 1e-6) if anchors is None else np.ceil((end - anchor) / step - 1e-6)
    counts = (earlier + later + 1).astype(int)
    stretch = np.repeat(np.arange(len(firsts)), counts)
    place = np.arange(counts.sum()) - (np.cumsum(counts) - counts)[stretch]
    lattice = anchor[stretch] + (place - earlier[stretch]) * step
    return Grid(_snapped(lattice, times, 1e-4 * step), episodes[firsts][stretch], place > 0, step, reach, is_even)


def interpolated(grid: Grid, times: np.ndarray, episodes: np.ndarray, column: np.ndarray) -> np.ndarray:
    """[G]: a sensor's readings [N] at the grid's times, or NaN where there are none near on both sides."""
    read = ~np.isnan(column)
    times, episodes, values = times[read], episodes[read], column[read]
    before = (np.searchsorted(times, grid.times, "right") - 1).clip(0)
    after = np.where(times[before] == grid.times, before, np.minimum(before + 1, len(times) - 1))
    span = times[after] - times[before]
    share = (grid.times - times[before]) / np.where(span > 0, span, 1)
    is_between = (times[before] <= grid.times) & (grid.times <= times[after]) & (span <= grid.reach)
    is_between &= (episodes[before] == grid.episodes) & (episodes[after] == grid.episodes)
    return np.where(is_between, values[before] + share * (values[after] - values[before]), np.nan)


def averaged(grid: Grid, times: np.ndarray, column: np.ndarray) -> np.ndarray:
    """[G]: the mean over each step of values [N] that each hold until the next row; NaN if one is missing."""
    if not grid.times.size:
        return grid.times
    edges = np.union1d(times, grid.times)
    values = column[np.searchsorted(times, edges, "right") - 1]
    firsts = np.searchsorted(edges, grid.times)
    step = (np.searchsorted(grid.times, edges, "right") - 1).clip(0)
    has_end = np.append(grid.follows[1:], False)
    # As differences from the first value, so that one which holds throughout is not rounded.
    areas = np.where(has_end[step], np.diff(edges, append=edges[-1]) * (values - values[firsts][step]), 0)
    return values[firsts] + np.add.reduceat(areas, firsts) / np.where(has_end, np.diff(grid.times, append=0), 1)


def rows_held_for(column: np.ndarray, is_plan: bool) -> float:
    """For how many empty cells an action [N] stays as it was written; 0 if they mean that it is unknown."""
    written = np.flatnonzero(~np.isnan(column))
    waits = np.diff(written, append=len(column))
    never_repeats = len(written) >= MANY and np.diff(column[np.isfinite(column)]).all()
    if not written.size or np.mean(waits > 1) < (0.25 if never_repeats else 0.5):
        return 0
    is_periodic = len(written) >= MANY and are_near_median(waits).mean() > MOSTLY  # so a long silence is a dead logger
    return OUTAGE * median_interval(waits) if is_periodic and not is_plan else np.inf


def held(column: np.ndarray, stretches: np.ndarray, longest: np.ndarray) -> np.ndarray:
    """Each value fills the empty cells after it in its stretch, if they are no more than `longest` [N]."""
    runs = np.cumsum(~np.isnan(column) | starts_of(stretches)) - 1
    firsts = np.flatnonzero(starts_of(runs))
    return np.where(np.bincount(runs)[runs] - 1 <= longest, column[firsts][runs], column)


def _even_step(intervals: np.ndarray) -> float:
    alike = intervals[are_near_median(intervals)]
    return float(f"{alike.mean():.4g}") if alike.size else np.nan


def _uneven_step(intervals: np.ndarray) -> float:
    """Their mean, but for outages. Where a log has two rates it is the one that most of the time has."""
    positive = pd.Series(intervals[intervals > 0])
    ordinary = np.sort(positive[positive <= OUTAGE * positive.rolling(9, center=True, min_periods=1).median()])
    by_time = ordinary[np.searchsorted(ordinary.cumsum(), ordinary.sum() / 2)]
    if by_time > GAP * ordinary.mean() or np.mean(np.abs(ordinary / by_time - 1) <= SAME_STEP) >= JITTER:
        return float(f"{by_time:.3g}")
    return float(f"{ordinary.mean():.2g}")


def _without_extras(times: np.ndarray, episodes: np.ndarray, step: float) -> np.ndarray:
    """The places of rows that are a step apart. Those between them, such as an event's, are passed over."""
    intervals = np.append(intervals_of(times, episodes), np.nan)
    kept = np.ones(len(times), bool)
    is_close = intervals < (1 - JITTER) * step
    last = 0
    for row in np.flatnonzero(is_close[:-1] | is_close[1:]):
        last = int(row) - 1 if row and kept[row - 1] else last
        since = times[row] - times[last] if row and episodes[row] == episodes[last] else np.inf
        is_next_nearer = abs(since + intervals[row + 1] - step) < abs(since - step)
        kept[row] = since >= step / 2 and not is_next_nearer
    return np.flatnonzero(kept)


def _snapped(lattice: np.ndarray, times: np.ndarray, slack: float) -> np.ndarray:
    """A time that misses a row's only by rounding is that row's."""
    nearest = times[np.searchsorted(times, lattice - slack).clip(max=len(times) - 1)]
    return np.where(np.abs(nearest - lattice) <= slack, nearest, lattice)
