"""The page that says how far a fitted model can be trusted."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from worldmodel.analysis.charts import COLOURS, NotebookFigure
from worldmodel.analysis.page import Page
from worldmodel.datasets.source import account_lines
from worldmodel.replay.ring import Transition
from worldmodel.trained.forecasting.causes import MOST_RESPONSES, Causes, Response
from worldmodel.trained.forecasting.scores import BASELINES, Tested, as_table, method_in_words, not_overlapping

MOST_COLUMNS, MOST_DRAWN = 24, 10
MARGINS = {"left": 0.12, "right": 0.98, "top": 0.94, "bottom": 0.09, "hspace": 0.33, "wspace": 0.27}
_LINES = {"rmse": "the model", **BASELINES}


def fit_report(
    name: str, source: str, is_refitted: bool, rows: Transition, tested: Tested, causes: Causes | None, notes: list[str]
) -> Page:
    page, summary = Page(f"Forecasts: {name}", draws=True), tested.summary
    for title, line in account_lines(summary["data"]).items() if "data" in summary else ():
        page.note(f"{title.capitalize()}: {line}.")
    page.note(f"Tested on {source}, which the model never saw. {method_in_words(summary)}")
    page.table(as_table(summary))
    for verdict in summary["verdicts"]:
        page.note(verdict, "warning")
    if not summary["verdicts"]:
        page.note("The model is better than both simple forecasts, in every column.")
    if is_refitted:
        page.note("The model for use was fitted in the same way, on those rows too.")
    if causes:
        page.heading("What the log can tell")
        for line in causes.lines:
            page.note(line)
        for advice in causes.summary["advice"]:
            page.note(advice, "warning")
    text = list(page.text)
    if causes and causes.responses:
        page.figure(
            _responses(causes.responses, list(summary["rmse"])),
            "The model's responses to a step in each action and input",
        )
    for number, column in enumerate(list(summary["rmse"])[:MOST_COLUMNS]):
        page.heading(column)
        page.figure(_figure(rows, tested, number, column), f"Forecasts of {column} beside the truth, and their errors")
    if notes:
        page.aside("About the data", notes)
    page.text = text
    return page


def _responses(responses: list[Response], columns: list[str]) -> Figure:
    responses, columns = responses[:MOST_RESPONSES], columns[:MOST_RESPONSES]
    figure = NotebookFigure((max(2.5 * len(responses), 5), 0.6 + 1.9 * len(columns)), layout="constrained")
    panels = figure.subplots(len(columns), len(responses), sharex=True, squeeze=False)
    for response, own in zip(responses, panels.T, strict=True):
        own[0].set_title(f"{response.name} {response.size:+.3g}", fontsize=10, parse_math=False)
        own[-1].set_xlabel("steps")
        for axes, change, half in zip(own, response.changes.T, response.half_widths.T, strict=False):
            steps = np.arange(len(change)) + 1
            axes.plot(steps, change, color=COLOURS[0])
            axes.fill_between(steps, change - half, change + half, color=COLOURS[0], alpha=0.2, linewidth=0)
            axes.axhline(0, color="grey", linewidth=0.8)
            axes.spines[["top", "right"]].set_visible(False)
    for axes, column in zip(panels[:, 0], columns, strict=True):
        axes.set_ylabel(f"change in {column}", parse_math=False)
    figure.suptitle("What a lasting step does, with 90% intervals", fontsize=10)
    return figure


def _figure(rows: Transition, tested: Tested, number: int, column: str) -> Figure:
    figure = NotebookFigure((7.5, 5.6))
    panels = figure.subplot_mosaic("aa;bc", gridspec_kw=MARGINS)  # finding them would take longer than drawing
    _draw_forecasts(panels["a"], rows, tested, number)
    by_horizon, steps = tested.summary["by_horizon"], np.arange(tested.real.shape[1]) + 1
    errors = {name: np.array(by_horizon[name][column], float) for name in _LINES}
    style = ".-" if len(steps) < 10 else "-"
    for (name, label), colour in zip(_LINES.items(), COLOURS, strict=False):
        panels["b"].plot(steps, errors[name], style, color=colour, label=label)
    top = np.nanmax([*errors["rmse"], *errors["repeat_rmse"], 1e-12])  # a linear model may explode
    panels["b"].set(xlabel="steps ahead", ylabel="root mean square error", ylim=(0, 1.45 * top))
    panels["b"].legend(frameon=False, fontsize=8, loc="upper left")
    panels["c"].plot(steps, 100 * np.array(by_horizon["coverage"][column]), style, color=COLOURS[0])
    panels["c"].axhline(90, linestyle=":", color="grey")
    panels["c"].set(xlabel="steps ahead", ylabel="% in the 90% interval", ylim=(0, 102))
    panels["a"].set_ylabel(column, parse_math=False)
    for axes in panels.values():
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_forecasts(axes: Axes, rows: Transition, tested: Tested, number: int) -> None:
    """Forecasts that follow each other, around the worst one."""
    starts, horizon = tested.starts, tested.real.shape[1]
    apart = not_overlapping(starts, horizon)
    worst = int(np.square(tested.mean - tested.real)[apart, :, number].mean(axis=1).argmax())
    first = max(min(worst - MOST_DRAWN // 2, len(apart) - MOST_DRAWN), 0)
    apart = apart[first : first + MOST_DRAWN]
    shown = np.arange(max(starts[apart[0]] - tested.summary["context"], 0), starts[apart[-1]] + horizon)
    truth = np.reshape(rows.next_obs[shown], (len(shown), -1))[:, number].astype(float)
    cuts = np.flatnonzero((rows.terminated | rows.truncated)[shown]) + 1
    axes.plot(np.insert(shown + 1.0, cuts, np.nan), np.insert(truth, cuts, np.nan), color="black", linewidth=1)
    for index in apart:
        steps = starts[index] + 1 + np.arange(horizon)
        mean, half = tested.mean[index, :, number], tested.half_width[index, :, number]
        axes.plot(steps, mean, color=COLOURS[0], marker="o", markevery=[0], markersize=3)
        axes.fill_between(steps, mean - half, mean + half, color=COLOURS[0], alpha=0.2, linewidth=0)
    axes.set_xlabel("held-out step")
    axes.set_title("The truth in black; forecasts, each from its dot, with 90% intervals", fontsize=10)
