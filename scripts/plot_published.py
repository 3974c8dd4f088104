"""Runs of whole suites, beside their published scores: python scripts/plot_published.py RUN... -o published.png"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from worldmodel.analysis.charts import Line, draw, save_figure
from worldmodel.analysis.curves import Curve, curves_of, group_by
from worldmodel.analysis.sources import named_results
from worldmodel.analysis.statistics import without_interval
from worldmodel.config.loading.suites import Suite, built_in_suites

TITLES = {"control": "DeepMind Control, 12 tasks", "locomotion": "Gymnasium's MuJoCo, 4 tasks"}
METHODS = {True: "worldmodel", False: "worldmodel with no model"}
LABEL_HEIGHT = 0.05  # as a share of the panel's


def mean_line(suite: Suite, curves: list[Curve], imagines: bool) -> Line:
    """The mean over the suite's tasks, for each seed and for all, by simulator step."""
    seeds = group_by(curves, lambda curve: curve.identity).values()
    if any({curve.labels["task"] for curve in seed} != set(suite.tasks) for seed in seeds):
        raise SystemExit(f"{METHODS[imagines]}: every seed needs every task of {suite.name}")
    means = np.transpose([np.mean([curve.values for curve in seed], axis=0) for seed in seeds])
    steps = curves[0].steps * curves[0].options["env"].get("action_repeat", 1)
    return Line(METHODS[imagines], steps, without_interval(means.mean(axis=1)), int(not imagines), list(means))


def mark_published(axes: Axes, suite: Suite) -> None:
    """A point for each, named at its right. From the top down, names move to clear the one above."""
    points = [
        (np.mean(list(each["scores"].values())), each["simulator_steps"], name.partition(",")[0])
        for name, each in suite.published.items()
    ]
    last = max(steps for _, steps, _ in points)
    axes.set_xlim(0, 1.36 * last)
    axes.set_xticks(np.linspace(0, last, 6))
    axes.set_ylim(bottom=0)
    heights: dict[int, float] = {}
    for score, steps, name in sorted(points, reverse=True):
        heights[steps] = min(score, heights.get(steps, np.inf) - LABEL_HEIGHT * axes.get_ylim()[1])
        axes.plot(steps, score, "o", color="0.25", markersize=4)
        axes.text(steps + 0.025 * last, heights[steps], name, fontsize=9, va="center")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("-o", "--output", type=Path, required=True)
    options = parser.parse_args()
    by_suite = group_by(curves_of(named_results(options.runs)), lambda curve: curve.options["report"]["suite"])
    suites = [built_in_suites()[name] for name in TITLES]
    panels = {}
    for suite, title in zip(suites, TITLES.values(), strict=True):
        methods = group_by(by_suite[suite.name], lambda curve: curve.full_options["agent"].get("imagine", True))
        panels[title] = [mean_line(suite, methods[key], key) for key in METHODS if key in methods]
    note = "thick: the mean over seeds; thin: each seed; points: published scores"
    figure = draw(panels, "simulator steps", "mean score", note=note)
    for axes, suite in zip(figure.axes, suites, strict=True):
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        mark_published(axes, suite)
    save_figure(figure, options.output, options.output.suffix[1:])


if __name__ == "__main__":
    main()
