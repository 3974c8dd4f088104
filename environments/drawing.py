"""Pictures: of grids and observations, of a plane seen from above, and those drawn in JAX."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image, ImageDraw

Colour = tuple[int, int, int]

CELL_PIXELS, CANVAS_PIXELS = 16, 256
OVERSAMPLING = 2  # Pillow draws without antialiasing
FLOOR, WALL = (245, 245, 240), (55, 60, 70)
BLUE, GREEN, ORANGE = (0, 114, 178), (0, 158, 115), (230, 159, 0)
GOAL = (150, 215, 190)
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
    image = Image.fromarray(np.asarray(picture, np.uint8)).convert("RGB")
    return np.asarray(image.resize((size, size), Image.Resampling.BOX))


class Canvas:
    """Shows `half_size` (x, y) either side of `centre`, with y upwards."""

    def __init__(self, half_size: tuple[float, float], centre: Any = (0, 0)) -> None:
        self._scale = OVERSAMPLING * CANVAS_PIXELS / (2 * max(half_size))
        self._corner = np.array([centre[0] - half_size[0], centre[1] + half_size[1]])
        width, height = (max(round(2 * half * self._scale), OVERSAMPLING) for half in half_size)
        self._image = Image.new("RGB", (width, height), FLOOR)
        self._draw = ImageDraw.Draw(self._image)

    def disc(self, centre: Any, radius: float, colour: Colour) -> None:
        self._draw.circle(self._pixel(centre), radius * self._scale, colour)

    def line(self, start: Any, end: Any, width: float, colour: Colour) -> None:
        self._draw.line([self._pixel(start), self._pixel(end)], colour, round(width * self._scale))
        for point in (start, end):
            self.disc(point, width / 2, colour)

    def box(self, centre: Any, half_size: Any, colour: Colour) -> None:
        diagonal = np.array([half_size[0], -half_size[1]])
        self._draw.rectangle([self._pixel(centre - diagonal), self._pixel(centre + diagonal)], colour)

    def picture(self) -> np.ndarray:
        return np.asarray(self._image.reduce(OVERSAMPLING))

    def _pixel(self, point: Any) -> tuple[float, float]:
        x, y = np.nan_to_num((np.asarray(point[:2]) - self._corner) * self._scale).clip(-1e4, 1e4)
        return float(x), float(-y)


class Sketch:
    """A square that shows `half_size` (x, y) either side of the origin, with y upwards.

    It is drawn in JAX, for the compiled loop. Edges are smoothed, so that a movement of less than a pixel shows.
    """

    def __init__(self, size: int, half_size: Any) -> None:
        centres = (np.arange(size) + 0.5) * 2 / size - 1
        grid = np.stack(np.meshgrid(centres * half_size[0], -centres * half_size[1]), axis=-1)
        self.points = grid.reshape(-1, 2).astype(np.float32)  # [size², 2], of the pixels' centres
        self._size, self._pixel = size, 2 * max(half_size) / size
        self._colours: Any = np.array([FLOOR], np.float32)

    def fill(self, cover: Any, colour: Colour) -> None:
        """`cover` [size²] is each pixel's share."""
        self._colours = self._colours + cover[:, None] * (np.array([colour], np.float32) - self._colours)

    def line(self, start: Array, end: Array, width: float, colour: Colour) -> None:
        along, offsets = (end - start)[None], self.points - start[None]
        share = jnp.clip((offsets * along).sum(axis=1) / jnp.maximum(jnp.square(along).sum(), 1e-12), 0, 1)
        distance = jnp.linalg.norm(offsets - share[:, None] * along, axis=1)
        self.fill(jnp.clip((width / 2 - distance) / self._pixel + 0.5, 0, 1), colour)

    def disc(self, centre: Array, radius: float, colour: Colour) -> None:
        self.line(centre, centre, 2 * radius, colour)

    def picture(self) -> Array:
        """uint8 [size, size, 3]."""
        return jnp.round(self._colours).astype(jnp.uint8).reshape(self._size, self._size, 3)


def draw_catch(env: Any, state: Any, size: int) -> Array:
    sketch, (rows, columns) = Sketch(size, (1, 1)), np.indices((size, size)).reshape(2, -1)
    rows, columns = rows * env.rows // size, columns * env.columns // size
    sketch.fill((state.paddle_y == rows) & (state.paddle_x == columns), BLUE)
    sketch.fill((state.ball_y == rows) & (state.ball_x == columns), ORANGE)
    return sketch.picture()


def draw_pendulum(env: Any, state: Any, size: int) -> Array:
    sketch, pivot = Sketch(size, (1.25, 1.25)), jnp.zeros(2)
    sketch.line(pivot, jnp.stack([-jnp.sin(state.theta), jnp.cos(state.theta)]), 0.2, BLUE)
    sketch.disc(pivot, 0.05, WALL)
    return sketch.picture()


OF_GYMNAX = {"Catch-bsuite": draw_catch, "Pendulum-v1": draw_pendulum}
