"""Pictures of grids and observations."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np

Colour = tuple[int, int, int]

CELL_PIXELS = 16
FLOOR, WALL = (245, 245, 240), (55, 60, 70)
BLUE, GREEN, ORANGE = (0, 114, 178), (0, 158, 115), (230, 159, 0)
PALETTE = (BLUE, ORANGE, GREEN, (213, 94, 0), (204, 121, 167), (86, 180, 233), (240, 228, 66), WALL)


def draw_grid(layers: Sequence[tuple[np.ndarray, Colour, int]]) -> np.ndarray:
    """Paint layers of (opacity [rows, columns], colour, margin in pixels) in order; uint8 [H, W, 3].

    Opacities between 0 and 1 let a decoder's probabilities be drawn like real observations.
    """
    rows, columns = np.shape(layers[0][0])
    picture = np.full((rows * CELL_PIXELS, columns * CELL_PIXELS, 3), FLOOR, np.float32)
    for opacity, colour, margin in layers:
        square = np.pad(np.ones((CELL_PIXELS - 2 * margin,) * 2), margin)
        cover = np.kron(np.clip(np.asarray(opacity, np.float32), 0, 1), square)[..., None]
        picture += cover * (np.array(colour) - picture)
    return picture.round().astype(np.uint8)


def draw_observation(obs: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """For a task that cannot draw itself: a grid with a colour per channel, or else a bar per entry.

    `scale`, of the same shape, is each entry's largest magnitude.
    """
    obs = np.asarray(obs, np.float32)
    if obs.ndim in (2, 3) and min(obs.shape[:2]) > 1:
        channels = np.moveaxis(np.atleast_3d(obs / max(scale.max(), 1e-9)), -1, 0)
        return draw_grid([(channel, colour, 0) for channel, colour in zip(channels, cycle(PALETTE))])
    heights = (obs / np.maximum(scale, 1e-9)).ravel()[None, :64] * 4
    levels = np.arange(4)[:, None]
    above, below, empty = (heights - levels)[::-1], -heights - levels, np.zeros((4, heights.size))
    return draw_grid([(np.vstack([above, empty]), BLUE, 0), (np.vstack([empty, below]), ORANGE, 0)])


def resized(picture: np.ndarray, size: int) -> np.ndarray:
    """uint8 [size, size, 3], from a picture of any shape."""
    from PIL import Image

    image = Image.fromarray(np.asarray(picture, np.uint8)).convert("RGB")
    return np.asarray(image.resize((size, size), Image.Resampling.BOX))
