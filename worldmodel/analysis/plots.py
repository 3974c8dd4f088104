"""Learning curves, the final score against an option, and a population's members one by one."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from worldmodel.analysis.charts import (
    COLOURS,
    PANEL_SIZE,
    Line,
    NotebookFigure,
    curve_line,
    draw,
    learning_curve,
    mean_of,
    save_figure,
    spread_in_words,
)
from worldmodel.analysis.curves import (
    Curve,
    ResultsLike,
    caveats,
    choose_best,
    curves_of,
    describe,
    differing_options,
    files_of,
    furthest,
    group_by_options,
    named_results,
    resolve_keys,
    varying_labels,
)
from worldmodel.analysis.statistics import Estimate
from worldmodel.config import trees
from worldmodel.errors import InputError
from worldmodel.results.outputs import check_output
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
    """Means over runs with 95% intervals, or with the runs if they are few: one line per set-up or per value of `by`.

    `results` is what `train` or `load` returns, a path, a list of either, or a dict of them by name.
    With `x`, it shows the mean over the last `final` share of training against that option.
    With `members`, it shows every member of a population, in a panel for each run.
    """
    check_final(final)
    if window < 1 or (window > 1 and x):
        raise InputError("--window must be at least 1, and applies to learning curves, not to --x")
    if output is not None:
        check_output(Path(output).expanduser(), (".png", ".pdf", ".svg"), "plot", overwrite, files_of(results))
    if members and (by or panel or x or best_over):
        raise InputError(
            "--members draws a panel for each run, and cannot be combined with --by, --panel, --x or --best-over"
        )
    named = named_results(results)
    if members or metric.lower().startswith("member_"):
        figure = members_figure(named, metric, window)
    else:
        figure = _runs_figure(named, metric, window, (by, panel, x, best_over), final)
    for caveat in caveats(named):
        warnings.warn(caveat, stacklevel=2)
    if output is not None:
        _save(figure, Path(output).expanduser(), "plot")
    return figure


def plot_progress(results: Results, output: Path) -> None:
    """A run folder's own picture: the score, or a loss where there is no environment to give one."""
    metrics = results["metrics"]
    losses = [name for name in ("critic_loss", "model_loss", "q_loss") if name in metrics]
    metric = losses[0] if losses and np.isnan(metrics["score"]).all() else "score"
    _save(_runs_figure(named_results(results), metric, 1, (None,) * 4, 0.1), output)


def _save(figure: Figure, path: Path, command: str | None = None) -> None:
    with replacing(path, command) as file:
        save_figure(figure, file, path.suffix[1:].lower())


def _runs_figure(named: dict[str, Results], metric: str, window: int, keys: tuple[Keys, ...], final: float) -> Figure:
    scores = curves_of(named)
    curves = scores if metric == "score" else curves_of(named, metric)
    line_keys, panel_keys, x_keys, tuned = (resolve_keys(typed, curves) for typed in keys)
    if len(x_keys) > 1 or set(tuned) & {*line_keys, *panel_keys, *x_keys}:
        raise InputError("--x takes one option, and an option in --best-over cannot also be shown")

    untuned = [key for key in varying_labels(curves) if key not in tuned]
    if "task" in untuned and not panel_keys and "task" not in line_keys + x_keys:  # their scores are not comparable
        panel_keys = ["task"] * (len(group_by_options(curves, ["task"])) <= MAX_PANELS)
    line_keys = line_keys or [key for key in untuned if key not in panel_keys + x_keys]
    note = ""
    if tuned:
        curves, note = _best_settings(curves, scores, untuned, tuned, final)
    shown = line_keys + panel_keys + x_keys
    if pooled := {key for cell in group_by_options(curves, shown) for key in differing_options(cell)}:
        # Only --by leads here: without it, every set-up has a line.
        pooling = f"lines pool runs that differ in {_some_of(sorted(pooled))}"
        warnings.warn(f"{pooling}; add them to --by, or see --best-over", stacklevel=2)
        note = f"{pooling}\n{note}"

    panels = _panels(curves, line_keys, panel_keys, x_keys, window, final)
    y_label = f"{metric}, last {final:.0%} of training" if x_keys else metric
    note = f"{spread_in_words(line for lines in panels.values() for line in lines)}\n{note}".strip()
    return draw(panels, x_keys[0] if x_keys else "steps", y_label, markers=bool(x_keys), note=note)


def _some_of(keys: list[str], most: int = 3) -> str:
    return ", ".join(keys[:most]) + f" and {len(keys) - most} more options" * (len(keys) > most)


def check_final(final: float) -> None:
    if not 0 <= final <= 1:
        raise InputError(f"--final is a share of training, from 0 to 1, not {final}")


def counted(label: str, curves: Sequence[Curve]) -> str:
    diverged = sum(curve.diverged for curve in curves)
    return f"{label} ({len(curves)} run{'s' * (len(curves) > 1)}{f', {diverged} diverged' * (diverged > 0)})"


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
    panels: dict[str, list[Line]] = {
        describe(group[0], panel_keys): [] for group in group_by_options(curves, panel_keys)
    }
    if len(panels) > MAX_PANELS:
        raise InputError(f"--panel would make {len(panels)} panels; the limit is {MAX_PANELS}")
    for style, line in enumerate(group_by_options(curves, line_keys)):
        label = counted(describe(line[0], line_keys) or line[0].labels["source"], line)
        for members in group_by_options(line, panel_keys):
            drawn = (
                _final_line(label, members, style, x_keys[0], final)
                if x_keys
                else curve_line(label, members, style, window)
            )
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
    estimate = Estimate(*np.transpose(list(map(mean_of, groups, finals))))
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
        known = sorted(
            {name[7:] for results in named.values() for name in results["metrics"] if name.startswith("member_")}
        )
        hint = f"choose from {', '.join(known)}" if known else "these runs have no population"
        raise InputError(f"there is no {metric!r} for each member; {hint}")
    panels = {title_of(curve, curves): _lines(curve, window) for curve in curves[:MAX_RUNS]}
    note = f"the first {MAX_RUNS} of {len(curves)} runs" * (len(curves) > MAX_RUNS)
    return draw(panels, "steps", metric.removeprefix("member_"), note=note)


def options_figure(searched: dict[str, Curve]) -> Figure:
    """One run's searched options over time, each on the scale on which it is drawn."""
    panels = {
        "1 − gamma" if name == "gamma" else name: _lines(
            replace(curve, values=1 - curve.values) if name == "gamma" else curve
        )
        for name, curve in searched.items()
    }
    figure = draw(panels, "steps", "")
    for axes in figure.axes:
        axes.set_yscale("log")
    return figure


def lineage_figure(parents: Curve) -> Figure:
    """A line from each member back to its ancestor at the evaluation before, in the colour of its founder."""
    figure = NotebookFigure((1.6 * PANEL_SIZE[0], PANEL_SIZE[1]), layout="constrained")
    axes, members = figure.add_subplot(), np.arange(parents.values.shape[1])
    founders = members
    for row in np.flatnonzero(np.isfinite(parents.values[1:]).all(axis=1)) + 1:
        ancestors = parents.values[row].astype(int)
        founders = founders[ancestors]
        for founder in np.unique(founders):
            ends = [ancestors[founders == founder], members[founders == founder]]
            axes.plot(parents.steps[row - 1 : row + 1], ends, color=COLOURS[founder % len(COLOURS)])
    axes.set(xlabel="steps", ylabel="member", title="Lineage: a colour for each founding member")
    axes.set_yticks(members[:: -(-len(members) // 16)])
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _lines(curve: Curve, window: int = 1) -> list[Line]:
    return [
        Line(f"member {member}", *learning_curve([replace(curve, values=values)], window), member)
        for member, values in enumerate(curve.values.T)
    ]
