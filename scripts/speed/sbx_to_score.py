"""Run by the Python that has SBX: ALGORITHM LIBRARY/TASK OPTIONS SEED EPISODES ACTION_REPEAT.

dm_control's tasks need shimmy.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import sbx
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


class Repeating(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, repeats: int) -> None:
        super().__init__(env)
        self.repeats = repeats

    def step(self, action: Any) -> Any:
        total = 0.0
        for _ in range(self.repeats):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


def make_env(name: str, repeats: int) -> gymnasium.Env:
    library, task = name.split("/")
    if library != "dm_control":
        return gymnasium.make(task)
    return Repeating(gymnasium.wrappers.FlattenObservation(gymnasium.make(f"shimmy:{name}-v0")), repeats)


class Scores(BaseCallback):
    """Its evaluations are dear, so they grow rarer: one for each twentieth more steps."""

    def __init__(self, task: Callable[[], gymnasium.Env], seed: int, episodes: int, every: int) -> None:
        super().__init__()
        self.envs, self.seed, self.every, self.last = make_vec_env(task, episodes, 1000 * (seed + 1)), seed, every, 0

    def _on_step(self) -> bool:
        if self.num_timesteps >= self.last + max(self.every, self.last // 20):
            self.last = self.num_timesteps
            print("score:", self.seed, self.last, evaluate_policy(self.model, self.envs, self.envs.num_envs)[0])
        return True


def main() -> None:
    name, env_name, text, seed, episodes, repeats = sys.argv[1:]
    task, options = partial(make_env, env_name, int(repeats)), json.loads(text)
    steps, every, envs = options.pop("steps"), options.pop("every"), options.pop("n_envs", 1)
    for key in options.pop("fading", ()):
        options[key] = lambda left, start=options[key]: left * start
    model = getattr(sbx, name)("MlpPolicy", make_vec_env(task, envs, int(seed)), seed=int(seed), **options)
    model.learn(steps, Scores(task, int(seed), int(episodes), every))


if __name__ == "__main__":
    main()
