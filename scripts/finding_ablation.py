"""Why does a learned model beat the simulator at 6 pipes? Replace its rewards, or its dynamics, with the true ones."""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from finding import best_rate, mean_and_deviation
from jax import Array

import worldmodel
from worldmodel import extend
from worldmodel.config import trees
from worldmodel.config.loading.plan import make_plan

PIPES = 6


def simulate(task: extend.Task, cells: Array, actions: Array, key: Array) -> worldmodel.Step:
    """PanFlute's state is its observation, so the simulator can go on from an imagined one, [B, O]."""
    return jax.vmap(task.env.step)(jax.random.split(key, len(cells)), cells > 0.5, actions)


class TrueRewards(extend.ObservationModel):
    def outcomes(self, params: Any, states: Array, actions: Array, next_states: Array) -> tuple[Array, Array]:
        step = simulate(self.task, states.reshape(-1, self.obs_size), actions.ravel(), jax.random.key(0))
        return step.reward.reshape(actions.shape), super().outcomes(params, states, actions, next_states)[1]


class TrueDynamics(extend.ObservationModel):
    def step(self, params: Any, state: Array, action: Array, key: Array) -> Array:
        return simulate(self.task, state, action, key).obs.astype(jnp.float32)


class BothTrue(TrueRewards, TrueDynamics):
    """The control: it should do as the perfect model does with these settings."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs/finding-ablation"))
    folder = parser.parse_args().folder
    learned = next(
        point.config.as_dict()
        for point in make_plan("finding").points
        if point.config.value_at("agent.model.kind") == "observation"
        and trees.get(point.config.as_dict(), "env.num_pipes") == PIPES
    )
    kinds: dict[str, type] = {
        "true rewards, learned dynamics": TrueRewards,
        "learned rewards, true dynamics": TrueDynamics,
        "true rewards, true dynamics": BothTrue,
    }
    variants = {label: trees.nest("agent.model.kind", kind) for label, kind in kinds.items()}
    results = worldmodel.train(learned | {"variants": variants}, folder, resume=True)
    if not results["meta"]["finished"]:
        parser.exit(75, "stopped; repeat the command to go on\n")
    shares = results["metrics"]["score"][-3:].mean(axis=0) / best_rate(PIPES)
    for label, runs in zip(kinds, np.split(shares, len(kinds)), strict=True):
        print(f"{label}: {mean_and_deviation(runs)} of the best rate, from {runs.round(2)}")


if __name__ == "__main__":
    main()
