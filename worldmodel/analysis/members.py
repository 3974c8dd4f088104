"""A population's members one by one: their curves, their options over time, and who descends from whom."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from worldmodel.analysis.charts import COLOURS, PANEL_SIZE, Line, NotebookFigure, draw, learning_curve
from worldmodel.analysis.curves import Curve, curves_of, describe, varying_labels
from worldmodel.config import trees
from worldmodel.errors import InputError
from worldmodel.results.record import Results

MAX_RUNS = 12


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
