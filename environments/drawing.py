"""Pictures of grids."""

from collections.abc import Sequence

import numpy as np

Colour = tuple[int, int, int]

CELL_PIXELS = 16
FLOOR, WALL = (245, 245, 240), (55, 60, 70)
BLUE, GREEN, ORANGE = (0, 114, 178), (0, 158, 115), (230, 159, 0)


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
