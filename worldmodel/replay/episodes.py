"""Where each row of the ring stands in its episode, so that finding the episode's ends costs O(1)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from worldmodel.replay.ring import Cursor


class EpisodeIndex(NamedTuple):
    """Each int32 [slots, E]. Episodes are numbered modulo `slots`, as no more fit into one environment's rows."""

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
