"""A dataset as a file presents it: named columns whose sizes are known before they are read."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from environments.contract import AnySpace
from worldmodel.datasets.account import Account


class Column(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @property
    def size_in_memory(self) -> int:
        """The bytes that reading takes: the values as stored, and again as float32."""
        return math.prod(self.shape) * (self.dtype.itemsize + 4)


class TableFacts(NamedTuple):
    labels: list[str]  # of the observed columns
    switches: list[bool]  # for each action, whether it is only ever 0 or 1
    are_all_switches: bool  # whether every step's actions are 0 or 1
    account: Account


@dataclass
class Source:
    format: str
    columns: dict[str, Column]  # by the file's own names
    # As the file states them. A dict's or tuple's entries lie side by side, in the space's order.
    observation_space: AnySpace | None = None
    action_space: AnySpace | None = None
    reference_scores: tuple[float, float] | None = None
    notes: list[str] = field(default_factory=list)
    table: TableFacts | None = None
    exact: np.ndarray | None = None  # [N, 2, O]: observations and next ones in float64, if float32 blurs them


def in_memory(values: np.ndarray) -> Column:
    return Column(values.shape, values.dtype, lambda: values)


def rows_of(column: Column, rows: Any) -> Column:
    return Column((len(np.arange(column.shape[0])[rows]), *column.shape[1:]), column.dtype, lambda: column.read()[rows])


def as_vectors(parts: list[Column]) -> Column:
    """Columns with the same rows, each flattened, and side by side."""
    shape = (parts[0].shape[0], sum(math.prod(part.shape[1:]) for part in parts))

    def read() -> np.ndarray:
        return np.concatenate([part.read().reshape(shape[0], -1) for part in parts], axis=1)

    return Column(shape, np.result_type(*(part.dtype for part in parts)), read)


def joined(parts: list[Column], rows: slice = slice(None)) -> Column:
    """The same `rows` of several episodes' columns, one after another."""
    count = sum(len(range(part.shape[0])[rows]) for part in parts)

    def read() -> Any:
        return np.concatenate([part.read()[rows] for part in parts])

    return Column((count, *parts[0].shape[1:]), np.result_type(*{part.dtype for part in parts}), read)


def last_rows(lengths: list[int], flags: Any = True) -> Column:
    """`flags` on the last row of each episode, and false elsewhere."""

    def read() -> np.ndarray:
        column = np.zeros(sum(lengths), bool)
        column[np.cumsum(lengths) - 1] = flags
        return column

    return Column((sum(lengths),), np.dtype(bool), read)
