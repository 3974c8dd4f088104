"""Checks on Brax's and Playground's tasks that take too long for the tests. Exits 1 on a miss."""

import argparse
import os
import signal
import sys
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import worldmodel
from environments.adapters.physics import quietly
from environments.registry import make
from worldmodel.config.options.schema import EnvOptions
from worldmodel.loop.tasks import build_task

# Nearer goals, shorter episodes, fewer environments and smaller networks than `crl-ant`.
SMALL_ANT = {
    "env": {"goal_distance": 3, "max_episode_steps": 100},
    "agent": {"actor_lr": 1e-3, "critic_lr": 1e-3, "gamma": 0.97, "batch_size": 128, "repr_dim": 32},
    "agent.network": {"hidden_units": 128, "norm": "layer"},
    "steps": 400_000,
    "loop": {"num_envs": 32, "steps_per_iter": 4, "learning_starts": 10_000, "buffer_size": 400_000},
    "eval": {"every": 50_000, "episodes": 64},
}


def ant(seed: int) -> bool:
    """It trains with finite losses, and ends nearer to its goals than it began."""
    metrics = worldmodel.train("crl-ant", seed=seed, overrides=SMALL_ANT)["metrics"]
    for name in ("steps", "final_distance", "score", "episode_length", "critic_loss", "actor_loss"):
        print(f"{name:<15}", *(f"{value:>8.3g}" for value in metrics[name][:, 0]))
    distance = metrics["final_distance"][:, 0]
    finite = all(np.isfinite(values[1:]).all() for name, values in metrics.items() if name.endswith("loss"))
    return finite and distance[-3:].mean() < 0.9 * distance[0]


def walls(seed: int) -> bool:
    """An ant that is thrown at a wall of its maze stays on its side of it."""
    env: Any = make("brax/goal_ant_maze")

    def throw(key: jax.Array) -> jax.Array:
        def fly(body: Any, _: None) -> tuple[Any, jax.Array]:
            return env.move(body, jnp.zeros(8)), body.q[1]

        positions = env.start(key)[0].q.at[1].set(3.2)
        return jax.lax.scan(fly, env.env.pipeline_init(positions, jnp.zeros(14).at[1].set(-3)), length=30)[1]

    lowest = float(jax.jit(throw)(jax.random.key(seed)).min())
    print(f"thrown from y = 3.2 at a wall that begins at y = 2, the torso got to {lowest:.2f}")
    return 2 < lowest < 3


def pusher(seed: int) -> bool:
    """It keeps the contract under random play."""
    report = worldmodel.check_env("brax/goal_pusher", {"max_episode_steps": 100})
    print(report)
    return not report.warnings


def control_suite(seed: int) -> bool:
    """Every task of Playground's control suite builds, which traces its reset and its step."""
    with quietly():
        from mujoco_playground import dm_control_suite

    tasks = [build_task(EnvOptions(name=f"playground/{name}")) for name in dm_control_suite.ALL_ENVS]
    print(*(f"{task.name}: observations {list(task.obs_spec.shape)}" for task in tasks), sep="\n")
    return len(tasks) == 25


def swingup(seed: int) -> bool:
    """Four runs of `sac-pendulum` end above 700 on cart-pole swing-up, across a SIGTERM and a resume."""
    overrides = {"env": {"name": "playground/CartpoleSwingup", "action_repeat": 2}, "steps": 25_000}

    def terminate(steps: int, *_: Any) -> None:
        if steps == 12_000:
            os.kill(os.getpid(), signal.SIGTERM)

    with tempfile.TemporaryDirectory() as folder:
        try:
            worldmodel.train("sac-pendulum", folder, seed=seed, overrides=overrides, on_eval=terminate)
            return False
        except SystemExit as stop:
            print(f"stopped with status {stop.code}")
        metrics = worldmodel.train("sac-pendulum", folder, seed=seed, overrides=overrides, resume=True)["metrics"]
    for steps, scores in zip(metrics["steps"][:, 0], metrics["score"], strict=True):
        print(f"{steps:>6.0f}", *(f"{score:>6.0f}" for score in scores))
    return metrics["score"][-1].mean() >= 700


def main() -> int:
    checks = {check.__name__: check for check in (ant, walls, pusher, control_suite, swingup)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=checks)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    missed = [name for name, check in checks.items() if options.only in (None, name) and not check(options.seed)]
    print(f"missed: {', '.join(missed)}" if missed else "passed")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
