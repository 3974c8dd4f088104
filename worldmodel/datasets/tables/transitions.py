"""From a log to the steps that are learned from, with an account of every row."""

from collections import Counter

import numpy as np

from worldmodel.config.options.replay import DatasetOptions
from worldmodel.datasets.account import Account, Step
from worldmodel.datasets.source import Source, TableFacts, in_memory
from worldmodel.datasets.tables.logs import Log, read_log
from worldmodel.errors import InputError

ROUNDING = 0.003  # of a column's usual change: float32 may lose that much


def read_transitions(options: DatasetOptions, like: Step | None = None) -> Source:
    """A step that lacks a cell is left out, which cuts its episode in two."""
    log = read_log(options, like)
    sizes = np.cumsum([len(options.observations or ()), len(options.actions or ())])
    observations, actions, rewards = np.split(log.values, sizes, axis=1)
    follows = log.grid.follows[1:]
    whole = ~np.isnan(log.values[:-1]).any(axis=1) & ~np.isnan(observations[1:]).any(axis=1)
    if not (kept := np.flatnonzero(follows & whole)).size:
        raise InputError("no two rows follow each other in one episode with all their cells, so it holds no step")
    notes = list(log.notes)
    if (lost := np.flatnonzero(follows & ~whole)).size:
        first = log.where(log.row_at(lost[0] + (not np.isnan(log.values[lost[0]]).any())))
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
    switches = [set(np.unique(x[~np.isnan(x)])) == {0, 1} for x in log.rows.values.T[slice(*sizes)]]
    are_all_switches = bool(np.isin(columns["actions"], (0, 1)).all())
    facts = TableFacts(list(options.observations or ()), switches, are_all_switches, account)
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
            whose = f" of {table.source}" * (len(log.tables) > 1)
            notes.append(f"rows {reason} are left out: {count:,}, the first in {first}{whose}")
        left_out.update(why.values())
    return Account(log.step, int(is_used.sum()), dict(left_out))
