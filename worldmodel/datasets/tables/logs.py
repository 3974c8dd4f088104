"""From a table to the observations, actions and rewards of its steps."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from worldmodel.config.options.plug_ins import is_users
from worldmodel.config.options.replay import DatasetOptions
from worldmodel.data_frames import data_frame_at
from worldmodel.datasets.source import Source, in_memory
from worldmodel.datasets.tables.cells import Cells, of_data_frame, read_csv, read_parquet
from worldmodel.datasets.tables.order import Order, order_of
from worldmodel.errors import InputError

PARQUET_MARK = b"PAR1"
FAR_OUT = 100  # times the range of the middle 98% of a column


class Log(NamedTuple):
    """A table's rows in time order, with NaN for what is missing."""

    cells: Cells
    order: Order
    observations: np.ndarray  # [N, O]
    actions: np.ndarray  # [N, A]
    rewards: np.ndarray | None  # [N, 1]


def read_log(options: DatasetOptions) -> Log:
    observed, acted = options.observations or [], options.actions or []
    cells = _cells(options, [*observed, *acted])
    if not (observed and acted):
        has = ", ".join(list(cells.frame)[:20])
        raise InputError(f"a table needs the names of its observations and of its actions (its columns: {has})")
    if cells.frame.empty:
        raise InputError("it has no rows")
    reward = options.reward
    is_column = isinstance(reward, str) and (not is_users(reward) or cells.position(reward) is not None)
    names = [*observed, *acted, *([reward] if is_column else [])]
    values = cells.numbers(names)
    if len(values) > 3 and values[-1].all() and np.allclose(values[-1], np.nansum(values[:-1], axis=0), 1e-4, 0):
        cells.notes.append(f"{cells.where(-1)} holds the totals of the rows above, and is left out")
        cells.frame, values = cells.frame.iloc[:-1], values[:-1]
    _check_sizes(cells, names, values)
    order = order_of(cells, options.episode, options.time, [*names, *filter(None, [options.episode])])
    observations, actions, rewards = np.split(values[order.rows], np.cumsum([len(observed), len(acted)]), axis=1)
    return Log(cells, order, observations, actions, rewards if is_column else None)


def read_table(options: DatasetOptions) -> Source:
    """A step leads from each row to the next. One that lacks a cell is left out, which cuts its episode in two."""
    cells, order, observations, actions, rewards = read_log(options)
    columns = {"observations": observations[:-1], "actions": actions[:-1], "next_observations": observations[1:]}
    columns |= {} if rewards is None else {"rewards": rewards[:-1]}
    follows = ~(order.starts | order.after_gap)[1:]
    whole = ~np.any([np.isnan(x).any(axis=1) for x in columns.values()], axis=0)
    if not (kept := np.flatnonzero(follows & whole)).size:
        raise InputError("no two rows follow each other in one episode with all their cells, so it holds no step")
    if (lost := np.flatnonzero(follows & ~whole & (np.arange(len(whole)) < kept[-1]))).size:
        first = cells.where(order.rows[lost[0] + np.isnan(observations[lost[0] + 1]).any()])
        cells.notes.append(f"{lost.size:,} steps have an empty cell, the first in {first}, and are left out")
    columns = {name: values[kept] for name, values in columns.items()}
    columns |= {"terminals": np.zeros(len(kept), bool), "timeouts": np.diff(kept, append=-1) != 1}
    stored = {name: in_memory(values) for name, values in columns.items()}
    return Source(cells.format, stored, notes=cells.notes, labels=options.observations)


def _cells(options: DatasetOptions, wanted: list[str]) -> Cells:
    if (frame := data_frame_at(options.path)) is not None:
        return of_data_frame(frame)
    with (path := Path(options.path).expanduser()).open("rb") as file:
        mark = file.read(len(PARQUET_MARK))
    return read_parquet(path) if mark == PARQUET_MARK else read_csv(path, wanted, options.encoding)


def _check_sizes(cells: Cells, names: list[str], values: np.ndarray) -> None:
    for name, column in zip(names, values.T, strict=True):
        if np.isnan(column).all():
            raise InputError(f"its column {name} is empty")
        if (large := np.abs(column) > np.finfo(np.float32).max).any():
            raise InputError(f"{name} is infinite, or too large for float32, in {cells.where(int(large.argmax()))}")
        low, high = np.nanpercentile(column, [1, 99])
        if high > low and (far := np.abs(column - (low + high) / 2) > FAR_OUT * (high - low)).any():
            cells.notes.append(
                f"{name} is {column[far][0]:.4g} in {cells.where(int(far.argmax()))}, far from its other values; "
                "if that is a fault, empty the cell, or it will spoil the column's scale"
            )
