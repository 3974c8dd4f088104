"""A comparison's numbers as tables of text: by task, across tasks, and beside a suite's own figures."""

import math
from collections.abc import Callable, Mapping
from itertools import chain, product

import numpy as np

from worldmodel.analysis import statistics
from worldmodel.analysis.comparison import Cell, Comparison
from worldmodel.analysis.curves import Curve, describe, furthest, group_by_options
from worldmodel.analysis.statistics import Estimate, Extremes, Scores
from worldmodel.config import trees
from worldmodel.config.loading.suites import Suite, alters_its_task, built_in_suites
from worldmodel.config.tasks import env_choices
from worldmodel.results.record import Results

Table = list[list[str]]  # the first row is the header
TUNED = " †"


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
    kinds = statistics.mean_with_interval, statistics.median_with_interval, statistics.interquartile_mean_with_interval
    rows = [[method, *(with_interval(kind(tasks, extremes)) for kind in kinds)] for method, tasks in scores.items()]
    return [["Method", "Mean", "Median", "IQM"], *rows]


def improvement_table(scores: dict[str, Scores]) -> Table:
    def chance(row: str, column: str) -> str:
        if row == column:
            return "–"
        return with_interval(statistics.improvement_with_interval(scores[row], scores[column]), ".2f")

    return [["Row beats column", *scores], *([row, *(chance(row, column) for column in scores)] for row in scores)]


def options_table(comparison: Comparison) -> Table:
    """The options that differ. If none does, the table has only its header."""
    rows = [[key, *row.values()] for key, row in comparison.differing_options().items()]
    return [["Option", *comparison.methods], *rows]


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


def suites_in(comparison: Comparison) -> list[Suite]:
    names = {str(trees.get(curve.options, "report.suite")) for curve in comparison.curves}
    return [suite for name, suite in built_in_suites().items() if name in names]


def scores_table(comparison: Comparison, suite: Suite, named: Mapping[str, Results]) -> Table:
    """A row for each task, one of means where those are usual, and the budgets of scores beside published ones."""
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
    for task in _altered(comparison, suite):
        for name in {"Random", "Reference", "Floor", *suite.published} & columns.keys():
            columns[name][tasks.index(task)] = np.nan
    rows = [
        [task + TUNED if task in suite.tuned_on else task, *(_number(column[row]) for column in columns.values())]
        for row, task in enumerate(tasks)
    ]
    if len(tasks) > 1 and suite.has_mean:
        rows.append(["Mean", *(_number(float(np.mean(column))) for column in columns.values())])
    if suite.published:
        budgets = {f"{cell.method}: last": _budget(cell) for cell in cells.values()} | suite.published
        for title, unit in ("Decisions", "decisions"), ("Simulator steps", "simulator_steps"):
            rows.append([title, *(f"{budgets[name][unit]:,}" if name in budgets else "" for name in columns)])
    return [["Task", *columns], *rows]


def _budget(cell: Cell) -> dict[str, int]:
    """What its runs had taken at their last evaluation."""
    curve = cell.choice.curves[0]
    decisions = int(curve.steps[-1])
    return {"decisions": decisions, "simulator_steps": decisions * trees.get(curve.options, "env.action_repeat", 1)}


def warnings_on(comparison: Comparison, suite: Suite) -> list[str]:
    """Where the runs are not like those that the suite's figures are of."""
    found = []
    if altered := _altered(comparison, suite):
        found.append(f"The config changes {', '.join(altered)}, so the suite's own figures are left out there.")
    budgets: dict[str, None] = {}
    for cell, path in product(comparison.cells, ("steps", "env.action_repeat")):
        if cell.task in suite.tasks:
            own, meant = trees.get(cell.choice.curves[0].options, path), trees.get(suite.tasks[cell.task], path, 1)
            if own != meant:
                budgets[f"{path}={own} in place of {meant}"] = None
    if budgets:
        found.append(f"Some runs have another budget than the suite's figures assume: {'; '.join(budgets)}.")
    return found


def notes_on(suite: Suite) -> list[str]:
    sources = "; ".join(f"{method}: {each['source']}" for method, each in suite.published.items())
    about = f"{suite.about} The cost is in milliseconds of one device, with evaluations and without compiling."
    if suite.tuned_on:
        about += f" The auto agent was tuned on the tasks marked{TUNED}."
    return [about, f"Published scores. {sources}."] if sources else [about]


def savings_table(comparison: Comparison) -> Table:
    """Each method beside its control, if there is just one. Without any, the table has only its header."""
    rows = []
    by_task = {task: comparison.on_task(task) for task in comparison.tasks}
    for cell in chain.from_iterable(by_task.values()):
        controls = [other for other in by_task[cell.task] if _is_control(other, cell)]
        if len(controls) != 1 or controls[0] is cell:
            continue
        (control,) = controls
        own, needed = (steps_to_reach(each, control.finals.mean()) for each in (cell, control))
        gain = cell.normalised.mean() - control.normalised.mean()
        steps = (f"{count:,.0f}" if math.isfinite(count) else "never" for count in (own, needed))
        ratio = f"{own / needed:.2f}" if math.isfinite(own) and needed else "–"
        rows.append([cell.task, cell.method, _number(control.finals.mean()), *steps, ratio, f"{gain:+.2f}"])
    header = ["Task", "Method", "Control's final score", "Steps to it", "Control's steps", "Ratio", "Normalised gain"]
    return [header, *rows]


def steps_to_reach(cell: Cell, score: float) -> float:
    """The first evaluation at which the mean over the cell's runs is at least `score`; infinite if none is."""
    curves = cell.choice.curves
    steps = max((curve.steps for curve in curves), key=len)
    means = np.mean([np.interp(steps, curve.steps, curve.values) for curve in curves], axis=0)
    reached = steps[means >= score - 1e-6 * abs(score)]
    return float(reached[0]) if len(reached) else math.inf


def _is_control(control: Cell, cell: Cell) -> bool:
    """Whether it lacks a model, and nothing else. Where a task needs memory, it would lack that too."""
    first, second = control.choice.curves[0], cell.choice.curves[0]
    suite = built_in_suites().get(str(trees.get(first.options, "report.suite")))
    if trees.get(first.options, "agent.imagine") is not False or (suite and cell.task in suite.needs_memory):
        return False
    return env_choices(first.full_options, first.options) == env_choices(second.full_options, second.options)


def _altered(comparison: Comparison, suite: Suite) -> list[str]:
    cells = (cell for cell in comparison.cells if cell.task in suite.tasks)
    return list(dict.fromkeys(cell.task for cell in cells if alters_its_task(cell.choice.curves[0].options)))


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
    if np.isnan(value):
        return "–"
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
