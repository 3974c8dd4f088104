"""A comparison's numbers as tables of text."""

from collections.abc import Callable

import numpy as np

from worldmodel.analysis import statistics
from worldmodel.analysis.comparison import Cell, Comparison
from worldmodel.analysis.curves import describe, furthest, group_by_options
from worldmodel.analysis.statistics import Estimate, Extremes, Scores

Table = list[list[str]]  # the first row is the header


def task_table(comparison: Comparison, task: str) -> Table:
    header = ["Method", "Setting", "Runs scored", "Diverged", "Mean", "Median", "IQM", "Area under curve"]
    rows = [
        [
            cell.method,
            cell.setting or "–",
            str(len(cell.finals)),
            _diverged(cell),
            with_interval(statistics.mean_with_interval([cell.finals], [cell.extremes])),
            with_interval(statistics.median_run_with_interval(cell.finals)),
            with_interval(statistics.interquartile_mean_with_interval([cell.finals], [cell.extremes])),
            with_interval(statistics.mean_with_interval([cell.areas], [cell.extremes])),
            f"{cell.finals.min():.4g}",
            f"{cell.finals.max():.4g}",
        ]
        for cell in comparison.on_task(task)
    ]
    return [[*header, "Worst run", "Best run"], *rows]


def aggregate_table(scores: dict[str, Scores], extremes: list[Extremes]) -> Table:
    columns: dict[str, Callable[[Scores, list[Extremes]], Estimate]] = {
        "Mean": statistics.mean_with_interval,
        "Median": statistics.median_with_interval,
        "IQM": statistics.interquartile_mean_with_interval,
    }
    rows = [
        [method, *(with_interval(estimate(tasks, extremes)) for estimate in columns.values())]
        for method, tasks in scores.items()
    ]
    return [["Method", *columns], *rows]


def improvement_table(scores: dict[str, Scores]) -> Table:
    def chance(row: str, column: str) -> str:
        if row == column:
            return "–"
        return with_interval(statistics.improvement_with_interval(scores[row], scores[column]), ".2f")

    return [["Row beats column", *scores], *([row, *(chance(row, column) for column in scores)] for row in scores)]


def options_table(comparison: Comparison) -> Table:
    """The options that differ. If none does, the table has only its header."""
    methods = list(dict.fromkeys(cell.method for cell in comparison.cells))
    return [["Option", *methods], *([key, *row.values()] for key, row in comparison.differing_options().items())]


def settings_table(comparison: Comparison, cell: Cell) -> Table:
    rows = []
    for runs in map(furthest, group_by_options(cell.tried, comparison.tuned)):
        score = np.mean([curve.final(comparison.final) for curve in runs])
        diverged = sum(curve.diverged for curve in runs)
        rows.append((score, [describe(runs[0], comparison.tuned), str(len(runs)), str(diverged), f"{score:.4g}"]))
    return [["Setting", "Runs", "Diverged", "Mean"], *(row for _, row in sorted(rows, key=lambda row: -row[0]))]


def with_interval(estimate: Estimate, spec: str = ".4g") -> str:
    value, low, high = (format(float(x), spec) for x in estimate)
    return value if np.isnan(estimate.low) else f"{value} [{low}, {high}]"


def _diverged(cell: Cell) -> str:
    scored, in_all = (sum(curve.diverged for curve in runs) for runs in (cell.choice.curves, cell.tried))
    return f"{scored} ({in_all} of {len(cell.tried)} in the sweep)" if in_all > scored else str(scored)


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
