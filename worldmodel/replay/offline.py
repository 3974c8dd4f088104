"""A dataset as a ring that is never written, and batches that mix it with new experience."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.batch import select
from worldmodel.datasets.fitting import Transitions
from worldmodel.datasets.recording import steps_into_episode
from worldmodel.replay.ring import Cursor, EpisodeIndex, Transition
from worldmodel.replay.samplers import Sampler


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
