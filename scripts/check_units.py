"""Does `auto` learn as well when observations become 1000 · o + 500, and rewards are multiplied by 1000 or 0.001?"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
from jax import Array

import worldmodel
from environments.registry import make
from worldmodel import Box, Step
from worldmodel.config import trees
from worldmodel.config.loading.suites import built_in_suites

TASKS, FACTORS, TOLERANCE = ("Pendulum-v1", "Acrobot-v1", "Inventory"), (1000, 0.001), 0.1


class Rescaled:
    def __init__(self, task: str = "Inventory", factor: float = 1.0) -> None:
        env: Any = make(task)
        self.env, self.factor = env, factor
        self.action_space, self.time_limit = env.action_space, env.time_limit
        self.observation_space = Box(-np.inf, np.inf, env.observation_space.shape)

    def reset(self, key: Array) -> tuple[Any, Array]:
        state, obs = self.env.reset(key)
        return state, 1000 * obs + 500

    def step(self, key: Array, state: Any, action: Array) -> Step:
        step = self.env.step(key, state, action)
        return step._replace(obs=1000 * step.obs + 500, reward=self.factor * step.reward)


def normalised_scores(task: str, factor: float | None, runs: int, folder: Path) -> np.ndarray:
    """Of each run's last three evaluations. With no factor, the task is as the suite has it."""
    config: dict[str, Any] = built_in_suites()["quick"].tasks[task] | {"num_seeds": runs}
    low, high = config["eval"]["reference_scores"]
    if factor:
        env = {"name": Rescaled, "task": config["env"]["name"], "factor": factor}
        config = trees.without(config, "eval.reference_scores") | {"env": env}
    results = worldmodel.train(config, folder / f"{task}-{factor or 'own'}", resume=True)
    return (results["metrics"]["score"][-3:].mean(axis=0) / (factor or 1) - low) / (high - low)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs/units"))
    parser.add_argument("--runs", type=int, default=2)
    options, largest = parser.parse_args(), 0.0
    for task in TASKS:
        own, *others = (normalised_scores(task, x, options.runs, options.folder).mean() for x in (None, *FACTORS))
        print(
            f"{task}: {own:.3f}", *(f"rewards × {x:g}: {y:.3f}" for x, y in zip(FACTORS, others, strict=True)), sep="; "
        )
        largest = max(largest, *np.abs(np.subtract(others, own)))
    sys.exit(None if largest < TOLERANCE else f"a normalised score changed by {largest:.2f}")


if __name__ == "__main__":
    main()
