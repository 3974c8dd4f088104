"""Two tasks of pc-gym (Bloor et al., 2024). Its oracle sees no coming set points, so here no controller does."""

import json
import subprocess
from pathlib import Path
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from control.plants import Control, Plant, Row, held, nudged_pi


class Task(Plant):
    model: str
    seconds: float  # in a step
    targets: ClassVar[dict[str, tuple[float, float]]]  # their ranges, by the observation that is to follow them
    weight: float
    disturbances, preview = [], 0

    def __init__(self, python: str) -> None:
        self.python = python

    def cost(self, now: Row, after: Row) -> Array:
        return self.weight * sum(
            (jnp.square(after[name] - now[f"{name}_target"]) for name in self.targets), jnp.zeros(())
        )

    def oracle(self, reading: Row, ahead: pd.DataFrame) -> Row:
        return dict(zip(self.actions, self._asked({"targets": [reading[name] for name in self.inputs]}), strict=True))

    def play(self, control: Control, steps: int, seed: int) -> pd.DataFrame:
        random, rows, state = np.random.default_rng(seed), [], self.start
        schedule = pd.DataFrame(
            {f"{name}_target": held(steps, (20, 60), x, random) for name, x in self.targets.items()}
        )
        task = {"model": self.model, "steps": steps, "step": self.seconds, "start": self.start, "horizon": self.horizon}
        task |= {"targets": list(self.targets), "bounds": list(self.actions.values())}
        task["weights"] = [self.weight * (name in self.targets) for name in self.observations]
        task["ceilings"] = {name: (high or 0) - 3 * self.observations[name] for name, (_, high) in self.limits.items()}
        command = [self.python, "-W", "ignore", str(Path(__file__).with_name("pcgym_side.py"))]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as self._side:
            print(json.dumps(task), file=self._side.stdin, flush=True)
            for step in range(steps):
                sensed = state + random.normal(0, list(self.observations.values()))
                reading = dict(zip(self.observations, sensed, strict=True)) | schedule.iloc[step].to_dict()
                actions = control(reading, schedule.iloc[[step] * self.horizon])
                rows.append(reading | {name: float(actions[name]) for name in self.actions})
                state = self._asked({"actions": [rows[-1][name] for name in self.actions]})
        return pd.DataFrame(rows)

    def _asked(self, request: dict[str, Any]) -> list[float]:
        assert self._side.stdout
        print(json.dumps(request), file=self._side.stdin, flush=True)
        return json.loads(self._side.stdout.readline())


class Reactor(Task):
    model, seconds, weight, horizon = "cstr", 26 / 60, 1000.0, 16
    observations = {"Ca": 0.0008, "T": 0.1}
    actions = {"Tc": (295.0, 302.0)}
    inputs, targets = ["Ca_target"], {"Ca": (0.85, 0.91)}
    limits = {"T": (None, 327.5)}
    units = {"cost": 0.5, "T": 3.0}
    start = [0.88, 324.0]

    def operator(self, random: np.random.Generator) -> Control:
        return nudged_pi(self, lambda x: [x["Ca"] - x["Ca_target"]], [299.5], [20], [10], [0.4], random)


class FourTanks(Task):
    model, seconds, weight, horizon = "four_tank", 1000 / 60, 100.0, 24
    observations = dict.fromkeys(["h1", "h2", "h3", "h4"], 0.002)
    actions = dict.fromkeys(["v1", "v2"], (0.0, 10.0))
    inputs, targets = ["h3_target", "h4_target"], {"h3": (0.2, 0.5), "h4": (0.1, 0.3)}
    limits = {"h1": (None, 0.24)}
    units = {"cost": 1.0, "h1": 0.04}
    start = [0.16, 0.2, 0.3, 0.2]

    def operator(self, random: np.random.Generator) -> Control:
        def errors(row: Row) -> list[float]:
            return [row["h4_target"] - row["h4"], row["h3_target"] - row["h3"]]

        return nudged_pi(self, errors, [7.0, 6.5], [12, 8], [2, 1], [0.5, 0.5], random)
