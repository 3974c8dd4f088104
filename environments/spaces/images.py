"""The images in an observation, alone or beside other entries."""

import math
from typing import Any, NamedTuple

import numpy as np

from environments.contract import Box
from environments.spaces.frames import Frames
from environments.spaces.observations import Observations

LEAST_SIDE = 32  # of what is taken for an image unasked; anything smaller may well be a grid of symbols
MOST_CHANNELS = 16


class Image(NamedTuple):
    place: slice  # in one flat frame
    shape: tuple[int, ...]  # as the environment gives it
    dtype: Any
    low: float  # black
    high: float  # white

    @property
    def channels_first(self) -> bool:
        return len(self.shape) == 3 and self.shape[0] < min(self.shape[2], MOST_CHANNELS + 1)

    @property
    def sides(self) -> tuple[int, ...]:
        return self.shape[1:] if self.channels_first else self.shape[:2]

    @property
    def channels(self) -> int:
        return math.prod(self.shape) // math.prod(self.sides)


class Images:
    """Takes flat observations [B, O] apart into images [B, H, W, C], whose channels hold all frames, and a vector."""

    def __init__(self, observations: Observations, frames: Frames | None, least_side: int = LEAST_SIDE) -> None:
        self._frames, self._size = frames, observations.size
        self.count = frames.count if frames else 1
        low, high = observations.bounds
        found = (
            Image(x.place, x.space.shape, np.dtype(x.space.dtype), *_range(x.space, low[x.place], high[x.place]))
            for x in observations.parts
            if isinstance(x.space, Box) and len(x.space.shape) in (2, 3)
        )
        self.images = [x for x in found if min(x.sides) >= least_side and x.channels <= MOST_CHANNELS]
        ends = [0, *(end for x in self.images for end in (x.place.start, x.place.stop)), self._size]
        self.others = [slice(start, stop) for start, stop in zip(ends[::2], ends[1::2], strict=True)]  # around each

    def __bool__(self) -> bool:
        return bool(self.images)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Each [H, W, C]."""
        return [(*x.sides, self.count * x.channels) for x in self.images]

    @property
    def vector_size(self) -> int:
        return self.count * sum(place.stop - place.start for place in self.others)

    def split(self, flat: Any) -> tuple[list[Any], Any]:
        xp, frames = flat.__array_namespace__(), self._frames.apart(flat) if self._frames else [flat]
        images = [
            xp.concatenate([_channels_last(x, frame[:, x.place]) for frame in frames], axis=-1) for x in self.images
        ]
        return images, xp.concatenate([frame[:, place] for frame in frames for place in self.others], axis=1)

    def join(self, images: list[Any], vector: Any) -> Any:
        """The inverse of `split`."""
        xp, frames = vector.__array_namespace__(), []
        between = np.cumsum([place.stop - place.start for place in self.others])[:-1]
        for age, own in enumerate(xp.split(vector, self.count, axis=1)):
            pieces = xp.split(own, between, axis=1)
            for index, (image, values) in enumerate(zip(self.images, images, strict=True)):
                values = xp.split(values, self.count, axis=-1)[age]
                values = xp.moveaxis(values, -1, 1) if image.channels_first else values
                pieces.insert(2 * index + 1, values.reshape(len(values), -1))
            frames.append(xp.concatenate(pieces, axis=1))
        return self._frames.together(frames).reshape(len(vector), -1) if self._frames else frames[0]

    def pictures(self, frames: np.ndarray) -> np.ndarray:
        """uint8 [N, H, W, 3], of the first image in single frames [N, ...]."""
        image = self.images[0]
        values = _channels_last(image, frames.reshape(len(frames), -1)[:, image.place]).astype(np.float32)
        is_colour = image.channels == 3 or (image.channels == 4 and not image.channels_first)  # or else a stack
        values = values[..., :3] if is_colour else values[..., -1:].repeat(3, axis=-1)
        return np.clip(255 * (values - image.low) / (image.high - image.low), 0, 255).round().astype(np.uint8)


def _range(box: Any, low: np.ndarray, high: np.ndarray) -> tuple[float, float]:
    """The declared one, if there is one."""
    if np.isfinite(high.max() - low.min()) and low.min() < high.max():
        return float(low.min()), float(high.max())
    return 0.0, 255.0 if np.dtype(box.dtype).kind in "iu" else 1.0


def _channels_last(image: Image, flat: Any) -> Any:
    if image.channels_first:
        return flat.__array_namespace__().moveaxis(flat.reshape(len(flat), *image.shape), 1, -1)
    return flat.reshape(len(flat), *image.sides, -1)
