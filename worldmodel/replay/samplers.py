"""Ways to draw a batch from the ring."""

from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.replay.ring import Cursor, Transition


class Sampler(Protocol):
    needs_episodes: bool  # whether the loop must keep an `EpisodeIndex` for it

    def __call__(
        self, key: Array, ring: Transition, cursor: Cursor, index: Any = None, hyper: Any = None
    ) -> Transition:
        """Windows [B, L, ...] of written rows. `hyper` holds the agent's traced options."""


@dataclass(frozen=True)
class UniformWindows:
    """Uniform with replacement. A window may wrap around the array, but never crosses the write head."""

    batch_size: int
    length: int = 1
    needs_episodes = False

    def __call__(
        self, key: Array, ring: Transition, cursor: Cursor, index: Any = None, hyper: Any = None
    ) -> Transition:
        return gather(ring, *uniform_positions(key, ring, cursor, self.batch_size, self.length))


def uniform_positions(key: Array, ring: Transition, cursor: Cursor, count: int, length: int = 1) -> tuple[Array, Array]:
    """The slots [count, length] and the environments [count, 1] of windows."""
    slots, num_envs = ring.reward.shape
    choices = (cursor.filled - length + 1) * num_envs
    offset, env = jnp.divmod(jax.random.randint(key, (count, 1), 0, choices), num_envs)
    oldest = cursor.head - cursor.filled
    return (oldest + offset + jnp.arange(length)[None]) % slots, env


def gather(ring: Any, slot: Array, env: Array) -> Any:
    return jax.tree.map(lambda x: x.at[slot, env].get(mode="promise_in_bounds"), ring)


def as_rows(windows: Transition) -> Transition:
    """[B, L, ...] to [B × L, ...]."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), windows)


def episode_starts(windows: Transition) -> Array:
    """[B, L]: the rows before which nothing of their episode is in the window."""
    return jnp.roll(windows.terminated | windows.truncated, 1, axis=1).at[:, 0].set(True)
