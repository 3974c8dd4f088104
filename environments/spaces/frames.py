"""Stacks of the last few observations, oldest first: a grid's as further channels, and vectors end to end."""

import math
from typing import Any

import numpy as np


class Frames:
    """Its methods take any leading axes. Until an episode has enough observations, its first one is repeated."""

    def __init__(self, count: int, single: tuple[int, ...], channels: int | None = None) -> None:
        """`channels` is for a grid that is kept flat."""
        self.count, self.single = count, single
        grid = (*single, 1) if len(single) == 2 else single or (1,)
        self.shape = (*grid[:-1], count * grid[-1])
        self.depth = channels if channels and len(single) == 1 else grid[-1]  # a frame's numbers in each cell
        self._cells = math.prod(single) // self.depth

    @property
    def end_to_end(self) -> bool:
        return self._cells == 1

    def first(self, frame: Any) -> Any:
        return self._joined([self._by_cell(frame, self.single)] * self.count)

    def pushed(self, stack: Any, frame: Any) -> Any:
        return self._joined([self._by_cell(stack, self.shape)[..., self.depth :], self._by_cell(frame, self.single)])

    def newest(self, stack: Any) -> Any:
        cells = self._by_cell(stack, self.shape)[..., -self.depth :]
        return cells.reshape(cells.shape[:-2] + self.single)

    def apart(self, stacks: Any) -> list[Any]:
        """Stacks [B, ...], which may be flat, as flat frames [B, size]."""
        cells = stacks.reshape(len(stacks), self._cells, self.count, self.depth)
        return [cells[:, :, age].reshape(len(stacks), -1) for age in range(self.count)]

    def together(self, frames: list[Any]) -> Any:
        """The inverse of `apart`: [B, *shape]."""
        return self._joined([frame.reshape(len(frame), self._cells, self.depth) for frame in frames])

    def of_episodes(self, frames: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """The stacks of rows [N, ...] in time order, which lie `ages` [N] steps into their episodes."""
        rows, cells = np.arange(len(ages)), self._by_cell(frames, self.single)
        return self._joined([cells[rows - np.minimum(ages, back)] for back in reversed(range(self.count))])

    def _by_cell(self, values: Any, shape: tuple[int, ...]) -> Any:
        return values.reshape(*values.shape[: values.ndim - len(shape)], self._cells, math.prod(shape) // self._cells)

    def _joined(self, pieces: list[Any]) -> Any:
        stack = pieces[-1].__array_namespace__().concatenate(pieces, axis=-1)
        return stack.reshape(stack.shape[:-2] + self.shape)
