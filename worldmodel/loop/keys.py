"""Every random draw is folded from a run's identity and the clock.

So batching, sharding, the length of a block, and resuming change none of them.
"""

from enum import IntEnum

import jax
from jax import Array


class Stream(IntEnum):
    PARAMETERS = 0
    FIRST_EPISODES = 1
    TRAINING = 2
    EVALUATION = 3
    PLAYBACK = 4  # videos, and playing or recording a stored run
    DREAM = 5
    SELECTION = 6


def run_key(seed: Array | int, index: Array | int) -> Array:
    return jax.random.fold_in(jax.random.key(seed), index)


def stream_key(key: Array, stream: Stream, iteration: Array | int = 0) -> Array:
    return jax.random.fold_in(jax.random.fold_in(key, int(stream)), iteration)
