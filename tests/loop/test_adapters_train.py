"""Every adapter goes through a whole run's life, with several runs on several devices."""

import importlib.util

import numpy as np
import pytest
from helpers import assert_same_run, stopping_at, trivial

import worldmodel


@pytest.mark.parametrize(
    ("name", "options", "module"),
    [
        ("Reacher", {}, "jax"),
        ("gymnax/Pendulum-v1", {}, "gymnax"),
        ("gymnasium/Pendulum-v1", {}, "gymnasium"),
        pytest.param("playground/PendulumSwingup", {}, "mujoco_playground", marks=pytest.mark.thorough),
        pytest.param("brax/inverted_pendulum", {"backend": "spring"}, "brax", marks=pytest.mark.thorough),
    ],
)
def test_train_stop_resume_eval_and_collect(name, options, module):
    if not importlib.util.find_spec(module):
        pytest.skip(f"{module} is not installed")
    config = trivial({"name": name, "max_episode_steps": 2, **options}, steps=40, eval__episodes=2)
    worldmodel.train(config, "whole", progress=False)
    assert not worldmodel.train(config, "run", on_eval=stopping_at(20), progress=False)["meta"]["finished"]
    scores = worldmodel.train(config, "run", resume=True, progress=False)["metrics"]["score"]
    assert scores.shape == (3, 2) and np.isfinite(scores).all()
    assert_same_run("run", "whole")
    assert worldmodel.evaluate_run("run")["episode_length"] == [2, 2]
    assert np.flatnonzero(worldmodel.collect("run", 5, run=1)["timeouts"]).tolist() == [1, 3]
