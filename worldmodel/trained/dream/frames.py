"""One episode, real above imagined, drawn as its task draws itself."""

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from environments.task import Task
from worldmodel.analysis.charts import COLOURS, NotebookFigure
from worldmodel.trained.dream.comparison import Episode
from worldmodel.trained.video import draw_observations, enlarged

ROWS = ("real", "imagined", "difference")
STRIP_FRAMES = 25  # the GIF has them all
FRAME_INCHES = 0.62
CAPTION_PIXELS, GAP_PIXELS = 18, 8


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
