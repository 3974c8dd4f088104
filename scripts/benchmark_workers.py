"""Training in a Python environment that computes for 5 ms a step, in one worker and in two. The sides take turns."""

import time

import gymnasium
import numpy as np
from speed.sides import spread

import worldmodel

STEP_SECONDS, BLOCK, BLOCKS, TURNS = 0.005, 400, 5, 3


class Laborious(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (4,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        return self.np_random.random(4), {}

    def step(self, action: int) -> tuple:
        end = time.thread_time() + STEP_SECONDS  # on the processor, where a sleep would let two share one core
        while time.thread_time() < end:
            pass
        return self.np_random.random(4), float(action), False, False, {}


def seconds_per_step(workers: int | None) -> float:
    """Of one run with 8 environments and a small DQN, evaluations included. The first block compiles."""
    config = {
        "extends": "cartpole-replay",
        "env": {"name": Laborious, "max_episode_steps": 10, "workers": workers},
        "steps": BLOCK * (BLOCKS + 1),
        "num_seeds": 1,
        "loop": {"num_envs": 8, "learning_starts": 80},
        "eval": {"every": BLOCK, "episodes": 2},
    }
    times: list[float] = []
    worldmodel.train(config, on_eval=lambda *_: times.append(time.perf_counter()), progress=False)
    return float(np.median(np.diff(times[-BLOCKS - 1 :]))) / BLOCK


if __name__ == "__main__":
    turns = np.array([[seconds_per_step(workers) for workers in (None, 1, 2)] for _ in range(TURNS)])
    print("ms a step with no worker, one and two:", *(f"{1000 * x:.2f}" for x in np.median(turns, axis=0)))
    for name, ratios in (("none", turns[:, 0] / turns[:, 2]), ("one", turns[:, 1] / turns[:, 2])):
        print(f"two against {name}: {spread(ratios, '.2f')} times as fast")
