"""A real machine's steps in an SQLite file, to which each is safely written as it happens."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from environments.contract import Box
from environments.spaces.spaces import Spaces
from worldmodel.datasets.source import Column, Source
from worldmodel.errors import InputError

FILE_NAME, FORMAT_NAME, SQLITE_MARK = "steps.db", "a machine's steps", b"SQLite f"
FORMAT = 1  # the file's `user_version`


class Entry(NamedTuple):
    """One step, or [N, ...] of them. Observations are as the agent sees them, and actions the machine's numbers."""

    first: Any  # whether it begins an episode
    observation: Any
    action: Any
    reward: Any
    next_observation: Any
    terminated: Any
    truncated: Any
    action_mask: Any = ()  # as flags, if the machine gives any
    next_action_mask: Any = ()
    inputs: Any = ()  # a plant's, at the step's start


_NUMBERS = ("first", "reward", "terminated", "truncated")
_COLUMNS = ", ".join(f"{name} {'NUMERIC' if name in _NUMBERS else 'BLOB'} NOT NULL" for name in Entry._fields)


class Journal:
    """One thread may append while others read, each through a `Journal` of its own."""

    def __init__(self, path: Path, writes: bool = False) -> None:
        self.path, self._writes = path, writes
        with self._blaming("open"):
            address = f"{path.absolute().as_uri()}?mode={'rw' if writes else 'ro'}"
            self._file = sqlite3.connect(address, uri=True, isolation_level=None, check_same_thread=False)
            if (version := self._one("PRAGMA user_version")) != FORMAT:
                cause = "a later release wrote it; upgrade worldmodel" if version > FORMAT else "it holds no steps"
                raise InputError(f"cannot open {path}: {cause}")
            if writes:  # a commit is then one append and one sync
                self._file.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA fullfsync=ON")
            self.spaces = Spaces.from_json(self._one("SELECT spaces FROM about"))
        obs, mask = (self.spaces.observations.dtype.newbyteorder("<"), self.spaces.observations.shape), (bool, (-1,))
        flag, numbers = (bool, ()), ("<f4", self.spaces.actions.shape)
        self._layout = Entry(flag, obs, numbers, (np.float32, ()), obs, flag, flag, mask, mask, ("<f4", (-1,)))

    @staticmethod
    def blank(spaces: Spaces) -> bytes:
        """The content of a file with no steps."""
        with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as file:
            file.execute(f"PRAGMA user_version={FORMAT}")
            file.execute(f"CREATE TABLE steps (number INTEGER PRIMARY KEY, time REAL NOT NULL, {_COLUMNS})")
            file.execute("CREATE TABLE about (spaces TEXT NOT NULL)")
            file.execute("INSERT INTO about VALUES (?)", [spaces.to_json()])
            return file.serialize()

    def __len__(self) -> int:
        with self._blaming("read"):
            return self._one("SELECT coalesce(max(number) + 1, 0) FROM steps")

    def write(self, number: int, entry: Entry) -> None:
        """It is on the disk when this returns. A number that is written again is replaced, so a call can repeat."""
        values = [
            float(value) if name in _NUMBERS else np.asarray(value, dtype).tobytes()
            for name, value, (dtype, _) in zip(Entry._fields, entry, self._layout, strict=True)
        ]
        with self._blaming("write"):
            self._file.execute(f"REPLACE INTO steps VALUES (?, ?{', ?' * len(values)})", [number, time.time(), *values])

    def read(self, start: int, stop: int) -> Entry:
        return Entry(*self._columns(Entry._fields, start, stop))

    def column(self, name: str, stop: int) -> np.ndarray:
        return self._columns((name,), 0, stop)[0]

    def close(self) -> None:
        if self._writes:  # so that all is in one file again, unless someone is reading it
            with contextlib.suppress(sqlite3.Error):
                self._file.executescript("PRAGMA busy_timeout=0; PRAGMA journal_mode=DELETE")
        self._file.close()

    def _columns(self, names: tuple[str, ...], start: int, stop: int) -> list[np.ndarray]:
        query = f"SELECT {', '.join(names)} FROM steps WHERE number >= ? AND number < ? ORDER BY number"
        with self._blaming("read"):
            rows = self._file.execute(query, [start, stop]).fetchall()
        if len(rows) != stop - start:
            raise InputError(f"cannot read {self.path}: some of the steps {start} to {stop - 1} have been removed")
        columns = []
        for name, values in zip(names, zip(*rows, strict=True), strict=True):
            dtype, shape = getattr(self._layout, name)
            flat = np.array(values, dtype) if name in _NUMBERS else np.frombuffer(b"".join(values), dtype)
            columns.append(flat.reshape(len(rows), *shape))
        return columns

    def _one(self, query: str) -> Any:
        return self._file.execute(query).fetchall()[0][0]

    @contextlib.contextmanager
    def _blaming(self, verb: str) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise InputError(f"cannot {verb} {self.path}: {error}") from error


@contextlib.contextmanager
def open_journal(path: Path) -> Iterator[Source]:
    """As a dataset. An episode that a restart interrupted counts as cut off."""
    with contextlib.closing(Journal(path)) as journal:
        if not (count := len(journal)):
            raise InputError("it has no steps yet")
        spaces, example = journal.spaces, journal.read(0, 1)

        @cache
        def read(name: str) -> np.ndarray:
            if name == "truncated":
                return (journal.column(name, count) | np.append(read("first")[1:], False)) & ~read("terminated")
            values = journal.column(name, count)
            return values.astype(np.int64) if name == "action" and spaces.actions.whole.all() else values

        def column(name: str) -> Column:
            like = getattr(example, name)
            return Column((count, *like.shape[1:]), like.dtype, lambda: read(name))

        names = [name for name, x in example._asdict().items() if x.size and name not in ("first", "inputs")]
        actions = spaces.actions.own
        if isinstance(actions, Box) and not spaces.actions.counts:  # what was applied may lie beyond the bounds
            low, high = np.minimum(actions.low, read("action").min(0)), np.maximum(actions.high, read("action").max(0))
            actions = replace(actions, low=low, high=high)
        yield Source(FORMAT_NAME, {name: column(name) for name in names}, spaces.observations.space, actions)
