"""Whether training episodes succeed, for their regret."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from environments.contract import SUCCESS_FLAGS
from environments.task import Outcome
from worldmodel.maths.parts import from_all_parts


def has_flag(outcome: Outcome) -> bool:
    return any(name in outcome.metrics for name in SUCCESS_FLAGS)


def succeeds(outcome: Outcome, by_reward: bool = False) -> Array:
    """[E]: by the task's own flag if it has one, and else by a positive reward. With `by_reward`, by either."""
    flags = [outcome.metrics[name] > 0 for name in SUCCESS_FLAGS if name in outcome.metrics]
    return flags[0] | (by_reward & (outcome.reward > 0)) if flags else outcome.reward > 0


class Successes(NamedTuple):
    """Each [E]. The counts are of all finished episodes, since the start of the run."""

    so_far: Array  # in the episode under way
    episodes: Array
    failures: Array

    @staticmethod
    def none(num_envs: int) -> "Successes":
        return Successes(jnp.zeros(num_envs, bool), *(jnp.zeros(num_envs, jnp.int32) for _ in range(2)))

    def after(self, outcome: Outcome, by_reward: bool = False) -> "Successes":
        succeeded, done = self.so_far | succeeds(outcome, by_reward), outcome.terminated | outcome.truncated
        return Successes(succeeded & ~done, self.episodes + done, self.failures + (done & ~succeeded))

    def regret(self) -> Array:
        """NaN until an episode has finished."""
        episodes, failures = (x.sum(dtype=jnp.float32) for x in from_all_parts((self.episodes, self.failures)))
        return failures / episodes
