"""For each run of the suite `minatar`: its score with sticky actions too, and whether its model learned the rules."""

import argparse
from pathlib import Path

import jax
import numpy as np
from jax import Array

import worldmodel
from worldmodel.loop.acting import record_windows
from worldmodel.maths.pytrees import indexed
from worldmodel.maths.returns import survival_weights

CONTEXTS = (5, 150, 500)  # steps before a dream, so that early and late play both count
EPISODES, GAME_STEPS = 128, 60
ENEMY, TRAIL = 1, 2  # channels of Asterix; a trail lies behind its enemy


def exact_dreams(folder: Path, run: int) -> list[float]:
    """For each context, the share of 15-step dreams in which every cell of every frame is right."""
    tables = (worldmodel.dream_run(folder, run=run, context=steps, greedy=True)["open_loop"] for steps in CONTEXTS)
    return [table["exact_dreams"][-1] for table in tables]


def real_and_imagined(folder: Path, run: int, context: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The policy's games from the same starts: frames [T, E, 10, 10, 4], and the chance [T, E] that each still runs."""
    policy = worldmodel.load_policy(folder, run)
    setup, state, key = policy.setup, policy.state(), jax.random.key(context)
    model, learner, (params, hyper, _) = setup.agent.model, setup.agent.learner, state

    def act(key: Array, features: Array) -> Array:
        return learner.act(params["learner"], hyper["learner"], features, key, False, None)

    def play() -> list[tuple[Array, Array]]:
        windows = record_windows(setup.agent, state, setup.eval_task.batch(EPISODES), key, context + GAME_STEPS)
        windows = model.observe_windows(params["model"], windows, key)
        starts = model.starts(params["model"], indexed(windows, np.s_[:, context]), key)
        dream = model.rollout(params["model"], starts, act, GAME_STEPS, jax.random.fold_in(key, 1))
        real = jax.tree.map(lambda x: x[:, context:].swapaxes(0, 1), windows)
        return [
            (real.obs, survival_weights(1.0 - (real.terminated | real.truncated))),
            (dream.features[:-1].reshape(real.obs.shape) > 0, survival_weights(dream.continuations)),
        ]

    return jax.device_get(jax.jit(play)())


def enemies(frames: np.ndarray, running: np.ndarray) -> str:
    """How many there are, how fast they go, and how often all of them stay, or all go one cell on. Edges aside."""
    enemy, trail, inner = frames[..., ENEMY], frames[..., TRAIL], np.s_[..., 1:-1]
    here, after = enemy[:-1][inner], enemy[1:]
    stays = here & after[inner]
    advances = here & np.where(trail[:-1, ..., :-2], after[..., 2:], after[..., :-2])
    count, stayed, advanced = (x.sum(axis=(2, 3)) for x in (here, stays, advances))
    in_step = np.average((stayed == count) | (advanced == count), weights=running[1:] * (count > 0))
    speed = (advanced * running[1:]).sum() / (count * running[1:]).sum()
    number = np.average(enemy.sum(axis=(2, 3)), weights=running)
    return f"{number:.2f} enemies, at {speed:.3f} cells a step, all alike in {in_step:.1%} of steps"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    results = worldmodel.load(folder)
    for run, description in enumerate(results["runs"]):
        config = worldmodel.load_policy(folder, run).setup.config
        sticky = worldmodel.evaluate_run(folder, run=run, overrides={"env.sticky_actions": 0.1})["score"][0]
        score, minutes = results["metrics"]["score"][-3:, run].mean(), results["metrics"]["seconds"][-1, run] / 60
        print(f"{description['variant']}, run {run}: {score:.1f}; sticky {sticky:.1f}; {minutes:.0f} minutes")
        if not config.agent.imagine:
            continue
        if "Asterix" not in config.env.name:
            print("  exact dreams:", *(f"{share:.1%}" for share in exact_dreams(folder, run)))
            continue
        for context in CONTEXTS[:2]:
            for name, games in zip(("real", "imagined"), real_and_imagined(folder, run, context), strict=True):
                print(f"  from step {context}, {name}: {enemies(*games)}")


if __name__ == "__main__":
    main()
