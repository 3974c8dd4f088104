"""Telling the steps that a model learned from among others, without keeping them."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from worldmodel.replay.ring import Transition

WINDOW = 16  # steps
_BASE = np.uint64(0x9E3779B97F4A7C15)


def fingerprints(rows: Transition) -> np.ndarray:
    """A hash of each run of 16 steps; 0 for one that mostly stands still, as new rows may do in just the same way."""
    if len(rows.reward) < WINDOW:
        return np.zeros(0, np.uint64)
    numbers = np.hstack([np.float32(x).reshape(len(rows.reward), -1) for x in (rows.obs, rows.action)])
    powers = np.cumprod(np.full(numbers.shape[1] + WINDOW, _BASE))
    steps = numbers.view(np.uint32) @ powers[WINDOW:]
    windows = sliding_window_view(steps ^ (steps >> np.uint64(29)), WINDOW)
    moves = (windows[:, 1:] != windows[:, :-1]).sum(axis=1) >= WINDOW // 2
    return np.where(moves, windows @ powers[:WINDOW], np.uint64(0))


def without_seen(rows: Transition, learned: np.ndarray) -> Transition:
    """The rows [N, ...] but for those of which the `learned` fingerprints know. Where some go, an episode ends."""
    own = fingerprints(rows)
    if not (is_known := np.isin(own, learned) & (own != 0)).any():
        return rows
    is_seen = np.convolve(is_known, np.ones(WINDOW, int)) > 0
    ended = rows._replace(truncated=rows.truncated | np.roll(is_seen, -1))
    return Transition(*(column[~is_seen] for column in ended[:6]))
