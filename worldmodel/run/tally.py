"""Means of the training metrics since the last evaluation, kept on the device.

They are part of a run's state, so they do not depend on when the host wakes or a run is resumed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.agents.contract import OCCASIONAL
from worldmodel.maths.parts import from_all_parts, is_split, mean_over_parts
from worldmodel.models.contract import Metrics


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
        """Over all the parts of a split run."""
        values, seen = self.values, mean_over_parts(self.seen)
        if is_split():
            values = mean_over_parts(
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
        episodes = from_all_parts(self.episodes.seen[None]).sum()
        return self.steps.read() | self.episodes.read() | self.updates.read() | {"train_episodes": episodes}

    def cleared(self) -> "Tally":
        return jax.tree.map(jnp.zeros_like, self)
