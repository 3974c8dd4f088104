"""One table: the numbers of the columns that were asked for, and the order of its rows."""

from typing import NamedTuple

import numpy as np

from worldmodel.config.options.plug_ins import is_users
from worldmodel.config.options.replay import DatasetOptions
from worldmodel.datasets.source import Step
from worldmodel.datasets.tables.cells import MISSING, NUMBER, Cells, as_text, is_value
from worldmodel.datasets.tables.formats import read_cells
from worldmodel.datasets.tables.numbers import markers_in, read_numbers
from worldmodel.datasets.tables.order import Order, episode_numbers, order_of
from worldmodel.datasets.tables.times import Time, time_of
from worldmodel.errors import InputError

LONGEST_FOOTER = 10  # rows
_SUMMARY = r"(?i)(total|sum|average|avg|mean|median|min|max|minimum|maximum|count|std|stdev)\W*"


class Table(NamedTuple):
    source: str
    cells: Cells
    names: list[str]  # the observations, the actions, the inputs, and any column of rewards
    values: np.ndarray  # [N, C], in the table's own order, with NaN for what is missing
    is_marked: np.ndarray  # [N, C], true where a cell says that there was no reading, and is not merely empty
    time: str | None
    order: Order


def read_table(source: str, options: DatasetOptions, like: Step | None, ranges: np.ndarray | None) -> Table:
    """`like` is the step of the log that a model was fitted on, and `ranges` [C, 2] are those of its columns."""
    observed, acted, reward = options.observations or [], options.drives, options.reward
    cells = read_cells(source, [*observed, *acted], options)
    if not (observed and options.actions):
        has = ", ".join(list(cells.frame)[:20])
        raise InputError(f"a table needs the names of its observations and of its actions (its columns: {has})")
    if cells.frame.empty:
        raise InputError("it has no rows")
    has_rewards = isinstance(reward, str) and (not is_users(reward) or cells.position(reward) is not None)
    names = [*observed, *acted, *([reward] if has_rewards else [])]
    _leave_out_text(cells, names)
    _leave_out_summaries(cells)
    episodes = np.zeros(len(cells.frame), int)
    if options.episode:
        episodes = episode_numbers(cells.column(options.episode).where(cells.is_data))
    time = _time(cells, options, names, episodes, like)

    values, is_marked = read_numbers(cells, names, options.decimal, options.missing)
    _leave_out_totals(cells, values)
    if "none" not in map(str.lower, options.missing or ()):
        for column, name in enumerate([*observed, *acted]):  # among rewards, −999 is a penalty
            known = np.zeros(0) if ranges is None else ranges[column][~np.isnan(ranges[column])]
            found = markers_in(values[:, column], name in acted, known)
            if found.any():
                cells.notes.append(_note_on_markers(cells, name, values[:, column], found))
            is_marked[:, column] |= found
        values[is_marked] = np.nan
    _check_sizes(cells, names, values)
    return Table(source, cells, names, values, is_marked, time and time.name, order_of(cells, time, episodes, values))


def _time(
    cells: Cells, options: DatasetOptions, names: list[str], episodes: np.ndarray, like: Step | None
) -> Time | None:
    given, used = options.time, [*names, *filter(None, [options.episode])]
    if given == "auto" and like and like.time in list(cells.frame) and cells.column(like.time or "").nunique() > 2:
        given = like.time
    step = like.size if like and like.unit == "seconds" else None
    time = time_of(cells, given, used, episodes, options.decimal, step)
    if time:
        cells.leave_out(np.flatnonzero(time.unreadable), f"with text in place of {time.name}")
    return time


def _leave_out_text(cells: Cells, names: list[str]) -> None:
    """Rows with words and no number: a remark, or the header again."""
    frame = cells.frame.reset_index(drop=True)
    for name in names:
        cells.column(name)  # which must exist
        column = frame.iloc[:, cells.position(name)]
        if column.dtype.kind != "O":
            return
        frame = frame[~as_text(column).str.lower().str.fullmatch(NUMBER)]
    rows = zip(frame.index, frame.apply(as_text).to_numpy().tolist(), strict=True) if len(frame) else ()
    texts = [at for at, row in rows if not any(map(is_value, row)) and not MISSING.issuperset(map(str.lower, row))]
    cells.leave_out(texts, "with only text")


def _leave_out_summaries(cells: Cells) -> None:
    """Last rows whose first cell calls them the mean, the maximum or the like."""
    is_summary = as_text(cells.frame.iloc[:, 0][-LONGEST_FOOTER - 1 :]).str.fullmatch(_SUMMARY).to_numpy()
    if not is_summary[0]:
        cells.leave_out(len(cells.frame) - len(is_summary) + np.flatnonzero(is_summary), "that sum up the others")


def _leave_out_totals(cells: Cells, values: np.ndarray) -> None:
    if len(rows := np.flatnonzero(~np.isnan(values).all(axis=1))) > 3:
        last = values[rows[-1]]
        if last.all() and np.allclose(last, np.nansum(values[rows[:-1]], axis=0), 1e-4, 0):
            cells.leave_out(rows[-1:], "that sum up the others")
            last[:] = np.nan


def _note_on_markers(cells: Cells, name: str, column: np.ndarray, found: np.ndarray) -> str:
    shown = " or ".join(f"{value:.6g}" for value in np.unique(column[found])[:3])
    return (
        f"{name} is {shown} in {found.sum():,} rows, first in {cells.where(int(found.argmax()))}; that is "
        "far from its other values, and is taken for no reading (--missing none keeps it)"
    )


def _check_sizes(cells: Cells, names: list[str], values: np.ndarray) -> None:
    for name, column in zip(names, values.T, strict=True):
        if np.isnan(column).all():
            raise InputError(f"its column {name} is empty, or only marks missing readings")
        if (large := np.abs(column) > np.finfo(np.float32).max).any():
            raise InputError(f"{name} is infinite, or too large for float32, in {cells.where(int(large.argmax()))}")
