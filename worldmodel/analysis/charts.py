"""Drawing means with their intervals. Only `Figure` is used, so no window opens and no global state changes."""

import io
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from worldmodel.analysis.curves import Curve, differing_options, show
from worldmodel.analysis.statistics import RUNS_FOR_A_MEAN, Estimate, mean_with_interval, without_interval

FIGURE_DPI = 130
# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333", "#999999")
DASHES = ("-", "--", ":", "-.")
MAX_POINTS = 400  # per line: more would not be seen
MAX_LEGEND = len(COLOURS) * len(DASHES)
PANEL_SIZE = (5.6, 3.7)


class Line(NamedTuple):
    label: str
    x: Any
    estimate: Estimate
    style: int
    runs: Sequence[np.ndarray] = ()  # at each x, the values behind the mean; drawn where it has no interval


class NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows it even if pyplot was never imported."""
        save_figure(self, buffer := io.BytesIO(), "png")
        return buffer.getvalue()


def curve_line(label: str, curves: Sequence[Curve], style: int, window: int = 1) -> Line:
    """The mean over runs, at the steps of the run that has come furthest."""
    steps = max(curves, key=lambda curve: (not curve.diverged, curve.steps[-1])).steps
    steps = steps[np.unique(np.linspace(0, len(steps) - 1, MAX_POINTS).round().astype(int))]
    values = [np.interp(steps, c.steps, _smoothed(c.values, window), left=np.nan, right=np.nan) for c in curves]
    return Line(label, steps, mean_of(curves, np.transpose(values)), style, list(np.transpose(values)))


def mean_of(curves: Sequence[Curve], values: np.ndarray) -> Estimate:
    """The mean of the curves' values [..., runs]. Only different runs of one set-up are a sample, with an interval."""
    extremes = curves[0].extremes
    estimate = mean_with_interval([values], [extremes or (np.nan, np.nan)])
    is_sample = len({curve.identity for curve in curves}) == len(curves) and not differing_options(curves)
    return estimate if is_sample else without_interval(estimate.value)


def spread_in_words(lines: Iterable[Line]) -> str:
    drawn = list(lines)
    parts = ["95% intervals"] if any(np.isfinite(line.estimate.low).any() for line in drawn) else []
    if any(_shows_runs(line).any() for line in drawn):
        parts.append("each run where there is none" if parts else "each run")
    return "means over runs" + (f", with {', or '.join(parts)}" if parts else "")


def _shows_runs(line: Line) -> np.ndarray:
    """At each x."""
    counts = np.array([np.isfinite(values).sum() for values in line.runs], int)
    return np.isnan(line.estimate.low) & (counts > 1)


def _smoothed(values: np.ndarray, window: int) -> np.ndarray:
    """The mean of each value and the `window` − 1 before it, as far as they exist."""
    known, ones = np.isfinite(values), np.ones(min(window, len(values)))
    sums, counts = (np.convolve(x, ones)[: len(values)] for x in (np.where(known, values, 0), known))
    return np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)


def draw(panels: dict[str, list[Line]], x_label: str, y_label: str, markers: bool = False, note: str = "") -> Figure:
    """One legend serves all panels. Text from users is never read as mathematics."""
    columns = min(len(panels), 3) if len(panels) != 4 else 2
    rows = math.ceil(len(panels) / columns)
    labels = {line.label for lines in panels.values() for line in lines}
    label_width = 0.075 * max(map(len, labels))  # in inches, as are the other sizes
    legend_columns = int(np.clip(PANEL_SIZE[0] * columns / (label_width + 0.6), 1, len(labels)))
    legend_height = 0.21 * math.ceil(min(len(labels), MAX_LEGEND) / legend_columns)
    width = max(PANEL_SIZE[0] * columns, min(label_width + 0.8, 20))
    figure = NotebookFigure((width, PANEL_SIZE[1] * rows + legend_height), layout="constrained")
    handles = {}
    for number, (title, lines) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, number + 1)
        positions = _lay_out_x(axes, [x for line in lines for x in line.x]) if markers else None
        for line in lines:
            x = line.x if positions is None else [positions[show(value)] for value in line.x]
            handles[line.label] = _draw_line(axes, line._replace(x=x), markers)
        if x_label == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_title(title, parse_math=False, fontsize=11)
        axes.set_xlabel(_mark_phases(axes, lines) if x_label == "steps" else x_label, parse_math=False)
        axes.set_ylabel(y_label, parse_math=False)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    shown = list(handles)[:MAX_LEGEND]
    if len(handles) > MAX_LEGEND:
        note = f"{note}\nthe legend names {MAX_LEGEND} of {len(handles)} lines".strip()
    legend = figure.legend(
        [handles[label] for label in shown], shown, loc="outside lower center", ncols=legend_columns,
        frameon=False, fontsize=9, title=note or None, title_fontsize=8,
    )  # fmt: skip
    for text in (*legend.get_texts(), legend.get_title()):
        text.set_parse_math(False)
    return figure


def save_figure(figure: Figure, file: Path | IO[bytes], kind: str, dpi: int = FIGURE_DPI) -> None:
    """Text in SVG and PDF stays editable, in fonts that publishers accept."""
    with mpl.rc_context({"svg.fonttype": "none", "pdf.fonttype": 42}):
        figure.savefig(file, format=kind, dpi=dpi)


def _draw_line(axes: Axes, line: Line, markers: bool) -> Any:
    colour, dashes = COLOURS[line.style % len(COLOURS)], DASHES[line.style // len(COLOURS) % len(DASHES)]
    value, low, high = line.estimate
    marker = "o" if markers or np.isfinite(value).sum() == 1 else None
    (handle,) = axes.plot(line.x, value, dashes, color=colour, marker=marker, markersize=4, label=line.label)
    if len(line.runs):
        _draw_runs(axes, line, _shows_runs(line), colour, as_points=marker is not None)
    if markers:
        axes.vlines(line.x, low, high, color=colour, alpha=0.6)
    axes.fill_between(line.x, low, high, color=colour, alpha=0.15, linewidth=0)
    return handle


def _draw_runs(axes: Axes, line: Line, shown: np.ndarray, colour: str, as_points: bool) -> None:
    if not shown.any():
        return
    if as_points:
        points = [(x, y) for x, values, show in zip(line.x, line.runs, shown, strict=True) if show for y in values]
        x, y = np.transpose(points)
        axes.scatter(x, y, s=10, color=colour, alpha=0.4, linewidths=0)
    else:
        runs = [np.column_stack([line.x, np.where(shown, values, np.nan)]) for values in np.transpose(line.runs)]
        alpha = 0.35 if len(runs) < RUNS_FOR_A_MEAN else 0.15
        axes.add_collection(LineCollection(runs, colors=colour, alpha=alpha, linewidths=0.7))


def _mark_phases(axes: Axes, lines: list[Line]) -> str:
    """Shade the offline phase, which lies before step 0. Returns the axis's label."""
    first, last = min(min(line.x) for line in lines), max(max(line.x) for line in lines)
    if first >= 0:
        return "steps"
    if last <= 0:
        axes.xaxis.set_major_formatter(lambda x, _: EngFormatter(sep="")(x - first))
        updates = np.array(MaxNLocator(6).tick_values(0, last - first))
        axes.set_xticks(first + updates[updates <= last - first])
        return "offline updates"
    axes.axvspan(first, 0, color="0.93", zorder=0)
    axes.axvline(0, color="0.4", linewidth=1)
    return "offline updates (shaded), then steps"


def _lay_out_x(axes: Axes, values: list[Any]) -> dict[str, float]:
    """Each option value's position: itself if a number, on a log scale if they span a wide range."""
    named = {show(value): value for value in values}
    numeric = all(type(value) in (int, float) for value in values)
    positions = named if numeric else {name: float(number) for number, name in enumerate(named)}
    if numeric and min(values) > 0 and max(values) >= 8 * min(values):
        axes.set_xscale("log")
        axes.minorticks_off()
    if len(positions) <= 12 or not numeric:
        axes.set_xticks(list(positions.values()), list(positions), parse_math=False)
    return positions
