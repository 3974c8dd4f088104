"""Learning curves, the final score against an option, and a population's members one by one."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from worldmodel.analysis import charts
from worldmodel.analysis.charts import COLOURS, Line, curve_line, draw, save_figure
from worldmodel.analysis.curves import (
    Curve,
    choose_best,
    curves_of,
    describe,
    differing_options,
    furthest,
    group_by_options,
    plural,
    resolve_keys,
    varying_labels,
)
from worldmodel.analysis.sources import ResultsLike, caveats, checked_output, named_results
from worldmodel.analysis.statistics import Estimate
from worldmodel.config import trees
from worldmodel.errors import InputError
from worldmodel.results.record import Results
from worldmodel.runtime.files import replacing

MAX_PANELS = 36
Keys = str | Sequence[str] | None
MAX_RUNS = 12


def plot(
    results: ResultsLike,
    output: str | os.PathLike[str] | None = None,
    *,
    metric: str = "score",
    window: int = 1,
    by: Keys = None,
    panel: Keys = None,
    x: str | None = None,
    final: float = 0.1,
    best_over: Keys = None,
    members: bool = False,
    overwrite: bool = False,
) -> Figure:
    """Draw means over runs, with 95% intervals, or with the runs themselves if they are few.

    Args:
        results: What `train` or `load` returns, or a run's path; a list of either; or a dict of them by name.
        output: A .png, .pdf or .svg to write. The figure is returned either way.
        metric: Any metric of the results.
        window: The number of evaluations that each point averages.
        by: Options, `variant` or `source`, whose values get a line each. By default every set-up does.
        panel: Options whose values get a panel each.
        x: An option to show the final score against, in place of learning curves.
        final: The share of training that a final score averages.
        best_over: Options of which only the best setting is kept.
        members: Show every member of a population, in a panel for each run.
        overwrite: Replace even a file that `plot` did not write.

    Example:
        worldmodel.plot("runs/sweep", "step-sizes.png", x="lr")
    """
    check_final(final)
    if window < 1 or (window > 1 and x):
        raise InputError("--window must be at least 1, and applies to learning curves, not to --x")
    path = None if output is None else checked_output(output, (".png", ".pdf", ".svg"), "plot", overwrite, results)
    if members and (by or panel or x or best_over):
        raise InputError(
            "--members draws a panel for each run, and cannot be combined with --by, --panel, --x or --best-over"
        )
    named = named_results(results)
    if members or metric.lower().startswith("member_"):
        figure = members_figure(named, metric, window)
    else:
        figure = _runs_figure(named, metric, window, final, (by, panel, x, best_over))
    for caveat in caveats(named):
        warnings.warn(caveat, stacklevel=2)
    if path:
        _save(figure, path, "plot")
    return figure


def plot_progress(results: Results, output: Path) -> None:
    """A run folder's own picture: the score, or a loss where there is no environment to give one."""
    metrics = results["metrics"]
    losses = [name for name in ("critic_loss", "model_loss", "q_loss", "imagined_cost") if name in metrics]
    metric = losses[0] if losses and np.isnan(metrics["score"]).all() else "score"
    _save(_runs_figure(named_results(results), metric), output)


def _save(figure: Figure, path: Path, command: str | None = None) -> None:
    with replacing(path, command) as file:
        save_figure(figure, file, path.suffix[1:].lower())


def _runs_figure(
    named: dict[str, Results], metric: str, window: int = 1, final: float = 0.1, keys: tuple[Keys, ...] = (None,) * 4
) -> Figure:
    """The `keys` are those of the lines, of the panels, of the x axis, and those to tune."""
    scores = curves_of(named)
    curves = scores if metric == "score" else curves_of(named, metric)
    line_keys, panel_keys, x_keys, tuned = (resolve_keys(typed, curves) for typed in keys)
    if len(x_keys) > 1 or set(tuned) & {*line_keys, *panel_keys, *x_keys}:
        raise InputError("--x takes one option, and an option in --best-over cannot also be shown")

    untuned = [key for key in varying_labels(curves) if key not in tuned]
    if "task" in untuned and not panel_keys and "task" not in line_keys + x_keys:  # their scores are not comparable
        panel_keys = ["task"] if len(group_by_options(curves, ["task"])) <= MAX_PANELS else []
    line_keys = line_keys or [key for key in untuned if key not in panel_keys + x_keys]
    note = ""
    if tuned:
        curves, note = _best_settings(curves, scores, untuned, tuned, final)
    shown = line_keys + panel_keys + x_keys
    if pooled := {key for cell in group_by_options(curves, shown) for key in differing_options(cell)}:
        # Only --by leads here: without it, every set-up has a line.
        more = f" and {len(pooled) - 3} more options" if len(pooled) > 3 else ""
        pooling = f"lines pool runs that differ in {', '.join(sorted(pooled)[:3])}{more}"
        warnings.warn(f"{pooling}; add them to --by, or see --best-over", stacklevel=2)
        note = f"{pooling}\n{note}"

    panels = _panels(curves, line_keys, panel_keys, x_keys, window, final)
    y_label = f"{metric}, last {final:.0%} of training" if x_keys else metric
    note = f"{charts.spread_in_words(line for lines in panels.values() for line in lines)}\n{note}".strip()
    return draw(panels, x_keys[0] if x_keys else "steps", y_label, markers=bool(x_keys), note=note)


def check_final(final: float) -> None:
    if not 0 <= final <= 1:
        raise InputError(f"--final is a share of training, from 0 to 1, not {final}")


def counted(label: str, curves: Sequence[Curve]) -> str:
    diverged = sum(curve.diverged for curve in curves)
    runs = plural(len(curves), "run")
    return f"{label} ({runs}, {diverged} diverged)" if diverged else f"{label} ({runs})"


def _best_settings(
    curves: list[Curve], scores: list[Curve], untuned: list[str], tuned: list[str], final: float
) -> tuple[list[Curve], str]:
    """The score chooses, whichever metric is shown."""
    choices = [choose_best(cell, tuned, final) for cell in group_by_options(scores, untuned)]
    kept = {id(curve) for choice in choices for curve in choice.curves}
    note = "\n".join(dict.fromkeys(choice.method() for choice in choices if choice.settings > 1))
    return [curve for curve, score in zip(curves, scores, strict=True) if id(score) in kept], note


def _panels(
    curves: list[Curve], line_keys: list[str], panel_keys: list[str], x_keys: list[str], window: int, final: float
) -> dict[str, list[Line]]:
    panels: dict[str, list[Line]] = {describe(curve, panel_keys): [] for curve in curves}
    if len(panels) > MAX_PANELS:
        raise InputError(f"--panel would make {len(panels)} panels; the limit is {MAX_PANELS}")
    for style, line in enumerate(group_by_options(curves, line_keys)):
        label = counted(describe(line[0], line_keys) or line[0].labels["source"], line)
        for members in group_by_options(line, panel_keys):
            if x_keys:
                drawn = _final_line(label, members, style, x_keys[0], final)
            else:
                drawn = curve_line(label, members, style, window)
            panels[describe(members[0], panel_keys)].append(drawn)
    return panels


def _final_line(label: str, curves: list[Curve], style: int, key: str, final: float) -> Line:
    groups = [
        [curve for set_up in group_by_options(group, varying_labels(group)) for curve in furthest(set_up)]
        for group in group_by_options(curves, [key])
    ]
    if all(type(group[0].value_of(key)) in (int, float) for group in groups):
        groups.sort(key=lambda group: group[0].value_of(key))
    finals = [np.array([curve.final(final) for curve in group]) for group in groups]
    estimate = Estimate(*np.transpose(list(map(charts.mean_of, groups, finals))))
    return Line(label, [group[0].value_of(key) for group in groups], estimate, style, finals)


def member_curves(named: Mapping[str, Results], metric: str) -> list[Curve]:
    """Curves [N, P] of the runs that record that metric for each member."""
    name = "member_" + metric.lower().removeprefix("member_")
    having = {source: results for source, results in named.items() if name in results["metrics"]}
    curves = [curve for curve in curves_of(having, name) if np.isfinite(curve.values).any()] if having else []
    return [replace(curve, values=curve.values[:, : trees.get(curve.options, "population.size")]) for curve in curves]


def title_of(curve: Curve, among: list[Curve]) -> str:
    seed = f"seed {curve.identity[0]}" if len({other.identity[0] for other in among}) > 1 else ""
    return ", ".join(filter(None, [describe(curve, varying_labels(among)), seed, f"run {curve.identity[1]}"]))


def members_figure(named: Mapping[str, Results], metric: str, window: int = 1) -> Figure:
    curves = member_curves(named, metric)
    if not curves:
        metrics = {name for results in named.values() for name in results["metrics"]}
        known = sorted(name.removeprefix("member_") for name in metrics if name.startswith("member_"))
        hint = f"choose from {', '.join(known)}" if known else "these runs have no population"
        raise InputError(f"there is no {metric!r} for each member; {hint}")
    panels = {title_of(curve, curves): _lines(curve, window) for curve in curves[:MAX_RUNS]}
    note = f"the first {MAX_RUNS} of {len(curves)} runs" if len(curves) > MAX_RUNS else ""
    return draw(panels, "steps", metric.removeprefix("member_"), note=note)


def options_figure(searched: dict[str, Curve]) -> Figure:
    """One run's searched options over time, each on the scale on which it is drawn."""
    panels = {}
    for name, curve in searched.items():
        if name == "gamma":
            name, curve = "1 − gamma", replace(curve, values=1 - curve.values)
        panels[name] = _lines(curve)
    figure = draw(panels, "steps", "")
    for axes in figure.axes:
        axes.set_yscale("log")
    return figure


def lineage_figure(parents: Curve) -> Figure:
    """A line from each member back to its ancestor at the evaluation before, in the colour of its founder."""
    figure = charts.NotebookFigure((1.6 * charts.PANEL_SIZE[0], charts.PANEL_SIZE[1]), layout="constrained")
    axes, members = figure.add_subplot(), np.arange(parents.values.shape[1])
    founders = members
    for row in np.flatnonzero(np.isfinite(parents.values[1:]).all(axis=1)) + 1:
        ancestors = parents.values[row].astype(int)
        founders = founders[ancestors]
        for founder in np.unique(founders):
            ends = [ancestors[founders == founder], members[founders == founder]]
            axes.plot(parents.steps[row - 1 : row + 1], ends, color=COLOURS[founder % len(COLOURS)])
    axes.set(xlabel="steps", ylabel="member", title="Lineage: a colour for each founding member")
    axes.set_yticks(members[:: math.ceil(len(members) / 16)])
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _lines(curve: Curve, window: int = 1) -> list[Line]:
    members = [replace(curve, values=values) for values in curve.values.T]
    return [curve_line(f"member {number}", [member], number, window) for number, member in enumerate(members)]
