"""Ways to draw a batch from the ring."""

from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from worldmodel.maths.pytrees import PyTree, indexed
from worldmodel.replay.ring import Cursor, Transition


class Sampler(Protocol):
    needs_episodes: bool  # whether the loop must keep an `EpisodeIndex` for it

    def __call__(
        self, key: Array, ring: Transition, cursor: Cursor, index: PyTree = None, hyper: PyTree = None
    ) -> Transition:
        """Windows [B, L, ...] of written rows. `hyper` holds the agent's traced options."""


@dataclass(frozen=True)
class UniformWindows:
    """Uniform with replacement. A window may wrap around the array, but never crosses the write head."""

    batch_size: int
    length: int = 1
    needs_episodes = False

    def __call__(
        self, key: Array, ring: Transition, cursor: Cursor, index: PyTree = None, hyper: PyTree = None
    ) -> Transition:
        return gather(ring, *uniform_positions(key, ring, cursor, self.batch_size, self.length))


def uniform_positions(key: Array, ring: Transition, cursor: Cursor, count: int, length: int = 1) -> tuple[Array, Array]:
    """The slots [count, length] and the environments [count, 1] of windows."""
    slots, num_envs = ring.reward.shape
    choices = (cursor.filled - length + 1) * num_envs
    offset, env = jnp.divmod(jax.random.randint(key, (count, 1), 0, choices), num_envs)
    oldest = cursor.head - cursor.filled
    return (oldest + offset + jnp.arange(length)[None]) % slots, env


def gather(ring: PyTree, slot: Array, env: Array) -> PyTree:
    return jax.tree.map(lambda x: x.at[slot, env].get(mode="promise_in_bounds"), ring)


def as_rows(windows: PyTree) -> PyTree:
    """[B, L, ...] to [B × L, ...]."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), windows)


def as_windows(rows: PyTree, count: int) -> PyTree:
    """[count × L, ...] to [count, L, ...]."""
    return jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), rows)


def pieces(key: Array, windows: Transition, count: int, length: int) -> Transition:
    """Shorter windows [count, length, ...], drawn uniformly from within windows [B, L, ...]."""
    choices = windows.reward.shape[1] - length + 1
    window, first = jnp.divmod(jax.random.randint(key, (count, 1), 0, len(windows.reward) * choices), choices)
    return gather(windows, window, first + jnp.arange(length)[None])


def episode_starts(windows: Transition) -> Array:
    """[B, L]: the rows before which nothing of their episode is in the window."""
    return jnp.roll(windows.terminated | windows.truncated, 1, axis=1).at[:, 0].set(True)


def in_first_episode(windows: Transition) -> Array:
    """[B, L]: the rows that are of the same episode as their window's first."""
    return jnp.cumsum(episode_starts(windows), axis=1) == 1


def n_step_rows(windows: Transition, gamma: Array) -> tuple[Transition, Array]:
    """Each window [B, L, ...] as one row [B, ...] that spans it, or as much of it as lies in its first episode.

    Also gives each row's discount [B], so that its target is reward + discount · V(next_obs). For a row that spans
    n steps, the reward is r₀ + γr₁ + … + γⁿ⁻¹rₙ₋₁, and the discount is γⁿ, or 0 if it terminated.
    """
    counted = in_first_episode(windows)
    steps = counted.sum(axis=1)
    last = indexed(windows, (jnp.arange(len(steps)), steps - 1))
    reward = jnp.where(counted, gamma ** jnp.arange(counted.shape[1])[None] * windows.reward, 0).sum(axis=1)
    first = indexed(windows, np.s_[:, 0])
    rows = last._replace(
        obs=first.obs, action=first.action, reward=reward, extras=first.extras, action_mask=first.action_mask
    )
    return rows, gamma**steps * ~last.terminated
