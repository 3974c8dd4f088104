"""Means of the training metrics since the last evaluation, and counts of successes, kept on the device.

They are part of a run's state, so they do not depend on when the host wakes or a run is resumed.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from environments.contract import SUCCESS_FLAGS
from environments.task import Outcome
from worldmodel.agents.contract import OCCASIONAL
from worldmodel.loop.build import Setup
from worldmodel.maths.pytrees import Metrics
from worldmodel.maths.replicas import from_all_replicas, is_split, mean_over_replicas
from worldmodel.replay.ring import Transition

FAULTS = ("an observation", "a reward")  # numbered from 1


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

    def after(self, succeeds_now: Array, done: Array) -> "Successes":
        succeeded = self.so_far | succeeds_now
        return Successes(succeeded & ~done, self.episodes + done, self.failures + (done & ~succeeded))

    def regret(self) -> Array:
        """The share of finished episodes that failed; NaN until one has finished."""
        episodes, failures = (x.sum(dtype=jnp.float32) for x in from_all_replicas((self.episodes, self.failures)))
        return failures / episodes


class TrainingMetrics(NamedTuple):
    steps: Means
    episodes: Means
    updates: Means
    descent: Any  # [P]: how far each member's ancestor at the last evaluation is from itself
    returns: Array  # [E], of the episodes under way
    successes: Successes | None  # only on tasks that can succeed
    fault: Array  # the first of `FAULTS` that the environment has shown, or 0

    @staticmethod
    def none(setup: Setup, num_envs: int, of_updates: list[str]) -> "TrainingMetrics":
        population = setup.config.population
        members = (population.size,) if population else ()
        return TrainingMetrics(
            steps=Means.of(["train_reward"]),
            episodes=Means.of(["train_return"]),
            updates=Means.of(of_updates, members),
            descent=jnp.zeros(members, jnp.int32) if population and population.pbt else None,
            returns=jnp.zeros(num_envs),
            successes=Successes.none(num_envs) if setup.counts_successes(setup.task) else None,
            fault=jnp.int32(0),
        )

    def after(self, row: Transition, first: Array, succeeded: Array) -> "TrainingMetrics":
        done, returns = row.terminated | row.truncated, self.returns + row.reward
        return self._replace(
            steps=self.steps.add({"train_reward": row.reward.mean()}),
            episodes=self.episodes.add({"train_return": jnp.where(done, returns, 0).sum()}, done.sum()),
            returns=jnp.where(done, 0, returns),
            successes=self.successes and self.successes.after(succeeded, done),
            fault=jnp.where(self.fault, self.fault, fault_in(row, first)),
        )

    def cut_off(self) -> "TrainingMetrics":
        """Without the episodes under way."""
        successes = self.successes and self.successes._replace(so_far=jnp.zeros_like(self.successes.so_far))
        return self._replace(returns=jnp.zeros_like(self.returns), successes=successes)

    def read(self) -> Metrics:
        metrics = self.steps.read() | self.episodes.read() | self.updates.read()
        metrics["train_episodes"] = from_all_replicas(self.episodes.seen[None]).sum()
        return metrics | ({"regret": self.successes.regret()} if self.successes else {})

    def cleared(self) -> "TrainingMetrics":
        """With its means begun anew."""
        since_evaluating = {name: getattr(self, name) for name in ("steps", "episodes", "updates", "descent")}
        return self._replace(**jax.tree.map(jnp.zeros_like, since_evaluating))


def fault_in(row: Transition, first: Array) -> Array:
    """Which of `FAULTS` is not finite in rows [E, ...] through no fault of the agent, or 0."""

    def finite(values: Any) -> Array:
        return jnp.isfinite(values).reshape(len(values), -1).all(axis=1)

    given = finite(row.action) & finite(row.obs)
    bad_obs = (first & ~finite(row.obs)) | (given & ~finite(row.next_obs))
    return jnp.where(bad_obs, 1, jnp.where(given & ~finite(row.reward), 2, 0)).max()
