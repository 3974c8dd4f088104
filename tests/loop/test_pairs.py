"""Pairs of model and learner, with the kinds of latent, core and action spread among them."""

import shutil
from functools import partial
from itertools import product
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_same_run, thorough_but, tiny
from probes import Rain

import worldmodel
from worldmodel.config.loading.plan import make_plan
from worldmodel.experiment.experiment import Experiment, loop_for
from worldmodel.experiment.training import Training
from worldmodel.loop.build import build
from worldmodel.results.folder import RunFolder
from worldmodel.runtime.signals import StopRequest

CART_POLE, PENDULUM, BREAKOUT = (f"gymnax/{name}" for name in ("CartPole-v1", "Pendulum-v1", "Breakout-MinAtar"))
PAIRS = [
    ("observation", "dqn", CART_POLE, {}),
    ("observation", "actor_critic", PENDULUM, {}),
    ("rssm", "dqn", CART_POLE, {"model": {"core": "gru", "head_input": "departure"}}),
    ("ensemble", "dqn", CART_POLE, {"learner": {"normalize_data": True, "real_n_step": 2}, "real_batch_size": 4}),
]
# These are trained only by a thorough run, and otherwise traced.
SLOW = [
    ("replay", "sac", PENDULUM, {}),
    ("perfect", "dqn", CART_POLE, {}),
    ("replay", "dqn", BREAKOUT, {"learner": {"encoder": "conv"}, "batch_size": 2}),
    ("perfect", "actor_critic", PENDULUM, {"window_length": 3}),
    ("gaussian", "dqn", BREAKOUT, {"model": {"encoder": "conv"}, "batch_size": 1}),
    ("categorical", "actor_critic", CART_POLE, {"rollout_batch_size": 5}),
    ("rssm", "actor_critic", PENDULUM, {"model": {"blocks": 2}, "window_starts": 3}),
    ("ensemble", "sac", PENDULUM, {"learner": {"eval_averaging": 0.1}, "learner_updates": 2, "horizon": 2}),
    ("grid", "dqn", "probes:Rain", {"learner": {"anchors": 1, "dueling": True}, "horizon": 2}),
]
# These add no state to the pairs above, so they are only traced.
TRACED = [
    ("ensemble", "actor_critic", PENDULUM, {}),
    *((model, "sac", PENDULUM, {}) for model in ("perfect", "observation", "gaussian", "rssm")),
    ("grid", "actor_critic", "probes:Rain", {}),
    ("grid", "sac", partial(Rain, continuous=True), {"learner": {"anchors": 1}}),
]


def name_of(pair):
    return "-".join(pair[:2])


def config_of(model, learner, env, changes):
    swept = {f"agent.learner.{'lr' if learner == 'dqn' else 'critic_lr'}": [0.001, 0.01]}
    loop = {"num_envs": 2, "learning_starts": 20}
    config = tiny(model, {"name": env, "max_episode_steps": 12}, agent=changes, agent__learner__kind=learner, loop=loop)
    return config | {"sweep": swept, "num_seeds": 1, "checkpoint": {"every": 34}}


@pytest.mark.parametrize("pair", thorough_but(PAIRS + SLOW, *PAIRS), ids=name_of)
def test_a_pair_trains_sweeps_and_resumes_exactly(pair):
    experiment = Experiment(config_of(*pair))
    results = Training(experiment, RunFolder("whole"), StopRequest()).run(progress=False)
    assert (results["meta"]["compilations"], [run["status"] for run in results["runs"]]) == (1, ["ok", "ok"])
    losses = {name: values[2:] for name, values in results["metrics"].items() if name.endswith("loss")}
    assert np.isfinite(list(losses.values())).all()
    slow, fast = losses["q_loss" if pair[1] == "dqn" else "critic_loss"][-1]
    assert slow != fast

    # What a crash leaves just after the first checkpoint, which is in mid-episode and between evaluations.
    shutil.copytree("whole", "run", ignore=shutil.ignore_patterns("30", "*.pkl"))
    assert [path.name for path in Path("run/checkpoints/wave-0").iterdir()] == ["17"]
    evaluated = []
    training = Training(experiment, RunFolder("run"), StopRequest(), lambda steps, *_: evaluated.append(steps))
    training.run(resume=True, progress=False)
    assert evaluated == [40, 60]
    assert_same_run("run", "whole")


@pytest.mark.parametrize("pair", SLOW + TRACED, ids=name_of)
def test_a_pair_fits_together(pair):
    loop = loop_for(build(make_plan(config_of(*pair)).points[0].config))
    losses = {"q_loss"} if pair[1] == "dqn" else {"actor_loss", "critic_loss"}
    assert losses <= set(jax.eval_shape(lambda metrics: metrics.read(), loop.state_spec.metrics))


def test_those_are_all_the_allowed_pairs():
    names = worldmodel.list_names()
    tested = {(config_of(*pair)["agent"]["model"]["kind"], pair[1]) for pair in PAIRS + SLOW + TRACED}
    assert set(product(names["models"], names["learners"])) - tested == {("replay", "actor_critic")}
