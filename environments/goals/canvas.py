"""Pictures of a plane, seen from above."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from environments.drawing import FLOOR, Colour

PIXELS = 256
OVERSAMPLING = 2  # Pillow draws without antialiasing
GOAL = (150, 215, 190)


class Canvas:
    """Shows `half_size` (x, y) either side of `centre`, with y upwards."""

    def __init__(self, half_size: tuple[float, float], centre: Any = (0, 0)) -> None:
        self._scale = OVERSAMPLING * PIXELS / (2 * max(half_size))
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
