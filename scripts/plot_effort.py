"""Score against computation, from runs that differ in `agent.effort`: python scripts/plot_effort.py RUN... -o FILE"""

import argparse
from pathlib import Path

import numpy as np

import worldmodel
from worldmodel.analysis.charts import Line, draw, save_figure
from worldmodel.analysis.curves import group_by
from worldmodel.analysis.statistics import without_interval
from worldmodel.results.record import Results

SUMMARIES = {"last score": lambda scores: scores[-1], "mean over the run": lambda scores: scores[1:].mean(axis=0)}
TICKS = (10, 20, 40, 80)


def milliseconds(runs: list[Results]) -> float:
    """For one decision, in the fastest run: other work on the machine can only add to it."""
    return min(1000 * x["metrics"]["seconds"][-1, 0] / x["metrics"]["steps"][-1].sum() for x in runs)


def lines_of(runs: list[Results]) -> list[Line]:
    efforts = sorted(group_by(runs, lambda x: x["metrics"]["updates"][-1, 0]).values(), key=milliseconds)
    costs = np.array([milliseconds(each) for each in efforts])
    scores = [np.hstack([x["metrics"]["score"] for x in each]) for each in efforts]
    lines = []
    for style, (label, summary) in enumerate(SUMMARIES.items()):
        values = np.array([summary(each) for each in scores])
        lines.append(Line(label, costs, without_interval(values.mean(axis=1)), style, list(values)))
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("-o", "--output", type=Path, required=True)
    options = parser.parse_args()
    tasks = group_by(map(worldmodel.load, options.runs), lambda x: x["config"]["env"]["name"])
    panels = {task: lines_of(runs) for task, runs in tasks.items()}
    figure = draw(panels, "ms a decision", "score", note="thick: the mean over seeds; thin: each seed")
    for axes in figure.axes:
        axes.set_xscale("log")
        axes.set_xticks(TICKS, map(str, TICKS))
        axes.minorticks_off()
        axes.set_ylim(bottom=0)
    save_figure(figure, options.output, options.output.suffix[1:])


if __name__ == "__main__":
    main()
