"""Means of the training metrics since the last evaluation, and counts of successes, kept on the device.

They are part of a run's state, so they do not depend on when the host wakes or a run is resumed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from environments.contract import SUCCESS_FLAGS
from environments.task import Outcome
from worldmodel.agents.contract import OCCASIONAL
from worldmodel.maths.pytrees import Metrics
from worldmodel.maths.replicas import from_all_replicas, is_split, mean_over_replicas


class Means(NamedTuple):
    """Running means, which unlike float32 sums stay accurate over millions of values."""

    values: Metrics
    seen: Array

    @staticmethod
    def of(names: list[str], shape: tuple[int, ...] = ()) -> "Means":
        return Means({name: jnp.zeros(shape) for name in names}, jnp.zeros(()))

    def add(self, sums: Metrics, count: Array | int = 1) -> "Means":
        """Take in `count` values of each metric, given as their sum."""
        total = self.seen + count
        values = {
            name: mean + (sums[name] - count * mean) / jnp.maximum(total, 1) for name, mean in self.values.items()
        }
        return Means(values, total)

    def read(self) -> Metrics:
        """Over all the replicas of a split run."""
        values, seen = self.values, mean_over_replicas(self.seen)
        if is_split():
            values = mean_over_replicas(
                {name: mean * self.seen / jnp.maximum(seen, 1e-9) for name, mean in values.items()}
            )
        return {
            name.removesuffix(OCCASIONAL): jnp.where(seen > 0, mean, jnp.nan)
            / (values[OCCASIONAL] if name.endswith(OCCASIONAL) else 1)
            for name, mean in values.items()
            if name != OCCASIONAL
        }


class Tally(NamedTuple):
    steps: Means
    episodes: Means
    updates: Means
    descent: Array | None = None  # [P]: how far each member's ancestor at the last evaluation is from itself

    def read(self) -> Metrics:
        episodes = from_all_replicas(self.episodes.seen[None]).sum()
        return self.steps.read() | self.episodes.read() | self.updates.read() | {"train_episodes": episodes}

    def cleared(self) -> "Tally":
        return jax.tree.map(jnp.zeros_like, self)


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
        """The share of finished episodes that failed; NaN until one has finished."""
        episodes, failures = (x.sum(dtype=jnp.float32) for x in from_all_replicas((self.episodes, self.failures)))
        return failures / episodes
