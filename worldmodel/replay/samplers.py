"""Ways to draw a batch from the ring."""

from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.replay.ring import Cursor, Transition


class Sampler(Protocol):
    def __call__(self, key: Array, ring: Transition, cursor: Cursor) -> Transition:
        """Windows [B, L, ...] of written rows."""


@dataclass(frozen=True)
class UniformWindows:
    """Uniform with replacement. A window may wrap around the array, but never crosses the write head."""

    batch_size: int
    length: int = 1

    def __call__(self, key: Array, ring: Transition, cursor: Cursor) -> Transition:
        slots, num_envs = ring.reward.shape
        choices = (cursor.filled - self.length + 1) * num_envs
        offset, env = jnp.divmod(jax.random.randint(key, (self.batch_size, 1), 0, choices), num_envs)
        oldest = cursor.head - cursor.filled
        time = (oldest + offset + jnp.arange(self.length)[None]) % slots
        return jax.tree.map(lambda x: x.at[time, env].get(mode="promise_in_bounds"), ring)


def as_rows(windows: Transition) -> Transition:
    """[B, L, ...] to [B × L, ...]."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), windows)


def episode_starts(windows: Transition) -> Array:
    """[B, L]: the rows before which nothing of their episode is in the window."""
    return jnp.roll(windows.terminated | windows.truncated, 1, axis=1).at[:, 0].set(True)
