"""A dataset as a file presents it: named columns whose sizes are known before they are read."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from environments import Box, Discrete


class Column(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @property
    def size_in_memory(self) -> int:
        """The bytes that reading takes: the values as stored, and again as float32."""
        return math.prod(self.shape) * (self.dtype.itemsize + 4)


@dataclass
class Source:
    format: str
    columns: dict[str, Column]  # by the file's own names
    action_space: Box | Discrete | None = None  # these two only where the file states them
    reference_scores: tuple[float, float] | None = None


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
