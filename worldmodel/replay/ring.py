"""Replay: a [time, env] ring in the data's own dtypes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from environments.batch import zero_action
from environments.task import Task
from worldmodel.maths.pytrees import Extras


class Transition(NamedTuple):
    """One row of experience. `next_obs` is from before any reset; only `terminated` stops bootstrapping.

    Its arrays are JAX's or NumPy's, with any leading axes.
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any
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


class EpisodeIndex(NamedTuple):
    """Where each row of the ring stands in its episode, so that finding the episode's ends costs O(1).

    Each is int32 [slots, E]. Episodes are numbered modulo `slots`, as no more fit into one environment's rows.
    """

    episode: Array  # of each row
    age: Array  # of each row: the steps of its episode before it
    latest_age: Array  # of each episode's newest row, by the episode's number

    @staticmethod
    def empty(slots: int, num_envs: int) -> "EpisodeIndex":
        return EpisodeIndex(*(jnp.zeros((slots, num_envs), jnp.int32) for _ in range(3)))

    def written(self, cursor: Cursor, first: Array) -> "EpisodeIndex":
        """The index with one more time step, at the cursor's head. `first` [E] says where that begins an episode."""
        slots, num_envs = self.age.shape
        previous = (cursor.head - 1) % slots
        episode = (self.episode[previous] + first) % slots
        age = jnp.where(first, 0, self.age[previous] + 1)
        ages = self.age.at[cursor.head].set(age)
        episodes = self.episode.at[cursor.head].set(episode)
        # Reading these back, instead of reusing the values, lets XLA write all three in place.
        latest = self.latest_age.at[episodes[cursor.head], jnp.arange(num_envs)].set(ages[cursor.head])
        return EpisodeIndex(episodes, ages, latest)

    def extent(self, cursor: Cursor, slot: Array, env: Array) -> tuple[Array, Array]:
        """For rows [B]: how many stored rows of the same episode come before each, and after it."""
        age, since_oldest = self.age[slot, env], (slot - cursor.head + cursor.filled) % len(self.age)
        return jnp.minimum(age, since_oldest), self.latest_age[self.episode[slot, env], env] - age
