"""A dataset's rows in five folds, of which each learner leaves one out, to be checked on.

Each fold is a few blocks of consecutive rows, spread over the data. Blocks are long, as neighbouring rows are alike.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from worldmodel.maths.pytrees import PyTree
from worldmodel.replay.ring import Cursor, Transition
from worldmodel.replay.samplers import gather

FOLDS, MOST_BLOCKS, SHORTEST_BLOCK = 5, 4, 50
SHORTENED_SHARE = 0.15


def block_length(rows: int) -> float:
    return rows / (FOLDS * min(max(rows // (FOLDS * SHORTEST_BLOCK), 1), MOST_BLOCKS))


def left_out(members: int, rows: int) -> np.ndarray:
    """[members, rows]: each member's fold."""
    return (np.arange(rows) / block_length(rows)).astype(int)[None] % FOLDS == _folds_of(members)[:, None]


@dataclass(frozen=True)
class OutsideFolds:
    """Windows for each member in turn, which avoid its fold. Some lose the start of their `history`.

    They are cut as if an episode began there, so that a forecast from a few observed rows is learned too.
    """

    batch_size: int
    length: int
    members: int
    history: int
    needs_episodes = False

    def __call__(
        self, key: Array, ring: Transition, cursor: Cursor, index: PyTree = None, hyper: PyTree = None
    ) -> Transition:
        rows, (cycle, offset, cut) = len(ring.reward), jax.random.uniform(key, (3, self.batch_size))
        block, fold = block_length(rows), np.repeat(_folds_of(self.members), self.batch_size // self.members)
        first = (FOLDS * jnp.floor(cycle * round(rows / block / FOLDS)) + fold + 1) * block
        first = jnp.ceil(first + offset * max((FOLDS - 1) * block - self.length - 1, 0)).astype(jnp.int32)
        places = jnp.arange(self.length)[None]
        windows = gather(ring, (first[:, None] + places) % rows, jnp.zeros((1, 1), jnp.int32))
        last_lost = jnp.floor(cut * (self.history - 1) / SHORTENED_SHARE)[:, None]
        return windows._replace(truncated=windows.truncated | ((places == last_lost) & (places < self.history - 1)))


def windows_around(rows: Transition, starts: Any, context: int, steps: int) -> Transition:
    """[B, context + steps, ...] of a dataset's rows [N, ...], around `starts` [B]. Its last row ends an episode."""
    places = (starts[:, None] + np.arange(-context, steps)[None]) % len(rows.reward)
    return jax.tree.map(lambda x: x[places], rows)


def _folds_of(members: int) -> np.ndarray:
    return (FOLDS - 1 - np.arange(members)) % FOLDS
