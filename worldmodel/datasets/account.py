"""What was made of a table: its time, its step, and where each of its rows went."""

from typing import Any, Literal, NamedTuple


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
