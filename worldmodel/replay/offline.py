"""A dataset as a ring that is never written: mixed with new experience, or in folds that are left out in turn."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.batch import select
from worldmodel.datasets.fitting import Transitions
from worldmodel.datasets.recording import steps_into_episode
from worldmodel.maths.pytrees import PyTree
from worldmodel.replay.ring import Cursor, EpisodeIndex, Transition
from worldmodel.replay.samplers import Sampler, gather

FOLDS, MOST_BLOCKS, SHORTEST_BLOCK = 5, 4, 50
SHORTENED_SHARE = 0.15


class DatasetExtras(NamedTuple):
    """What a dataset knows of a row's future, as the row's `extras`. New experience has none of it."""

    next_action: Array
    has_next_action: Array
    return_to_go: Array | None  # only for calibration


class Offline(NamedTuple):
    """Laid out [rows, 1, ...], so that every sampler can draw from it."""

    ring: Transition
    episode_index: EpisodeIndex | None


def as_offline(rows: Transitions, returns_to_go: np.ndarray | None, with_extras: bool, with_index: bool) -> Offline:
    """The rows as a ring of NumPy arrays, which shares their memory."""
    extras: Any = (rows.next_action, rows.has_next_action, returns_to_go)
    fields: Any = (*rows[:6], DatasetExtras(*extras) if with_extras else None, rows.action_mask, rows.next_action_mask)
    ring, index = Transition(*fields), None
    if with_index:
        ends = rows.terminated | rows.truncated
        age, latest = steps_into_episode(ends), np.zeros(len(ends))
        latest[: ends.sum()] = age[ends]
        fields = [x.astype(np.int32) for x in (ends.cumsum() - ends, age, latest)]
        index = EpisodeIndex(*fields)
    return jax.tree.map(lambda x: x[:, None], Offline(ring, index))


def mixed(
    sampler: Sampler, key: Array, online: Transition, offline: Offline, online_share: Array, hyper: Any
) -> Transition:
    """Windows [B, L, ...] of which floor(B × `online_share`) are `online`'s, and the rest the dataset's."""
    recorded = sampler(key, offline.ring, Cursor(0, len(offline.ring.reward)), offline.episode_index, hyper)
    if online.extras is not None:  # the agent's own, of which a dataset has none
        recorded = recorded._replace(extras=jax.tree.map(jnp.zeros_like, online.extras))
    elif (known := recorded.extras) is not None:
        no_floor = None if known.return_to_go is None else jnp.full_like(known.return_to_go, -jnp.inf)
        online = online._replace(
            extras=DatasetExtras(jnp.zeros_like(known.next_action), jnp.zeros_like(known.has_next_action), no_floor)
        )
    size = len(recorded.reward)
    count = jnp.floor(online_share * size * (1 + 1e-6))  # 0.29 × 100 is 28.999…
    # Spread out, so that any slice of the batch has the same mixture.
    return select(jnp.diff(jnp.floor((jnp.arange(size + 1) * count + 0.5) / size)) > 0, online, recorded)


def block_length(rows: int) -> float:
    """A fold is a few blocks of rows, spread over the data. Blocks are long, as neighbouring rows are alike."""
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


@dataclass(frozen=True)
class AroundRows:
    """Windows around rows that are drawn uniformly. The newest row ends an episode, and the oldest then follows it."""

    batch_size: int
    context: int
    steps: int
    needs_episodes = False

    def __call__(
        self, key: Array, ring: Transition, cursor: Cursor, index: PyTree = None, hyper: PyTree = None
    ) -> Transition:
        filled = jnp.maximum(cursor.filled, 1)
        starts = jax.random.randint(key, (self.batch_size,), 0, filled)
        places = (starts[:, None] + np.arange(-self.context, self.steps)[None]) % filled
        windows = gather(ring, (cursor.head - filled + places) % len(ring.reward), jnp.zeros((1, 1), jnp.int32))
        return windows._replace(truncated=windows.truncated | (places == filled - 1))


def windows_around(rows: Transition, starts: Any, context: int, steps: int) -> Transition:
    """[B, context + steps, ...] of a dataset's rows [N, ...], around `starts` [B]. Its last row ends an episode."""
    places = (starts[:, None] + np.arange(-context, steps)[None]) % len(rows.reward)
    return jax.tree.map(lambda x: x[places], rows)


def _folds_of(members: int) -> np.ndarray:
    return (FOLDS - 1 - np.arange(members)) % FOLDS
