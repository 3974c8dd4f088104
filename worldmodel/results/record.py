"""The results of an experiment, as they grow."""

import json
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from worldmodel.config import trees
from worldmodel.config.loading.layers import at_sweep_point
from worldmodel.config.trees import Tree

FORMAT = 2
CLOCKS = ("steps", "updates", "seconds")
NOTES = ("env_failures", "warnings")

Results = dict[str, Any]
Table = dict[str, np.ndarray]  # each metric [evaluations, runs], or [evaluations, runs, members]


class Record:
    """Runs may be evaluated at different times and different numbers of times; the gaps are NaN."""

    def __init__(self, config: Tree, runs: list[Tree], meta: Tree) -> None:
        self.config = config
        self.runs = runs
        self.meta = meta
        self.clear()

    def clear(self) -> None:
        count = len(self.runs)
        self.diverged = np.zeros(count, bool)
        self._lengths = np.zeros(count, int)
        self._capacity = 16
        self._table: Table = {name: np.full((self._capacity, count), np.nan) for name in (*CLOCKS, "score")}

    def forget(self, metric: str) -> None:
        self._table[metric][:] = np.nan

    def append(self, run_ids: Sequence[int], rows: Table) -> None:
        """Add evaluations [n, len(run_ids)] of runs that have had equally many."""
        start = self._lengths[run_ids[0]]
        stop = start + len(rows["steps"])
        if stop > self._capacity:
            self._capacity = 2 * stop
            self._table = {
                name: padded(values, (self._capacity, *values.shape[1:])) for name, values in self._table.items()
            }
        for name, values in rows.items():
            shape = self._capacity, len(self.runs), *values.shape[2:]
            self._table[name] = padded(self._table[name], shape) if name in self._table else np.full(shape, np.nan)
            place: Any = (slice(start, stop), run_ids, *map(slice, values.shape[2:]))
            self._table[name][place] = values
        self._lengths[run_ids] = stop

    @property
    def has_trained(self) -> bool:
        """Whether any run was evaluated after its start."""
        return bool(self._lengths.max() > 1)

    def last_evaluation(self, run_id: int) -> tuple[float, float] | None:
        """The steps and updates of the run's last evaluation, if it has had one."""
        row = self._lengths[run_id] - 1
        return (self._table["steps"][row, run_id], self._table["updates"][row, run_id]) if row >= 0 else None

    def warn(self, kind: str, message: str) -> None:
        """Say it once, and keep it in `meta[kind]`, one of `NOTES`, for whoever reads the results."""
        if message not in self.meta.get(kind, []):
            self.meta[kind] = [*self.meta.get(kind, []), message]
            warnings.warn(message, stacklevel=2)

    def table(self, run_ids: Sequence[int]) -> Table:
        length = self._lengths[run_ids].max()
        return {name: self._table[name][:length][:, run_ids] for name in self._names()}

    def results(self) -> Results:
        statuses = ("diverged" if diverged else "ok" for diverged in self.diverged)
        return {
            "format": FORMAT,
            "config": self.config,
            "meta": dict(self.meta),
            "runs": [run | {"status": status} for run, status in zip(self.runs, statuses, strict=True)],
            "metrics": self.table(range(len(self.runs))),
        }

    def _names(self) -> list[str]:
        return [*CLOCKS, "score", *sorted(set(self._table) - {*CLOCKS, "score"})]


def padded(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The values, grown to at least that shape with NaN."""
    missing = [(0, max(wanted - size, 0)) for wanted, size in zip(shape, values.shape, strict=True)]
    return np.pad(values, missing, constant_values=np.nan) if np.any(missing) else values


def json_lines(run_ids: Sequence[int], rows: Table) -> str:
    """A line of metrics.jsonl for each evaluation. A metric has a value per run, null for NaN."""
    lines = []
    for row in range(len(rows["steps"])):
        steps, updates, seconds = (float(rows[name][row, 0]) for name in CLOCKS)
        line: Tree = {"steps": int(steps)}
        if math.isfinite(seconds):  # the paper's files record only steps
            line |= {"updates": int(updates), "seconds": round(seconds, 3)}
        line["runs"] = list(run_ids)
        for name in sorted(set(rows) - set(CLOCKS)):
            if not np.isnan(rows[name][row]).all() or name == "score":
                line[name] = np.ma.masked_invalid(rows[name][row]).tolist()
        lines.append(json.dumps(line) + "\n")
    return "".join(lines)


def variant_options(config: Tree, variant: str | None) -> Tree:
    """A resolved config as one variant sees it, sweep included."""
    return trees.merge(trees.without(config, "variants"), config.get("variants", {}).get(variant, {}))


def run_options(config: Tree, run: Tree) -> Tree:
    """The options of one run: its variant's, at its sweep point."""
    return at_sweep_point(trees.without(variant_options(config, run["variant"]), "sweep"), run["sweep"])
