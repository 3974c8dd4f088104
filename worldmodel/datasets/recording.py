"""A dataset's rows in time order, and where its episodes end."""

import zlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from environments import Box, Discrete
from worldmodel.datasets.columns import first_row_where
from worldmodel.datasets.source import Source


@dataclass(frozen=True, eq=False)
class Recording:
    """Every stored row, [N, ...] each. Nothing writes to these arrays."""

    format: str
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray | None
    terminals: np.ndarray  # only ever on an episode's last row
    ends: np.ndarray  # each episode's last row
    action_space: Box | Discrete | None
    reference_scores: tuple[float, float] | None
    names: dict[str, str]  # what the file calls each column
    notes: list[str]  # what had to be inferred

    @cached_property
    def starts(self) -> np.ndarray:
        """The first row of each episode."""
        return np.flatnonzero(np.append(True, self.ends[:-1]))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts, append=len(self.ends))

    @property
    def returns(self) -> np.ndarray:
        return np.add.reduceat(self.rewards.astype(np.float64), self.starts)

    def without_observations(self) -> "Recording":
        return replace(self, observations=np.zeros(0), actions=np.zeros(0), next_observations=None)

    @cached_property
    def checksum(self) -> int:
        total = 0
        for values in (
            self.observations,
            self.actions,
            self.rewards,
            self.next_observations,
            self.terminals,
            self.ends,
        ):
            total = zlib.crc32(b"" if values is None else np.ascontiguousarray(values).data, total)
        return total


def split_into_episodes(
    source: Source, columns: dict[str, np.ndarray], names: dict[str, str], limit: int | None
) -> Recording:
    """`limit` is the task's time limit, which stands in where the file marks no timeouts."""
    notes, timeouts = [], columns.get("timeouts")
    terminals = columns["terminals"] if "terminals" in columns else columns["dones"]
    if "dones" in columns and "terminals" in columns:
        notes.append(f"{names['dones']} without {names['terminals']} is taken for a timeout")
        timeouts = columns["dones"] & ~terminals
    elif "dones" in columns and timeouts is not None and (terminals & timeouts).any():
        notes.append(f"{names['dones']} is also set at timeouts; those rows are taken not to have terminated")
        terminals = terminals & ~timeouts

    if "episode_terminals" in columns:
        ends = columns["episode_terminals"].copy()
    elif timeouts is not None:
        ends = terminals | timeouts
    else:
        ends = terminals | _at_the_limit(terminals, limit) if limit else terminals.copy()
        notes.append(
            f"it marks no timeouts, so episodes are cut at {limit} steps"
            if limit
            else "it marks no timeouts, so only terminals end episodes; give max_episode_steps if there was a limit"
        )
    if not (ends[-1] or terminals[-1]):
        notes.append("its last episode is unfinished, and counts as a timeout")
    ends[-1] = True
    if early := int((terminals & ~ends).sum()):
        notes.append(f"{early:,} terminals lie inside episodes, and are ignored: episode_terminals decides")

    observations, following = columns["observations"], columns.get("next_observations")
    if following is None:
        notes.append(
            "it stores no next observations, so each is the next row's, and a timeout's last row is not trained on"
        )
    elif (row := _first_jump(observations, following, ends)) is not None:
        notes.append(
            f"row {row} does not lead to the next row, yet ends no episode: are the rows shuffled, or flags missing?"
        )
    return Recording(
        source.format, observations, columns["actions"], columns["rewards"], following, terminals & ends, ends,
        source.action_space, source.reference_scores, names, notes,
    )  # fmt: skip


def steps_into_episode(ends: np.ndarray) -> np.ndarray:
    """[N]: 0 at each episode's first row."""
    rows = np.arange(len(ends))
    return rows - np.maximum.accumulate(np.where(np.append(True, ends[:-1]), rows, 0))


def _at_the_limit(terminals: np.ndarray, limit: int) -> np.ndarray:
    return steps_into_episode(terminals) % limit == limit - 1


def _first_jump(observations: np.ndarray, following: np.ndarray, ends: np.ndarray) -> int | None:
    def jumps(rows: np.ndarray) -> np.ndarray:
        return (following[rows] != observations[rows + 1]).reshape(len(rows), -1).any(axis=1)

    inside = np.flatnonzero(~ends)
    found = first_row_where(inside, jumps, entries_per_row=observations[0].size)
    return None if found is None else int(inside[found])
