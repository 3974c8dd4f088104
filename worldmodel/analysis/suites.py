"""A suite's own tables: scores beside its floors and the published ones, their cost, and the real steps saved."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from worldmodel.analysis.comparison import Cell, Comparison
from worldmodel.analysis.curves import Curve
from worldmodel.analysis.tables import Table
from worldmodel.config import trees
from worldmodel.config.loading.suites import Suite, built_in_suites
from worldmodel.results.record import Results

TUNED = " †"


def suites_in(comparison: Comparison) -> list[Suite]:
    names = {str(trees.get(curve.options, "report.suite")) for curve in comparison.curves}
    return [suite for name, suite in built_in_suites().items() if name in names]


def scores_table(comparison: Comparison, suite: Suite, named: Mapping[str, Results]) -> Table:
    """A row for each task, and one of means where the tasks share a scale."""
    tasks = [task for task in suite.tasks if task in comparison.tasks]
    cells = {(cell.method, cell.task): cell for cell in comparison.cells if cell.task in tasks}
    ranges = [suite.tasks[task]["eval"]["reference_scores"] for task in tasks]
    columns: dict[str, list[float]] = {"Random": [low for low, _ in ranges], "Reference": [high for _, high in ranges]}
    if suite.floors:
        columns["Floor"] = [suite.floors[task] for task in tasks]
    for method in dict.fromkeys(method for method, _ in cells):
        own = [cells.get((method, task)) for task in tasks]
        columns[f"{method}: final"] = [cell.finals.mean() if cell else np.nan for cell in own]
        if suite.published:  # which are single evaluations
            columns[f"{method}: last"] = [_mean(cell, lambda curve: curve.values[-1]) for cell in own]
        columns[f"{method}: ms a step"] = [_mean(cell, lambda curve: _cost(curve, named)) for cell in own]
    columns |= {method: [each["scores"][task] for task in tasks] for method, each in suite.published.items()}
    rows = [
        [task + TUNED * (task in suite.tuned_on), *(_number(column[row]) for column in columns.values())]
        for row, task in enumerate(tasks)
    ]
    if len(tasks) > 1 and len({high for _, high in ranges}) == 1:
        rows.append(["Mean", *(_number(float(np.mean(column))) for column in columns.values())])
    return [["Task", *columns], *rows]


def notes_on(suite: Suite) -> list[str]:
    sources = "; ".join(f"{method}: {each['source']}" for method, each in suite.published.items())
    return [
        f"{suite.about} The cost is in milliseconds of one device, with evaluations and without compiling."
        + f" The auto agent was tuned on the tasks marked{TUNED}." * bool(suite.tuned_on),
        *[f"Published scores. {sources}."] * bool(sources),
    ]


def savings_table(comparison: Comparison) -> Table:
    """Each method beside the control of its task, if there is just one. Without any, the table has only its header."""
    rows = []
    for task in comparison.tasks:
        cells = comparison.on_task(task)
        controls = [cell for cell in cells if trees.get(cell.choice.curves[0].options, "agent.imagine") is False]
        for cell in (cell for cell in cells if len(controls) == 1 and cell is not controls[0]):
            control = controls[0]
            own, needed = (steps_to_reach(each, control.finals.mean()) for each in (cell, control))
            gain = cell.normalised.mean() - control.normalised.mean()
            steps = (f"{count:,.0f}" if math.isfinite(count) else "never" for count in (own, needed))
            ratio = f"{own / needed:.2f}" if math.isfinite(own) and needed else "–"
            rows.append([task, cell.method, _number(control.finals.mean()), *steps, ratio, f"{gain:+.2f}"])
    return [
        ["Task", "Method", "Control's final score", "Steps to it", "Control's steps", "Ratio", "Normalised gain"],
        *rows,
    ]


def steps_to_reach(cell: Cell, score: float) -> float:
    """The first evaluation at which the mean over the cell's runs is at least `score`; infinite if none is."""
    curves = cell.choice.curves
    steps = max((curve.steps for curve in curves), key=len)
    means = np.mean([np.interp(steps, curve.steps, curve.values) for curve in curves], axis=0)
    reached = steps[means >= score - 1e-6 * abs(score)]
    return float(reached[0]) if len(reached) else math.inf


def _mean(cell: Cell | None, of: Callable[[Curve], float]) -> float:
    return float(np.mean([of(curve) for curve in cell.choice.curves])) if cell else np.nan


def _cost(curve: Curve, named: Mapping[str, Results]) -> float:
    """Runs that trained together have the same seconds, in which a device took its share of them in turn."""
    if (results := named.get(curve.labels["source"])) is None or curve.steps[-1] <= 0:
        return np.nan
    seconds = np.fmax.reduce(results["metrics"]["seconds"], axis=0)
    turns = math.ceil((seconds == seconds[curve.run_id]).sum() / results["meta"].get("devices", 1))
    return 1000 * seconds[curve.run_id] / max(turns, 1) / curve.steps[-1]


def _number(value: float) -> str:
    return "–" if np.isnan(value) else f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
