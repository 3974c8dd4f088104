"""The cost of drawing goals from episodes of 1,000 steps, against episodes of 50. Exits 1 above 1.5 times."""

import statistics
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from environments.goals.maze import PointMaze
from worldmodel.replay.goals import FutureGoals, Hindsight
from worldmodel.replay.ring import Cursor, EpisodeIndex, Transition
from worldmodel.replay.samplers import Sampler, UniformWindows

SLOTS, ENVS, BATCH, BATCHES, REPEATS = 10_000, 64, 256, 500, 9
LENGTHS = (50, 1000)
HYPER = {"gamma": 0.99, "her": {"fraction": 0.8}}


def full_replay(length: int) -> tuple[Transition, EpisodeIndex]:
    def write(index: EpisodeIndex, step: Any) -> tuple[EpisodeIndex, None]:
        return index.written(Cursor(step, step), jnp.full(ENVS, step % length == 0)), None

    obs, flags = jax.random.normal(jax.random.key(0), (2, SLOTS, ENVS, 6)), jnp.zeros((SLOTS, ENVS), bool)
    ring = Transition(obs[0], obs[0, ..., :2], 1.0 * flags, obs[1], flags, flags)
    return ring, jax.lax.scan(write, EpisodeIndex.empty(SLOTS, ENVS), jnp.arange(SLOTS))[0]


def microseconds_per_batch(sampler: Sampler, replays: list[tuple[Transition, EpisodeIndex]]) -> np.ndarray:
    """[REPEATS, replays]; the replays take turns."""

    @jax.jit
    def draw(ring: Transition, index: EpisodeIndex) -> jax.Array:
        def total(key: jax.Array) -> Any:
            return sum(x.sum() for x in jax.tree.leaves(sampler(key, ring, Cursor(0, SLOTS), index, HYPER)))

        return jax.lax.map(total, jax.random.split(jax.random.key(1), BATCHES))

    def timed(replay: tuple[Transition, EpisodeIndex]) -> float:
        started = time.perf_counter()
        draw(*replay).block_until_ready()
        return (time.perf_counter() - started) / BATCHES * 1e6

    return np.array([[timed(replay) for replay in replays] for _ in range(1 + REPEATS)])[1:]


def main() -> int:
    goal, replays = PointMaze().goal, [full_replay(length) for length in LENGTHS]
    samplers: dict[str, Sampler] = {"no new goals": UniformWindows(BATCH), "CRL": FutureGoals(BATCH, goal)}
    samplers |= {f"hindsight, {name}": Hindsight(BATCH, goal, name) for name in ("final", "future", "episode")}
    print("|Sampler|µs per batch: 50 steps|1,000 steps|Ratio (range)|\n|-|-|-|-|")
    worst = 0.0
    for name, sampler in samplers.items():
        times = microseconds_per_batch(sampler, replays)
        ratios, (short, long) = times[:, 1] / times[:, 0], np.median(times, axis=0)
        worst = max(worst, ratio := statistics.median(ratios))
        print(f"|{name}|{short:.0f}|{long:.0f}|{ratio:.2f} ({ratios.min():.2f}–{ratios.max():.2f})|", flush=True)
    return int(worst > 1.5)


if __name__ == "__main__":
    sys.exit(main())
