"""The page that shows a controller beside the one that wrote the log."""

import numpy as np
from matplotlib.figure import Figure

from worldmodel.analysis.charts import COLOURS, NotebookFigure
from worldmodel.analysis.page import Page
from worldmodel.planners.problem import Problem
from worldmodel.trained.control.assessing import Assessment, in_words

MOST_PANELS, SHOWN_STRETCHES = 12, 3


def assessment_page(problem: Problem, found: Assessment) -> Page:
    page = Page("The new controller beside the logged one", draws=True)
    page.note(f"In the model: {in_words(found.summary)}.")
    page.note(
        "It was played against the log's own inputs and disturbances, in members of the model that it did not "
        "plan with. What the log could not teach them, such as what happens far outside its ranges, is left out."
    )
    lengths = np.sum(np.asarray(found.logged.running), axis=1)
    for number, stretch in enumerate(np.argsort(-lengths, kind="stable")[1 : 1 + SHOWN_STRETCHES]):
        page.heading(f"Stretch {number + 1}")
        page.figure(
            _figure(problem, found, stretch, lengths[stretch]), "Both controllers' readings and actions, and the inputs"
        )
    return page


def _figure(problem: Problem, found: Assessment, stretch: int, steps: int) -> Figure:
    names = [*problem.observations, *problem.actions, *problem.inputs]
    logged, own = (
        np.hstack([x[stretch, :steps] for x in (y.obs, y.actions, y.inputs)]) for y in (found.logged, found.own)
    )
    figure = NotebookFigure((7.5, 0.7 + 1.15 * min(len(names), MOST_PANELS)), layout="constrained")
    panels = figure.subplots(min(len(names), MOST_PANELS), sharex=True)
    for place, (axes, name) in enumerate(zip(panels, names, strict=False)):
        style = "default" if name in problem.observations else "steps-post"
        axes.plot(logged[:, place], color="black", linewidth=1, drawstyle=style, label="the log")
        if name not in problem.inputs:
            axes.plot(own[:, place], color=COLOURS[0], drawstyle=style, label="the new controller")
        for limit in (problem.options.limits or {}).get(name, ()):
            if limit is not None:
                axes.axhline(limit, color=COLOURS[1], linestyle=":")
        axes.set_ylabel(name, parse_math=False)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    panels[-1].set_xlabel("step")
    return figure
