"""A grid as it looks from its single objects, so that what a learner finds out in one place holds in all.

An anchor is a channel in which, most often, exactly one cell is set. C counts the channels, and O the entries.
"""

import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.maths.pytrees import Params
from worldmodel.networks.observations import Grid, flatten

RADIUS = 4  # of a view, in cells
DECIDING_ROWS = 200  # a later change of anchors would undo what has been learned


class Anchors:
    def __init__(self, grid: Grid, count: int) -> None:
        self.grid, self.count = grid, min(count, grid[2])

    def init(self) -> Params:
        return {"rows": jnp.zeros(()), "single": jnp.zeros(self.grid[2])}

    def on_rows(self, seen: Params, obs: Array) -> Params:
        """Count the frames [N, ...] in which each channel has exactly one set cell."""
        single = ((flatten(obs).reshape(len(obs), -1, self.grid[2]) > 0.5).sum(axis=1) == 1).sum(axis=0)
        return {"rows": seen["rows"] + len(obs), "single": seen["single"] + single * (seen["rows"] < DECIDING_ROWS)}

    def with_views(self, seen: Params, frames: Array) -> Array:
        """Frames [..., O], followed by the cells around each anchor: zeros, where it is not single just now."""
        (rows, columns, channels), flat = self.grid, frames.reshape(-1, frames.shape[-1])
        down, across = min(RADIUS, rows - 1), min(RADIUS, columns - 1) * channels
        padded = jnp.pad(flat.reshape(len(flat), rows, -1), [(0, 0), (down, down), (across, across)])

        def view(frame: Array, cell: Array) -> Array:
            corner, size = (cell // columns, cell % columns * channels), (2 * down + 1, 2 * across + channels)
            return jax.lax.dynamic_slice(frame, corner, size).ravel()

        parts = [flat]
        for channel in jnp.argsort(-seen["single"], stable=True)[: self.count]:
            is_set = flat.reshape(len(flat), -1, channels)[..., channel] > 0.5
            parts.append(jax.vmap(view)(padded, is_set.argmax(axis=1)) * (is_set.sum(axis=1, keepdims=True) == 1))
        return jnp.concatenate(parts, axis=1).reshape(*frames.shape[:-1], -1)
