"""A dataset as a file presents it: named columns whose sizes are known before they are read."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from environments.contract import AnySpace


def label_of(column: str) -> str:
    return f"column {column}" if column.isdecimal() else column


class Step(NamedTuple):
    time: str | None = None  # its column
    unit: Literal["rows", "numbers", "seconds"] = "rows"  # numbers are in that column's own unit
    size: float = 1.0
    rows: float = 1.0  # of the table, usually, in each step
    is_even: bool = True  # whether the table's own steps were

    def __str__(self) -> str:
        if self.unit == "rows":
            return f"{self.size:g} row" + "s" * (self.size != 1)
        if self.unit == "numbers":
            return f"{self.size:g}, in the unit of {label_of(self.time or '')}"
        lengths = {"day" if self.size == 86_400 else "days": 86_400, "h": 3600, "min": 60, "s": 1}
        name = next((name for name, x in lengths.items() if self.size >= x and self.size % (x / 2) == 0), "s")
        return f"{self.size / lengths[name]:g} {name}"


class Account(NamedTuple):
    step: Step
    used: int  # rows that a step begins with, ends with, or passes
    left_out: dict[str, int]  # the others, by the reason

    def as_dict(self) -> dict[str, Any]:
        rows = {"rows": self.used + sum(self.left_out.values()), "rows_used": self.used, "rows_left_out": self.left_out}
        return {"time": self.step.time, "step": str(self.step), **rows}


def account_lines(account: dict[str, Any]) -> dict[str, str]:
    """Of `Account.as_dict`, by their titles."""
    left_out = account["rows_left_out"]
    reasons = ": " + "; ".join(f"{count:,} {why}" for why, count in left_out.items()) if left_out else ""
    return {
        "time": label_of(account["time"]) if account["time"] else "none, so the rows are taken as they lie",
        "step": account["step"],
        "rows": f"{account['rows']:,}, of which {account['rows_used']:,} are used, "
        f"and {sum(left_out.values()):,} left out{reasons}",
    }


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
    levels: list[list[float] | None]  # of each action that has only a few values
    are_immediate: list[bool]  # of each input
    are_all_switches: bool  # whether every step's actions are 0 or 1
    account: Account

    @property
    def switches(self) -> list[bool]:
        """For each action, whether it is only ever 0 or 1."""
        return [levels == [0, 1] for levels in self.levels]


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
