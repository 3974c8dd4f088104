"""Networks for grids, in which what is learned at one cell holds at all: the grid model's, and a learner's views."""

import math
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import one_hot, relu

from worldmodel.config.options.models import GridModelOptions
from worldmodel.maths.kernels import neighbourhoods, shifted_groups
from worldmodel.maths.pytrees import Params
from worldmodel.networks.layers import TRUNCATED_NORMAL_STD
from worldmodel.networks.observations import Grid, flatten

RECENT = 8  # steps of its own past that a cell reads; older ones reach it through the grid's summary
REACH = 2  # rows or columns further apart than this are not told how far
FIRST_FLIP_LOGIT, FIRST_EVENT_LOGIT = -5.0, -9.0  # most entries keep their value
RADIUS = 4  # of a view, in cells
DECIDING_ROWS = 200  # a later change of anchors would undo what has been learned


class Forecast(NamedTuple):
    """What is known of a step before its event is drawn."""

    cells: Array  # [U, R, K, B]
    flips: Array  # [C, R, K, B], the logit that an entry changes
    events: Array  # [2 × C × R × K, B], the logits of `Event`s, beside 0 for none


class Event(NamedTuple):
    """The one entry that chance settles for the whole grid, each [B]."""

    happens: Array
    entry: Array  # in the order [C, R, K]
    flips: Array  # whether that entry changes, or unexpectedly stays


class Mix(hk.Module):
    """A linear layer over the first axis. `gain` is the variance of its outputs at first, for inputs of variance 1."""

    def __call__(self, x: Array, units: int, gain: float = 1.0, bias: float | None = 0.0) -> Array:
        initial = hk.initializers.TruncatedNormal(math.sqrt(gain / len(x)) / TRUNCATED_NORMAL_STD)
        y = hk.get_parameter("w", (units, len(x)), init=initial) @ x.reshape(len(x), -1)
        if bias is not None:
            y += hk.get_parameter("b", (units, 1), init=hk.initializers.Constant(bias))
        return y.reshape(units, *x.shape[1:])


def forecast(options: GridModelOptions, history: Array, past_actions: Array, action: Array) -> Forecast:
    """From registers [C, R, K, B] and [A′, B], whose bit i is of i steps ago, and the action [A, B]."""
    units, channels, steps = options.cell_units, len(history), options.history - 1
    frame, changes = _bits(history, 1), history ^ (history >> 1)

    # For timers: when each channel last gained or lost an entry, anywhere.
    timers = jnp.concatenate([_anywhere(changes & history), _anywhere(changes & ~history), past_actions[:1]])
    past = jnp.concatenate([_bits(timers, steps), _bits(past_actions[1:], min(RECENT, steps))])
    counts = frame.sum(axis=(1, 2))
    present = jnp.concatenate([jnp.log1p(counts), 1 / (1 + counts), 2 * action])
    summary = Mix()(past, options.summary_units, 0.5) + Mix()(present, options.summary_units)

    inside = jnp.full_like(frame[:1], 0.3)  # which tells an empty neighbour from the edge
    x = Mix()(neighbourhoods(jnp.concatenate([frame, inside])), units, 8.0, None)
    x += Mix()(_bits(changes, min(RECENT, steps)), units, 0.5, None) + Mix()(_in_sight(frame), units, 1.0, None)
    x = relu(x + Mix()(action, units, 0.5)[:, None, None])
    for _ in range(options.blocks):
        distant, summary = _from_afar(x, summary)
        near = Mix()(shifted_groups(x), units, 2.0, None) + Mix()(x, units, 1.0, None)
        x = relu(x + Mix()(relu(near + distant), units))
    distant, _ = _from_afar(x, summary)
    x = relu(Mix()(x, units, 2.0, None) + distant + Mix()(frame, units, 2.0, None))
    events = Mix()(x, 2 * channels, 0.1, FIRST_EVENT_LOGIT).reshape(-1, x.shape[-1])
    return Forecast(x, Mix()(x, channels, 0.1, FIRST_FLIP_LOGIT), events)


def settle(before: Forecast, event: Event) -> tuple[Array, Array]:
    """Given the event: the logits of flips [C, R, K, B], and what the heads read, [B, U]."""
    (units, rows, columns, size), channels = before.cells.shape, len(before.flips)
    channel, row, column = jnp.unravel_index(event.entry, (channels, rows, columns))
    down, across = (
        one_hot(jnp.clip(jnp.arange(side)[:, None] - place[None], -REACH, REACH) + REACH, 2 * REACH + 1, axis=0)
        for side, place in ((rows, row), (columns, column))
    )
    source = (before.cells * (down[REACH][:, None] * across[REACH][None])[None]).sum(axis=(1, 2))
    kind = one_hot(channel + channels * event.flips, 2 * channels, axis=0)
    news = Mix()(relu(Mix()(kind, units, 8.0) + Mix()(source, units)), 2 * len(down) * units) * event.happens[None]
    by_row, by_column = (
        (each * offsets[:, None]).sum(axis=0)
        for each, offsets in zip(news.reshape(2, -1, units, 1, size), (down, across), strict=True)
    )
    x = relu(Mix()(before.cells, units, 2.0) + by_row[:, :, None] + by_column[:, None])
    return before.flips + Mix()(x, channels, 0.1), x.max(axis=(1, 2)).T


def _from_afar(x: Array, summary: Array) -> tuple[Array, Array]:
    """What each cell hears of its row, its column and the whole grid, [U, R, K, B]; and the new summary [S, B]."""
    units, told = len(x), x[len(x) // 2 :]
    rows, columns = told.max(axis=2), told.max(axis=1)
    hidden = relu(Mix()(jnp.concatenate([relu(summary), rows.max(axis=1)]), len(summary), 2.0))
    summary += Mix()(hidden, len(summary))

    def to_lines(lines: Array) -> Array:
        _, count, size = lines.shape
        places = jnp.broadcast_to(jnp.eye(count)[..., None], (count, count, size))
        padded = jnp.pad(lines, [(0, 0), (REACH, REACH), (0, 0)])
        nearby = [padded[:, start : start + count] for start in range(2 * REACH + 1)]
        hidden = Mix()(jnp.concatenate([*nearby, places]), units, 2.0) + Mix()(relu(summary), units)[:, None]
        return Mix()(relu(hidden), units, 0.3)

    return to_lines(rows)[:, :, None] + to_lines(columns)[:, None], summary


def _in_sight(frame: Array) -> Array:
    """Whether each channel is set anywhere below, above, right and left of a cell: [4 × C, R, K, B]."""
    counts = []
    for side, formula in zip(frame.shape[1:3], ("rs,cskb->crkb", "kl,crlb->crkb"), strict=True):
        beyond = np.triu(np.ones((side, side), np.float32), 1)
        counts += [jnp.einsum(formula, direction, frame) for direction in (beyond, beyond.T)]
    return jnp.minimum(jnp.concatenate(counts), 1)


def _bits(registers: Array, count: int) -> Array:
    """[N, ...] to their lowest bits, [count × N, ...]."""
    places = jnp.expand_dims(jnp.arange(count), range(1, registers.ndim + 1))
    return jax.lax.collapse(((registers[None] >> places) & 1).astype(jnp.float32), 0, 2)


def _anywhere(registers: Array) -> Array:
    return jax.lax.reduce(registers, 0, jax.lax.bitwise_or, (1, 2))


class Anchors:
    """A grid as it looks from its single objects. An anchor is a channel in which, most often, one cell is set."""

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
