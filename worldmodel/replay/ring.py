"""Replay: a [time, env] ring in the data's own dtypes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from environments.batch import zero_action
from environments.task import Task
from worldmodel.maths.pytrees import Extras


class Transition(NamedTuple):
    """One row of experience. `next_obs` is from before any reset; only `terminated` stops bootstrapping."""

    obs: Array
    action: Array
    reward: Array
    next_obs: Array
    terminated: Array
    truncated: Array
    extras: Extras = None
    action_mask: Any = None  # [A], of the legal actions, if the task has masks; nothing is set where it is unknown
    next_action_mask: Any = None


class Cursor(NamedTuple):
    """How far a ring is written. All runs share one, so it is kept apart from the rows and never vmapped."""

    head: Any  # the time slot written next
    filled: Any  # the number of slots that hold data


def cursor_after(writes: int, slots: int) -> Cursor:
    """The cursor after so many writes, in Python's integers, which do not overflow."""
    return Cursor(writes % slots, min(writes, slots))


def blank_rows(task: Task, *shape: int) -> Transition:
    """Zeros [*shape, ...], for initialising networks and for trying code on shapes."""
    obs, action = (jnp.zeros((*shape, *x.shape), x.dtype) for x in (task.obs_spec, zero_action(task.action_space)))
    flags, mask = jnp.zeros(shape, bool), task.masked_actions and jnp.zeros((*shape, task.masked_actions), bool)
    return Transition(obs, action, jnp.zeros(shape), obs, flags, flags, action_mask=mask, next_action_mask=mask)


def empty_ring(rows: Transition, slots: int) -> Transition:
    """Zeros [slots, E, ...] for rows [E, ...], of which only shapes and dtypes are read."""
    return jax.tree.map(lambda row: jnp.zeros((slots, *row.shape), row.dtype), rows)


def write(ring: Transition, cursor: Cursor, rows: Transition) -> tuple[Transition, Cursor]:
    """Store one time step [E, ...] over the oldest."""
    slots = len(ring.reward)
    ring = jax.tree.map(lambda x, row: jax.lax.dynamic_update_index_in_dim(x, row, cursor.head, 0), ring, rows)
    return ring, Cursor((cursor.head + 1) % slots, jnp.minimum(cursor.filled + 1, slots))
