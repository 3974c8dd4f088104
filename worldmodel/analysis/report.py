"""One self-contained page of statistics and plots."""

import os
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from worldmodel.analysis import plots, statistics, tables
from worldmodel.analysis.charts import Line, curve_line, draw, spread_in_words
from worldmodel.analysis.comparison import Cell, Comparison
from worldmodel.analysis.curves import ROUNDING, Curve, curves_of, group_by_options, resolve_keys, varying_labels
from worldmodel.analysis.page import Page
from worldmodel.analysis.plots import Keys, check_final, counted
from worldmodel.analysis.sources import ResultsLike, caveats, checked_output, named_results
from worldmodel.analysis.statistics import RUNS_FOR_A_MEAN, RUNS_FOR_A_MEDIAN, Scores
from worldmodel.errors import InputError
from worldmodel.results.diagnosis import findings
from worldmodel.results.outputs import check_output
from worldmodel.results.record import Results
from worldmodel.runtime.files import write_json, write_text

# These bound the page's size and its time. The tables still hold every method and task.
MAX_LINES, MAX_COMPARED, MAX_TASK_PLOTS, MAX_POPULATIONS = 8, 6, 24, 4
MAX_FINDINGS = 30
DIAGNOSTICS = {
    "q_loss": "Q's loss",
    "critic_loss": "the critic's loss",
    "model_loss": "the model's loss",
    "open_loop_obs_error/open_loop_repeat_error": "the model's error, as a share of repeating's",
    "open_loop_reward_error": "the error of imagined rewards",
}


def report(
    results: ResultsLike,
    output: str | os.PathLike[str] | None = None,
    *,
    final: float = 0.1,
    best_over: Keys = None,
    overwrite: bool = False,
) -> str:
    """Compare methods on tasks, with statistics and plots. Returns the tables as text.

    Args:
        results: What `train` or `load` returns, or a run's path; a list of either; or a dict of them by name.
        output: An .html page to write. The winning configs of any sweep are written beside it.
        final: The share of training that a final score averages.
        best_over: The options to tune. By default, every swept number.
        overwrite: Replace even a file that `report` did not write.

    Example:
        print(worldmodel.report(["runs/ours", "runs/baseline"], "report.html"))
    """
    check_final(final)
    path = None if output is None else checked_output(output, (".html", ".htm"), "report", overwrite, results)
    named = named_results(results)
    curves = curves_of(named)
    if not any(curve.options.get("env") or np.isfinite(curve.values).any() for curve in curves):
        raise InputError("these runs had no environment, so there are no scores; plot a loss with `plot --metric`")
    comparison = Comparison(curves, resolve_keys(best_over, curves), final)
    winners = _winners(comparison, path, overwrite) if path else {}
    page = Page(f"Report: {', '.join(named)}", draws=path is not None)
    for warning in _warnings(named, comparison):
        page.note(warning, "warning")
    _findings(page, named)
    page.note(_brackets_in_words(comparison))
    _suites(page, comparison, named)
    _across_tasks(page, comparison)
    for number, task in enumerate(comparison.tasks):
        _one_task(page, comparison, task, number < MAX_TASK_PLOTS)
        if path and number < MAX_TASK_PLOTS:
            _losses(page, comparison, task, named)
    if len(options := tables.options_table(comparison)) > 1:
        page.heading("Options that differ")
        page.table(options)
    _populations(page, named)
    _explanation(page, comparison, named)
    if path:
        page.text += _write_winners(winners)
        write_text(path, page.html(), "report")
    return "\n".join(page.text).strip()


def _warnings(named: dict[str, Results], comparison: Comparison) -> list[str]:
    found = caveats(named)
    if diverged := sum(curve.diverged for curve in comparison.curves):
        total = len(comparison.curves)
        found.append(f"{diverged} of {total} runs diverged, and count as the lowest score on their task.")
    for task in comparison.tasks:
        lengths = {cell.method: cell.length for cell in comparison.on_task(task)}
        counts = np.array(list(lengths.values()))
        if (counts.min(axis=0) < (1 - ROUNDING) * counts.max(axis=0)).any():
            listed = "; ".join(f"{method}: {_length_in_words(*length)}" for method, length in lengths.items())
            found.append(f"On {task}, runs of different lengths are ranked, each at its own end ({listed}).")
    if len(comparison.tasks) > 1:
        for task in comparison.disputed:
            found.append(f"The runs on {task} disagree on its reference scores, so none are used.")
    return found


def _brackets_in_words(comparison: Comparison) -> str:
    few = any(len(cell.finals) < RUNS_FOR_A_MEAN for cell in comparison.cells)
    needed = f" A median needs {RUNS_FOR_A_MEDIAN} runs to get one, and a mean or an IQM {RUNS_FOR_A_MEAN}."
    return "Brackets are 95% intervals." + (needed if few else "")


def _length_in_words(offline: int, steps: int) -> str:
    return f"{offline:,} offline updates and {steps:,} steps" if offline else f"{steps:,} steps"


def _findings(page: Page, named: dict[str, Results]) -> None:
    found = [f"{name}. {line}" if len(named) > 1 else line for name in named for line in findings(named[name])]
    if found:
        page.heading("What went wrong")
    for line in found[:MAX_FINDINGS]:
        page.note(line, "warning")
    if len(found) > MAX_FINDINGS:
        page.note(f"{len(found) - MAX_FINDINGS} more are in the results, as meta['findings'].")


def _suites(page: Page, comparison: Comparison, named: dict[str, Results]) -> None:
    for suite in tables.suites_in(comparison):
        page.heading(f"The {suite.name} suite")
        page.table(tables.scores_table(comparison, suite, named))
        for warning in tables.warnings_on(comparison, suite):
            page.note(warning, "warning")
        for note in tables.notes_on(suite):
            page.note(note)
    if len(savings := tables.savings_table(comparison)) > 1:
        page.heading("Real steps saved, against the same learner with no model")
        page.table(savings)


def _losses(page: Page, comparison: Comparison, task: str, named: dict[str, Results]) -> None:
    """A panel for each loss and each of the model's errors that any method has."""
    panels: dict[str, list[Line]] = {}
    for (metric, title), cell in product(DIAGNOSTICS.items(), comparison.on_task(task)[:MAX_LINES]):
        curves = [other for curve in cell.choice.curves if (other := _of_metric(curve, named, metric))]
        if curves:
            panels.setdefault(title, []).append(curve_line(cell.method, curves, _style(comparison, cell.method)))
    if panels:
        figure = draw(panels, "steps", "")
        for axes, lines in zip(figure.axes, panels.values(), strict=False):
            values = np.concatenate([line.estimate.value for line in lines])
            if 0 < 100 * np.fmin.reduce(values) < np.fmax.reduce(values):
                axes.set_yscale("log")
        page.folded_figure("Losses and the model's errors", figure, f"Losses and the model's errors on {task}")


def _of_metric(curve: Curve, named: dict[str, Results], metric: str) -> Curve | None:
    """The same run's curve of another metric, from its first update on. With a slash, it is the ratio of two."""
    metrics = named.get(curve.labels["source"], {}).get("metrics", {})
    if not all(name in metrics for name in metric.split("/")):
        return None
    evaluated = np.isfinite(metrics["steps"][:, curve.run_id])
    values, *divisor = (metrics[name][evaluated, curve.run_id] for name in metric.split("/"))
    values = values / np.where(divisor[0] > 0, divisor[0], np.nan) if divisor else values
    values = np.where(metrics["updates"][evaluated, curve.run_id] > 0, values, np.nan)
    if not np.isfinite(values).any():
        return None
    return replace(curve, steps=curve.steps[: len(values)], values=values, extremes=None)


def _across_tasks(page: Page, comparison: Comparison) -> None:
    scores = comparison.on_all_tasks()
    several = len(comparison.tasks) > 1
    if several and scores:
        page.heading(f"All {len(comparison.tasks)} tasks, normalised")
        page.table(tables.aggregate_table(scores, comparison.normalised_extremes()))
        if comparison.referenced:
            are_all = len(comparison.referenced) == len(comparison.tasks)
            which = "every task" if are_all else ", ".join(comparison.referenced)
            page.note(f"On {which}, 0 and 1 are the reference scores.")
    if len(scores) > 1:
        among = f", among the best {MAX_COMPARED}" if len(scores) > MAX_COMPARED else ""
        page.heading(f"Probability of improvement{among}")
        page.table(tables.improvement_table(dict(list(scores.items())[:MAX_COMPARED])))
    if len(scores) > 1 or (several and scores):
        page.figure(_profiles(comparison, dict(list(scores.items())[:MAX_LINES])), "Performance profiles")


def _profiles(comparison: Comparison, scores: dict[str, Scores]) -> Figure:
    every = np.concatenate([task for tasks in scores.values() for task in tasks])
    margin = 0.05 * np.ptp(every) or 0.5
    thresholds = np.linspace(every.min() - margin, every.max() + margin, 80)
    lines = []
    for name, tasks in scores.items():
        profile = statistics.profile_with_interval(tasks, thresholds)
        if sum(map(len, tasks)) < RUNS_FOR_A_MEAN:  # bands would fill the plot, and each step is a run anyway
            profile = statistics.without_interval(profile.value)
        lines.append(Line(name, thresholds, profile, _style(comparison, name)))
    x_label = "normalised final score" if len(comparison.tasks) > 1 else "final score"
    return draw({"Performance profiles": lines}, x_label, "share of runs above")


def _one_task(page: Page, comparison: Comparison, task: str, with_plot: bool) -> None:
    cells = comparison.on_task(task)
    page.heading(task)
    page.table(tables.task_table(comparison, task))
    tuned = [cell for cell in cells if cell.choice.settings > 1]
    for method in dict.fromkeys(cell.choice.method() for cell in tuned):
        page.note(f"{', '.join(cell.method for cell in tuned if cell.choice.method() == method)}: {method}.")
    if with_plot:
        best = {cell.method: cell.choice.curves for cell in cells[:MAX_LINES]}
        lines = [curve_line(counted(name, runs), runs, _style(comparison, name)) for name, runs in best.items()]
        note = spread_in_words(lines)
        if len(cells) > MAX_LINES:
            note += f"\nthe best {MAX_LINES} of {len(cells)} methods"
        page.figure(draw({"": lines}, "steps", "score", note=note), f"Learning curves on {task}")
    for cell in tuned:
        summary = f"{cell.method}: every setting on all seeds, and the winning config"
        page.folded(summary, tables.settings_table(comparison, cell), cell.config())


def _populations(page: Page, named: dict[str, Results]) -> None:
    """The first run of each set-up that has population-based training."""
    lineages = plots.member_curves(named, "parent")
    firsts = [group[0] for group in group_by_options(lineages, varying_labels(lineages))]
    for parents in firsts[:MAX_POPULATIONS]:
        page.heading(f"Population-based training: {plots.title_of(parents, lineages)}")
        page.figure(plots.lineage_figure(parents), "Which member descends from which")
        searched = {
            name: curve
            for name in parents.options["agent"]
            for curve in plots.member_curves(named, name)
            if (curve.labels, curve.identity) == (parents.labels, parents.identity)
        }
        if searched:
            page.figure(plots.options_figure(searched), "Each member's searched options over time")


def _style(comparison: Comparison, method: str) -> int:
    """A method keeps its colour in every plot."""
    return comparison.methods.index(method)


def _explanation(page: Page, comparison: Comparison, named: dict[str, Results]) -> None:
    points = [
        f"A run's final score is the mean of its evaluations in the last {comparison.final:.0%} of its steps.",
        "Each bracket, and each point of a band, is a 95% interval. That of a mean or an area is a t interval, and "
        "that of an IQM a bootstrap's, each with room for one more run at the lowest or highest score known on the "
        "task. That of a task's median is the sign test's, and those of shares and probabilities are Clopper and "
        "Pearson's. Where a learning curve has no band, thin lines show its runs.",
        "One method is shown to beat another only where the bracket of that probability lies above 0.5.",
        "IQM is the mean of the middle half of the runs. Area under the curve is the mean score over training.",
    ]
    if len(comparison.tasks) > 1:
        points.append(
            "Normalised scores run from 0 to 1 between a task's reference scores, or without those, between the "
            "lowest and highest evaluation of any run on it. "
            "Across tasks, the mean and median are those of the tasks' means, for methods that ran on all."
        )
    for name, results in named.items():
        versions = ", ".join(f"{package} {version}" for package, version in results["meta"].get("versions", {}).items())
        points.append(f"{name}: {len(results['runs'])} runs" + (f", with {versions}." if versions else "."))
    page.aside("Method", points)


def _winners(comparison: Comparison, page: Path, overwrite: bool) -> dict[Path, Cell]:
    """By the file that each config goes to."""
    cells = [cell for cell in comparison.cells if cell.choice.settings > 1]
    winners = {page.with_name(f"{page.stem}-best-{number}.json"): cell for number, cell in enumerate(cells, 1)}
    for path in winners:
        check_output(path, (), "report", overwrite)
    return winners


def _write_winners(winners: dict[Path, Cell]) -> list[str]:
    lines = ["\nWinning configs"] if winners else []
    for path, cell in winners.items():
        write_json(path, cell.config(), "report")
        lines.append(f"{path}: {cell.method} on {cell.task}, {cell.setting}")
    return lines
