"""A comparison's numbers as tables of text."""

from collections.abc import Callable
from typing import Any

import numpy as np

from worldmodel.analysis import statistics
from worldmodel.analysis.comparison import Cell, Comparison
from worldmodel.analysis.curves import describe, group_by_options
from worldmodel.analysis.statistics import Estimate, Scores

Table = list[list[str]]  # the first row is the header


def task_table(comparison: Comparison, task: str) -> Table:
    header = ["Method", "Setting", "Runs scored", "Diverged", "Mean", "Median", "IQM", "Area under curve"]
    rows = [
        [
            cell.method,
            cell.setting or "–",
            str(len(cell.finals)),
            _diverged(cell),
            *_estimates([cell.finals], statistics.median_run),
            with_interval(statistics.bootstrap(statistics.mean, [cell.areas])),
        ]
        for cell in comparison.on_task(task)
    ]
    return [header, *rows]


def aggregate_table(scores: dict[str, Scores]) -> Table:
    rows = [[method, *_estimates(tasks, statistics.median)] for method, tasks in scores.items()]
    return [["Method", "Mean", "Median", "IQM"], *rows]


def improvement_table(scores: dict[str, Scores]) -> Table:
    def chance(row: str, column: str) -> str:
        if row == column:
            return "–"
        return with_interval(statistics.bootstrap_improvement(scores[row], scores[column]), ".2f")

    return [["Row beats column", *scores], *([row, *(chance(row, column) for column in scores)] for row in scores)]


def options_table(comparison: Comparison) -> Table:
    """The options that differ. If none does, the table has only its header."""
    methods = list(dict.fromkeys(cell.method for cell in comparison.cells))
    return [["Option", *methods], *([key, *row.values()] for key, row in comparison.differing_options().items())]


def settings_table(comparison: Comparison, cell: Cell) -> Table:
    rows = []
    for runs in group_by_options(cell.tried, comparison.tuned):
        score = np.mean([curve.final(comparison.final) for curve in runs])
        diverged = sum(curve.diverged for curve in runs)
        rows.append((score, [describe(runs[0], comparison.tuned), str(len(runs)), str(diverged), f"{score:.4g}"]))
    return [["Setting", "Runs", "Diverged", "Mean"], *(row for _, row in sorted(rows, key=lambda row: -row[0]))]


def with_interval(estimate: Estimate, spec: str = ".4g") -> str:
    value, low, high = (format(float(x), spec) for x in estimate)
    return value if np.isnan(estimate.low) else f"{value} [{low}, {high}]"


def _estimates(scores: Scores, median: Callable[..., Any]) -> list[str]:
    return [
        with_interval(statistics.bootstrap(s, scores)) for s in (statistics.mean, median, statistics.interquartile_mean)
    ]


def _diverged(cell: Cell) -> str:
    scored, in_all = (sum(curve.diverged for curve in runs) for runs in (cell.choice.curves, cell.tried))
    return f"{scored} ({in_all} of {len(cell.tried)} in the sweep)" if in_all > scored else str(scored)


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
