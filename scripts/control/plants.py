"""Two simulated plants, each with the plain controller that writes its log."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

Row = Mapping[str, Any]
Control = Callable[[Row, pd.DataFrame], Row]  # from a reading and the coming inputs, to actions


class Plant(ABC):
    observations: ClassVar[dict[str, float]]  # each sensor's noise
    actions: ClassVar[dict[str, tuple[float, float]]]  # each one's bounds
    inputs: ClassVar[list[str]]
    disturbances: ClassVar[list[str]]  # those of the inputs that act on it
    limits: ClassVar[dict[str, tuple[float | None, float | None]]]
    units: ClassVar[dict[str, float]]  # the usual sizes of the cost and of what is limited, for the baselines' search
    start: ClassVar[list[float]]
    offset_rate = 0.05  # of the linear baseline's correction
    horizon: int
    has_whole_actions = False

    @property
    def preview(self) -> int:
        return self.horizon

    @abstractmethod
    def play(self, control: Control, steps: int, seed: int) -> pd.DataFrame:
        """A log."""

    @abstractmethod
    def cost(self, now: Row, after: Row) -> Array: ...

    def true_cost(self, now: Row, after: Row) -> Array:
        """What an oracle is told, and all are compared by."""
        return self.cost(now, after)

    @abstractmethod
    def operator(self, random: np.random.Generator) -> Control: ...

    def score(self, log: pd.DataFrame) -> tuple[float, float, float]:
        """The true cost and the stated one per step, and the share of steps over a limit."""
        now, after = ({name: rows[name].to_numpy() for name in log} for rows in (log[:-1], log[1:]))
        is_over = np.zeros(len(log), bool)
        for name, (low, high) in self.limits.items():
            is_over |= ~log[name].between(-np.inf if low is None else low, np.inf if high is None else high)
        return float(np.mean(self.true_cost(now, after))), float(np.mean(self.cost(now, after))), float(is_over.mean())


class KnownPlant(Plant):
    """One whose equations are here."""

    state: Array  # the true one while it is played, for an oracle

    @abstractmethod
    def step(self, state: Array, row: Row) -> Array:
        """The next state, under a row's actions and inputs."""

    @abstractmethod
    def read(self, state: Array) -> Array:
        """The observations, without their noise."""


class OwnPlant(KnownPlant):
    @abstractmethod
    def schedule(self, steps: int, random: np.random.Generator) -> pd.DataFrame:
        """The inputs."""

    def play(self, control: Control, steps: int, seed: int) -> pd.DataFrame:
        random, rows = np.random.default_rng(seed), []
        schedule, self.state = self.schedule(steps + 200, random), jnp.array(self.start)
        for step in range(steps):
            sensed = np.asarray(self._compiled[1](self.state)) + random.normal(0, list(self.observations.values()))
            reading = dict(zip(self.observations, sensed, strict=True)) | schedule.iloc[step].to_dict()
            rows.append(reading | {x: float(y) for x, y in control(reading, schedule[step + 1 : step + 200]).items()})
            self.state = self._compiled[0](self.state, rows[-1])
        return pd.DataFrame(rows)

    @cached_property
    def _compiled(self) -> tuple[Any, Any]:
        return jax.jit(self.step), jax.jit(self.read)


def held(steps: int, lengths: tuple[int, int], values: tuple[float, float], random: np.random.Generator) -> np.ndarray:
    return np.repeat(random.uniform(*values, steps), random.integers(*lengths, steps))[:steps]


def nudged_pi(
    plant: Plant,
    errors: Callable[[Row], list[float]],
    start: list[float],
    gains: list[float],
    rates: list[float],
    nudge_sizes: list[float],
    random: np.random.Generator,
) -> Control:
    """A PI loop for each action. Now and then someone nudges one."""
    (low, high), sums, nudges = np.array(list(plant.actions.values())).T, np.array(start), np.zeros(len(start))

    def control(reading: Row, ahead: pd.DataFrame) -> Row:
        sums[:] = np.clip(sums + np.multiply(rates, errors(reading)), low, high)
        nudges[:] = np.where(random.random(len(sums)) < 0.15, random.normal(0, nudge_sizes), nudges)
        return dict(
            zip(plant.actions, np.clip(sums + np.multiply(gains, errors(reading)) + nudges, low, high), strict=True)
        )

    return control


class Neutraliser(OwnPlant):
    """Acid waste is dosed with base in a tank. The pH is about nine times as sensitive at 7 as at 5 or 9."""

    observations = {"ph": 0.02, "level": 0.005}
    actions = {"base": (0.0, 100.0), "outlet": (10.0, 100.0)}
    inputs, disturbances = ["feed", "target"], ["feed"]
    units = {"cost": 1.0, "ph": 1.0, "level": 0.1}
    limits = {"ph": (None, 8.8), "level": (0.6, 1.4)}
    start = [1.0, 0.0, 7.0, 50.0]  # the level, the excess of base, the probe's pH, and where the base's valve is
    horizon = 24

    def step(self, state: Array, row: Row) -> Array:
        level, excess, probe, valve = state
        for _ in range(4):
            valve += 0.2 * (row["base"] - valve)
            base, outflow = valve / 50, 4 * (row["outlet"] / 100) ** 1.2 * jnp.sqrt(level)
            excess += 0.012 * (base * (1 - excess) - row["feed"] * (1 + excess)) / level
            level = jnp.maximum(level + 0.012 * (row["feed"] + base - outflow), 0.1)
            probe += 0.2 * (7 + 0.7 * jnp.arcsinh(excess / 0.012) - probe)
        return jnp.stack([level, excess, probe, valve])

    def read(self, state: Array) -> Array:
        return jnp.stack([state[2], state[0]])

    def schedule(self, steps: int, random: np.random.Generator) -> pd.DataFrame:
        feed, target = held(steps, (15, 50), (0.7, 1.3), random), held(steps, (30, 80), (5.5, 8.5), random)
        return pd.DataFrame({"feed": feed, "target": target})

    def cost(self, now: Row, after: Row) -> Array:
        return jnp.square(after["ph"] - after["target"]) + jnp.square(after["level"] - 1)

    def operator(self, random: np.random.Generator) -> Control:
        def errors(row: Row) -> list[float]:
            return [row["target"] - row["ph"], row["level"] - 1]

        return nudged_pi(self, errors, [50.0, 56.0], [6, 50], [0.5, 4], [3, 8], random)


class WaterTower(OwnPlant):
    """Up to three pumps fill a tower through one main, in steps of half an hour. Each further pump adds less."""

    observations = {"level": 0.02}
    actions = {"pumps": (0.0, 3.0)}
    inputs, disturbances = ["demand", "price"], ["demand"]
    units = {"cost": 2.0, "level": 1.0}
    limits = {"level": (2.0, 7.0)}
    start = [4.5, 0.0]  # the level, and the flow in the main
    horizon = 48
    has_whole_actions = True

    def step(self, state: Array, row: Row) -> Array:
        level, flow = state
        for _ in range(3):
            steady = 0.3 * row["pumps"] * jnp.sqrt(jnp.maximum(1 - level / 16, 0) / (1 + 0.06 * row["pumps"] ** 2))
            flow += 0.6 * (steady - flow)
            level = jnp.maximum(level + (flow - row["demand"] * (0.85 + 0.03 * level) / 100) / 3, 0)
        return jnp.stack([level, flow])

    def read(self, state: Array) -> Array:
        return state[:1]

    def schedule(self, steps: int, random: np.random.Generator) -> pd.DataFrame:
        hour = np.arange(steps) % 48 / 2
        peaks = 25 * np.exp(-np.square(hour - 7.5) / 5) + 20 * np.exp(-np.square(hour - 19) / 8)
        demand = (12 + 10 * (hour > 6) + peaks) * held(steps, (30, 60), (0.8, 1.2), random)
        price = np.where(hour < 6, 0.1, np.where(abs(hour - 18.5) < 2.5, 0.5, 0.25))
        return pd.DataFrame({"demand": demand, "price": price * held(steps, (4, 12), (0.8, 1.2), random)})

    def cost(self, now: Row, after: Row) -> Array:
        return 10 * now["price"] * now["pumps"]

    def operator(self, random: np.random.Generator) -> Control:
        """Level switches: each pump starts at a mark of its own, and stops at a higher one."""
        running = np.zeros(3, bool)

        def control(reading: Row, ahead: pd.DataFrame) -> Row:
            running[:] = reading["level"] < np.where(running, [6.5, 5.5, 4.5], [4.0, 3.8, 3.6])
            return {"pumps": running.sum()}

        return control
