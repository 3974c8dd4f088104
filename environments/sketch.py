"""Pictures drawn in JAX, and so inside the compiled loop."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.drawing import BLUE, FLOOR, ORANGE, WALL, Colour


class Sketch:
    """A square that shows `half_size` (x, y) either side of the origin, with y upwards.

    Edges are smoothed, so that a movement of less than a pixel shows.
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
