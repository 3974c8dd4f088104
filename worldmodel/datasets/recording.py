"""A dataset's rows in time order, and where its episodes end."""

import math
import zlib
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from environments.contract import AnySpace
from worldmodel.datasets.columns import CHUNK, NAMES
from worldmodel.datasets.source import Source, TableFacts
from worldmodel.errors import InputError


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
    jumps: np.ndarray  # the other rows that the next one does not follow
    observation_space: AnySpace | None  # as the file states them
    action_space: AnySpace | None
    reference_scores: tuple[float, float] | None
    names: dict[str, str]  # what the file calls each column
    notes: list[str]  # what had to be inferred
    action_masks: np.ndarray | None = None  # as the environment gave them
    next_action_masks: np.ndarray | None = None
    table: TableFacts | None = None
    exact: np.ndarray | None = None  # [N, 2, O]: observations and next ones in float64, if float32 blurs them

    @property
    def has_rewards(self) -> bool:
        """If not, they are zeros."""
        return "rewards" in self.names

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

    def split(self, share: float) -> tuple["Recording", "Recording"]:
        """All but about the last `share` of the rows, and those. They have no observation in common."""
        cut = math.ceil((1 - share) * len(self.ends))
        nearest = int(self.starts[np.abs(self.starts - cut).argmin()])
        cut = nearest if abs(nearest - cut) <= min(share, 1 - share) * len(self.ends) / 4 else cut
        if not 1 < cut < len(self.ends):
            raise InputError(f"its {len(self.ends)} steps are too few to hold out {share:.0%} of them")
        return self._rows(slice(cut - (not self.ends[cut - 1]))), self._rows(slice(cut, None))

    def _rows(self, rows: slice) -> "Recording":
        arrays: Any = {x.name: getattr(self, x.name) for x in fields(self)}
        arrays = {name: values[rows] for name, values in arrays.items() if isinstance(values, np.ndarray)}
        return replace(self, **arrays | {"ends": np.append(arrays["ends"][:-1], True)})

    def without_observations(self) -> "Recording":
        return replace(
            self,
            observations=np.zeros(0),
            actions=np.zeros(0),
            next_observations=None,
            action_masks=None,
            next_action_masks=None,
            exact=None,
        )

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
    notes, timeouts, marked = list(source.notes), columns.get("timeouts"), columns.get("episode_terminals")
    if "episode_starts" in columns:
        marked = np.append(columns["episode_starts"][1:], True)
    terminals = columns.get("terminals", columns.get("dones"))
    if terminals is None:
        assert marked is not None
        terminals = _guessed_terminals(marked, timeouts, limit, notes)
    elif "episode_starts" in columns:
        marked = marked | terminals
        if limit and "terminals" not in columns:
            terminals = terminals & ~_at_the_limit(marked, limit)
    if "dones" in columns and "terminals" in columns:
        notes.append(f"{names['dones']} without {names['terminals']} is taken for a timeout")
        timeouts = columns["dones"] & ~terminals
    elif timeouts is not None and (terminals & timeouts).any() and _holds_timeouts(terminals, timeouts, names):
        notes.append(
            f"{names.get('dones') or names['terminals']} is also set at timeouts; "
            "those rows are taken not to have terminated"
        )
        terminals = terminals & ~timeouts

    if marked is not None:
        ends = marked.copy()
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
    jumps = np.zeros_like(ends) if following is None else _jumps(observations, following, ends)
    if following is None:
        notes.append(
            "it stores no next observations, so each is the next row's, and a timeout's last row is not trained on"
        )
    elif jumps.any():
        notes.append(
            f"row {jumps.argmax()} does not lead to the next row, yet ends no episode, as if they were shuffled; "
            f"nothing is learned across the {jumps.sum():,} such places"
        )
    rewards = columns.get("rewards", np.zeros(len(ends), np.float32))
    return Recording(
        source.format, observations, columns["actions"], rewards, following, terminals & ends, ends, jumps,
        source.observation_space, source.action_space, source.reference_scores, names, notes,
        columns.get("action_masks"), columns.get("next_action_masks"), source.table, source.exact,
    )  # fmt: skip


def steps_into_episode(ends: Any) -> np.ndarray:
    """[N]: 0 at each episode's first row."""
    rows = np.arange(len(ends))
    return rows - np.maximum.accumulate(np.where(np.append(True, ends[:-1]), rows, 0))


def _guessed_terminals(
    ends: np.ndarray, timeouts: np.ndarray | None, limit: int | None, notes: list[str]
) -> np.ndarray:
    """For a file that says where episodes end, but not which of them terminated."""
    if timeouts is not None:
        return ends & ~timeouts
    if not limit:
        notes.append("it marks no terminals, so all episodes count as cut short; give any limit as max_episode_steps")
        return np.zeros_like(ends)
    notes.append(f"it marks no terminals, so episodes of fewer than {limit} steps, but the last, count as terminated")
    return np.append((ends & (steps_into_episode(ends) < limit - 1))[:-1], False)


def _holds_timeouts(terminals: np.ndarray, timeouts: np.ndarray, names: dict[str, str]) -> bool:
    """Whether that flag is gym's old `done`. Libraries that use the further names for timeouts may call it terminal."""
    has_usual_name = names["timeouts"].lower().removesuffix("s") in NAMES["timeouts"]
    return "dones" in names or bool(not has_usual_name and terminals[timeouts].all())


def _at_the_limit(terminals: np.ndarray, limit: int) -> np.ndarray:
    return steps_into_episode(terminals) % limit == limit - 1


def _jumps(observations: np.ndarray, following: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """[N]: where a row's next observation is not the next row's, though no episode ends."""
    jumps, size = np.zeros(len(ends), bool), max(CHUNK // observations[0].size, 1)
    for start in range(0, len(ends) - 1, size):
        after = observations[start + 1 : start + 1 + size]
        rows = slice(start, start + len(after))
        jumps[rows] = (following[rows] != after).reshape(len(after), -1).any(axis=1)
    return jumps & ~ends
