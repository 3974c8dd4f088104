"""The pictures of a dream: its charts, and one episode, real above imagined, as its task draws itself."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw

from environments.task import Task
from worldmodel.analysis.charts import COLOURS, NotebookFigure
from worldmodel.trained.dream.comparison import Episode
from worldmodel.trained.video import draw_observations, enlarged

MAX_CURVES = 23
LABEL_SHARE = np.array([0.13, 0.06])  # of a panel's width and height
DISAGREEMENT = "members' disagreement (1 is usual)"
ERROR_PANELS = {
    "observation: squared error": {
        "obs_error": "imagined",
        "repeat_error": "repeating the last one seen",
        "reconstruction_error": "reconstructed",
    },
    "reward: absolute error": {"reward_error": "imagined"},
    "continuation: Brier score": {"continuation_error": "imagined"},
    "set cells": {"precision": "precision", "recall": "recall"},
    "share right in every cell": {"exact_frames": "frames", "exact_dreams": "dreams so far"},
    "the dreams' spread, as a variance": {"spread": "among the dreams", "ensemble_error": "error of their mean"},
    DISAGREEMENT: {"disagreement": "imagined"},
}
ROWS = ("real", "imagined", "difference")
STRIP_FRAMES = 25  # the GIF has them all
FRAME_INCHES = 0.62
CAPTION_PIXELS, GAP_PIXELS = 18, 8


def errors_figure(table: dict[str, list]) -> Figure:
    panels = {title: lines for title, lines in ERROR_PANELS.items() if set(lines) <= set(table)}
    figure, all_axes = _panels(list(panels), columns=2 if len(panels) == 4 else 3)
    for axes, lines in zip(all_axes, panels.values(), strict=True):
        # A good model's lines lie on each other and on the frame, so each has its own look and is not clipped.
        for (name, label), colour, style in zip(lines.items(), COLOURS, ("o-", "x--", ".:"), strict=False):
            axes.plot(table["horizon"], np.array(table[name], float), style, color=colour, label=label, clip_on=False)
        axes.set(xlabel="steps imagined", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if len(lines) > 1:
            axes.legend(frameon=False, fontsize=9)
    return figure


def curves_figure(episode: Episode, names: list[str]) -> Figure:
    """Each entry of a vector observation, and the reward, with every imagined sample; and an ensemble's doubt."""
    entries = min(episode.real.shape[1], MAX_CURVES)
    names = [f"{name} (observed)" if name == "reward" else name.replace("$", r"\$") for name in names]
    curves = {names[i]: (episode.real[:, i], episode.imagined[..., i]) for i in range(entries)}
    curves["reward"] = episode.rewards, episode.imagined_rewards
    if episode.disagreement is not None:
        curves[DISAGREEMENT] = np.full(len(episode.real), np.nan), episode.disagreement
    figure, all_axes = _panels(list(curves), columns=3, height=2.3)
    steps = np.arange(len(episode.real)) + 1 - episode.observed
    for axes, (real, imagined) in zip(all_axes, curves.values(), strict=True):
        samples = axes.plot(steps[-imagined.shape[1] :], imagined.T, color=COLOURS[0], alpha=0.4, linewidth=1)
        truth = axes.plot(steps, real, ".-", color="black")
        marker = axes.axvline(0.5, color=COLOURS[1])
        axes.set_xlabel("steps imagined")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    labels = ["real", "imagined", "observing stops"]
    figure.legend([truth[0], samples[0], marker], labels, loc="outside lower center", ncols=3, frameon=False)
    return figure


def calibration_figure(calibration: dict[str, Any]) -> Figure:
    """A calibrated model's points lie on the diagonal."""
    titles = {"reward": "reward, by its real sign", "continuation_bins": "continuation", "value_bins": "value"}
    shown = {name: title for name, title in titles.items() if name in calibration}
    figure, all_axes = _panels(list(shown.values()), columns=3)
    for axes, name in zip(all_axes, shown, strict=True):
        groups = sorted(calibration[name].values(), key=lambda group: -group["count"])
        points = np.array([(group["predicted"], group["real"]) for group in groups], float)
        axes.plot(*points.T, "o", color=COLOURS[0])
        low, high = min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1])
        axes.plot([low, high], [low, high], ":", color="grey")
        axes.set(xlabel="predicted", ylabel="real")
        labelled: list[np.ndarray] = []
        for group, point in zip(groups, points, strict=True):
            if not any((abs(point - other) < LABEL_SHARE * (high - low)).all() for other in labelled):
                axes.annotate(f"{group['count']:,}", point, xytext=(5, -9), textcoords="offset points", fontsize=8)
                labelled.append(point)
    figure.supxlabel("each point is a mean; labels count its steps, where there is room", fontsize=9)
    return figure


def latents_figure(usage: dict[str, Any]) -> Figure:
    titles = {"kl_per_variable": "KL from the prior, in nats", "perplexity": "classes in use (1 is a dead variable)"}
    shown = {name: title for name, title in titles.items() if name in usage}
    figure, all_axes = _panels(list(shown.values()), columns=2)
    for axes, name in zip(all_axes, shown, strict=True):
        axes.bar(range(len(usage[name])), usage[name], color=COLOURS[0])
        axes.set_xlabel("latent variable")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _panels(titles: list[str], columns: int, height: float = 3.1) -> tuple[Figure, list[Axes]]:
    columns = min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    figure = NotebookFigure((4.2 * columns, height * rows), layout="constrained")
    all_axes = [figure.add_subplot(rows, columns, number + 1) for number in range(len(titles))]
    for axes, title in zip(all_axes, titles, strict=True):
        axes.set_title(title, fontsize=11)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, all_axes


def frames_of(task: Task, episode: Episode) -> np.ndarray:
    """uint8 [3, T, height, width, 3], in the order of `ROWS`, for the first of the imagined samples."""
    real, imagined = (
        np.array(draw_observations(task, x, episode.real), float) for x in (episode.real, episode.imagined[0])
    )
    wrong = np.abs(real - imagined).max(axis=-1, keepdims=True) / 255
    return np.stack([real, imagined, 250 + wrong * (np.array([213, 40, 0]) - 250)]).round().astype(np.uint8)


def strip(frames: np.ndarray, episode: Episode) -> Figure:
    _, steps, height, width, _ = frames.shape
    skipped = max(episode.observed - STRIP_FRAMES // 5, 0)
    shown = range(skipped, min(steps, skipped + STRIP_FRAMES))
    aspect = np.clip(height / width, 0.4, 2.5)
    figure = NotebookFigure((FRAME_INCHES * len(shown) + 1.6, 3 * FRAME_INCHES * aspect + 1.1), layout="constrained")
    axes = figure.add_subplot()
    for row in range(len(ROWS)):
        for t in shown:
            extent = (t - 0.46, t + 0.46, row + 0.46, row - 0.46)
            axes.imshow(frames[row, t], extent=extent, aspect=aspect, interpolation="antialiased")
    axes.axvline(episode.observed - 0.5, color=COLOURS[1], linewidth=2)
    axes.text(episode.observed - 0.4, -0.56, "imagining from here", color=COLOURS[1], fontsize=10)
    axes.set(xlim=(shown[0] - 0.55, shown[-1] + 0.5), ylim=(2.5, -0.5))
    axes.set_yticks(range(len(ROWS)), ROWS)
    columns = [_captions(episode, t) for t in shown]
    axes.set_xticks(shown, ["\n".join(column) for column in columns])
    headings = "\n".join(["action", *[""] * (len(columns[0]) - 3), "real reward", "imagined reward"])
    axes.annotate(headings, (0, 0), (-3.5, -3.5), "axes fraction", "offset points", ha="right", va="top")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


def _captions(episode: Episode, t: int) -> list[str]:
    """The action that led to a frame, its real reward, and the imagined one once there is one."""
    ahead = t - episode.observed
    numbers = [*np.ravel(episode.actions[t])[:3], episode.rewards[t]]
    return [*map(_short, numbers), _short(episode.imagined_rewards[0, ahead]) if ahead >= 0 else ""]


def _short(number: float) -> str:
    rounded = round(float(number), 2) + 0.0  # the sum turns −0 into 0
    return f"{rounded:.0f}" if 100 <= abs(rounded) < 1e5 else f"{rounded:.3g}"


def animation(frames: np.ndarray, episode: Episode) -> list[Image.Image]:
    images = []
    for t in range(frames.shape[1]):
        panels, ahead = [enlarged(frame) for frame in frames[:, t]], t + 1 - episode.observed
        captions = ("real", f"imagined, step {ahead}" if ahead > 0 else "observing", "difference")
        stride = max(panels[0].width, 110) + GAP_PIXELS
        image = Image.new("RGB", (3 * stride - GAP_PIXELS, panels[0].height + CAPTION_PIXELS), "white")
        for column, (panel, caption) in enumerate(zip(panels, captions, strict=True)):
            image.paste(panel, (column * stride, CAPTION_PIXELS))
            colour = COLOURS[1] if column == 1 and ahead > 0 else "black"
            ImageDraw.Draw(image).text((column * stride + 2, 2), caption, colour, font_size=12)
        images.append(image)
    return images
