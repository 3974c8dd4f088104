"""A recurrent model's state at each row of replay, from which a window can start (Kapturowski et al., 2019).

It is written while acting, and again whenever the row is trained on. A row's extra is its place here, counted from 1,
so that a dataset's rows, whose extras are zeros, have none.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.replay.ring import Cursor, Transition

STATES = "states"  # their entry in an agent's training state


class Stored(NamedTuple):
    """Of each window's first row."""

    state: Array  # [B, F]
    known: Array  # [B]


def no_states(ring: Transition, state: Array) -> Array:
    """[1 + rows, F], for states like `state` [E, F]. They lie near ±1, where half the bits are enough."""
    return jnp.zeros((1 + ring.reward.size, state.shape[1]), jnp.float16)


def written(states: Array, cursor: Cursor, state: Array) -> tuple[Array, Array]:
    """With those [E, F] of the slot at the cursor; and their places [E]."""
    first = 1 + cursor.head * len(state)
    states = jax.lax.dynamic_update_slice_in_dim(states, state.astype(states.dtype), first, 0)
    return states, first + jnp.arange(len(state))


def with_stored(states: Array, windows: Transition) -> Transition:
    """Windows [B, L, ...] with `Stored` in place of their places."""
    places = windows.extras[:, 0]
    return windows._replace(extras=Stored(states[places].astype(jnp.float32), places > 0))


def refreshed(states: Array, places: Array, found: Array) -> Array:
    """With the states [B, L, F] that training found for the rows at `places` [B, L]."""
    return states.at[places].set(found.astype(states.dtype))
