"""Measure what the suites normalise by: random play on each task, and the inventory's best base-stock rule.

python scripts/suite_references.py quick
"""

import argparse
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from environments.batch import random_actions
from environments.contract import WINDOW_STEPS
from environments.inventory import LOT
from environments.task import Task
from worldmodel.config.loading.suites import built_in_suites
from worldmodel.config.options.schema import EnvOptions
from worldmodel.loop.tasks import build_task


def score(task: Task, episodes: int, policy: Callable[[Array], Array] | None, key: Array) -> Array:
    """As an evaluation scores it. Without a policy, actions are uniform."""
    envs, steps = task.batch(episodes), task.decisions_per_episode or task.window or WINDOW_STEPS
    uniform = jax.jit(lambda key: random_actions(key, task.action_space, episodes))

    def step(now: tuple, keys: Array) -> tuple[tuple, Array]:
        state, obs, running = now
        action = policy(obs) if policy else uniform(keys[1])
        outcome, *_ = envs.advance(keys[0], state, envs.fetched(action), restart=False)
        ended = outcome.terminated | outcome.truncated
        return (outcome.state, outcome.obs, running & ~ended), jnp.where(running, outcome.reward, 0).mean()

    reset_key, key = jax.random.split(key)
    start = *envs.reset(reset_key), jnp.ones(episodes, bool)
    _, rewards = envs.scan(step, start, jax.random.split(key, (steps, 2)))
    return rewards.sum() if task.episodic else rewards.mean()


def base_stock(task: Task, episodes: int) -> tuple[float, float]:
    """The best level to order up to, and its score on other episodes than those that chose it."""

    def at_level(level: Array, key: Array) -> Array:
        def policy(obs: Array) -> Array:
            return jnp.clip(jnp.round((level - obs[:, 0] - obs[:, 1]) / LOT), 0, 4).astype(jnp.int32)

        return score(task, episodes, policy, key)

    levels = jnp.arange(100.0, 400.0, 5.0)
    best = levels[jax.lax.map(lambda level: at_level(level, jax.random.key(1)), levels).argmax()]
    return float(best), float(at_level(best, jax.random.key(2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=built_in_suites())
    parser.add_argument("--episodes", type=int, default=2000)
    options = parser.parse_args()
    for name, settings in built_in_suites()[options.suite].tasks.items():
        task = build_task(EnvOptions(**settings["env"]))
        print(f"{name}: random play {score(task, options.episodes, None, jax.random.key(0)):.4g}", flush=True)
        if name == "Inventory":
            print("  ordering up to {:g} scores {:.5g}".format(*base_stock(task, options.episodes)))


if __name__ == "__main__":
    main()
