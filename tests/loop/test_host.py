"""Gymnasium environments in their plain loop."""

import os
import signal

import numpy as np
import pytest
from helpers import assert_same_run, assert_same_trees, play, timeless, tiny, tiny_soft, trivial
from PIL import Image
from probes import PythonCounter

import worldmodel
from worldmodel import InputError
from worldmodel.config.options.schema import EnvOptions
from worldmodel.loop.tasks import build_task

COUNTER = {"name": PythonCounter, "length": 4}


def test_dict_observations_and_the_options_of_every_task():
    rows = play(build_task(EnvOptions(name=PythonCounter, max_episode_steps=5, action_repeat=3)), 3, [1, 0, 1])
    assert (rows.next_obs // 1).tolist() == [[3, 0, 1], [5, 1, 0], [3, 0, 1]]
    assert (rows.reward.tolist(), rows.truncated.tolist()) == ([6, 9, 6], [False, True, False])
    actions = np.arange(600) % 2
    rows = play(build_task(EnvOptions(name=PythonCounter, sticky_actions=0.25)), 600, actions)
    assert (rows.next_obs[:, 2] != actions).mean() == pytest.approx(
        0.2, abs=0.05
    )  # a stuck action may be the one asked


@pytest.mark.thorough
def test_many_runs_have_copies_of_their_own_and_evaluations_reuse_theirs():
    config = tiny("observation", COUNTER, num_seeds=4, loop__num_envs=2, eval={"model_errors": True, "every": 6})
    before = PythonCounter.made
    results = worldmodel.train(config, progress=False)
    assert (results["metrics"]["score"] == 1 + 2 + 3 + 4).all()
    assert len(np.unique(results["metrics"]["model_loss"][-1])) == 4
    assert results["metrics"]["model_loss"][-1].max() < 100
    assert (
        PythonCounter.made - before <= 1 + 6 * 2 + 3 * 2 * 4
    )  # 6 runs with their padding, and 3 devices that each evaluate twice
    assert_same_trees(timeless(worldmodel.train(config, only=[3], progress=False)), timeless(results, [3]))


def stopped_and_resumed(config, stop_at):
    worldmodel.train(config, "run", on_eval=lambda steps, *_: steps == stop_at and os.kill(os.getpid(), signal.SIGINT))
    worldmodel.train(config, "run", resume=True)


def test_resuming_between_episodes_is_exact():
    config = trivial(COUNTER, num_seeds=1)
    worldmodel.train(config, "whole")
    stopped_and_resumed(config, 20)
    assert_same_run("run", "whole")


def test_resuming_in_mid_episode_truncates_it(tmp_path):
    stopped_and_resumed(trivial(COUNTER | {"length": 7}, num_seeds=1, loop__buffer_size=60), 20)
    stored = np.load(tmp_path / "run/checkpoints/wave-0/60/part-0.npz")
    assert (stored["replay.ring.obs"][0, 17:23, 0, 0] // 1).tolist() == [3, 4, 5, 0, 1, 2]
    assert np.flatnonzero(stored["replay.ring.truncated"][0]).tolist() == [19]
    assert worldmodel.load("run")["metrics"]["train_return"][2, 0] == 28


def test_the_perfect_model_is_refused():
    with pytest.raises(InputError, match="Gymnasium environment keeps to itself"):
        worldmodel.train(tiny("perfect", COUNTER))


class Drawn(PythonCounter):
    def __init__(self, render_mode=None):
        super().__init__(3)

    def render(self):
        return np.full((4, 4, 3), 50 * self.count, np.uint8)


def test_a_video_replays_the_episode_in_a_copy_that_draws():
    worldmodel.train(trivial({"name": Drawn}, num_seeds=1, steps=20, eval__video_every=20), "run")
    with Image.open("run/videos/run-0/20.gif") as gif:
        gif.seek(gif.n_frames - 1)
        assert (gif.n_frames, gif.convert("RGB").getpixel((0, 0))) == (4, (150, 150, 150))


def test_hindsight_asks_a_robotics_task_for_its_rewards():
    pytest.importorskip("gymnasium_robotics")
    env = {"name": "gymnasium/PointMaze_UMaze-v3", "continuing_task": False, "max_episode_steps": 5}
    policies = []
    config = tiny_soft("sac", env, agent__her={}, num_seeds=1, steps=20, eval__episodes=1)
    results = worldmodel.train(config, on_eval=lambda *args: policies.append(args[2]))
    assert np.isfinite([results["metrics"][name][-1] for name in ("critic_loss", "final_distance")]).all()
    goal, obs = policies[0].setup.task.goal, np.array([[0] * 4 + [1, 1, 1, 1.4], [0] * 4 + [1, 1, 1, 1.5]], np.float32)
    assert (goal.rewards(obs, None, obs).tolist(), goal.terminates(obs).tolist()) == ([1, 0], [True, False])
