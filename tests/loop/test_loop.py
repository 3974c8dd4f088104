"""The wiring of the loop, on environments whose values are known."""

from types import SimpleNamespace

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import MODELS, thorough_but, tiny, trivial
from probes import Constant, Corridor, Counter

import worldmodel
from worldmodel import InputError
from worldmodel.config.loading.plan import make_plan
from worldmodel.experiment.experiment import Experiment
from worldmodel.experiment.wave import Wave
from worldmodel.loop import evaluation
from worldmodel.loop.build import build
from worldmodel.loop.schedule import Schedule


def learned_q(model, env, observations):
    """Q after training with γ = 0.5, averaged over the latents sampled."""
    learner = {"gamma": 0.5, "lr": 0.003, "temperature": 1, "target_period": 20}
    changes = {"agent__model__lr": 0.01, "agent__model__obs_weight": 5} if "network" in MODELS[model] else {}
    changes |= {} if model == "replay" else {"agent__horizon": 3}
    config = tiny(
        model, agent__learner=learner, agent__batch_size=32, steps=2500, eval__every=2500, num_seeds=1, **changes
    )
    policies = []
    worldmodel.train(config, env=env, on_eval=lambda *args: policies.append(args[2]), progress=False)
    agent, params = policies[-1].setup.agent, policies[-1].params
    features = agent.model.encode(params["model"], jnp.repeat(observations, 200, 0), jax.random.key(0))
    return agent.learner.q(params["learner"]["q"], features).reshape(len(observations), 200, 2).mean(1)


@pytest.mark.parametrize(
    "model", thorough_but(["replay", "perfect", "observation", "categorical"], "replay", "observation")
)
def test_truncation_bootstraps(model):
    np.testing.assert_allclose(learned_q(model, Constant(), jnp.ones((1, 1))), [[2, 2]], atol=0.05)


@pytest.mark.parametrize("model", thorough_but(MODELS, "replay", "perfect", "observation", "categorical", "ensemble"))
def test_termination_does_not_bootstrap_and_rewards_go_to_their_actions(model):
    np.testing.assert_allclose(learned_q(model, Corridor(), jnp.eye(3)[:2]), [[0.5, 0.5], [0, 1]], atol=0.1)


def test_a_gymnax_object_trains():
    config = tiny(num_seeds=1, eval__max_steps=None)
    metrics = worldmodel.train(config, env=gymnax.make("CartPole-v1")[0], progress=False)["metrics"]
    assert np.isfinite(metrics["q_loss"][1:]).all()
    assert (metrics["score"] == metrics["episode_length"]).all()
    assert (metrics["score"] >= 8).all()


def started(config):
    experiment = Experiment(config)
    return Wave.start(experiment.program(experiment.groups[0], 1), experiment.runs)


def advance(wave, iteration):
    while wave.iteration < iteration:
        wave.advance(iteration)
    return next(wave.on_host(lambda state: state))


def test_counts_need_not_divide_one_another():
    loop = {"num_envs": 3, "steps_per_iter": 2, "updates_per_iter": 5, "learning_starts": 13, "buffer_size": 20}
    config = tiny(env={"name": Counter, "length": 4}, steps=50, loop=loop, num_seeds=1)
    state = advance(started(config), 9)
    assert state.agent.training["learner"].optimisers["q"].count == (9 - 3) * 5
    # Of 18 steps, the ring of 7 holds the last, with the head at 18 % 7.
    assert np.roll(state.replay.ring.obs[:, 0, 0], -4).tolist() == [step % 4 for step in range(11, 18)]
    assert state.replay.ring.obs.shape == (7, 3, 2)

    metrics = {name: values[:, 0].tolist() for name, values in worldmodel.train(config)["metrics"].items()}
    assert (metrics["steps"], metrics["updates"]) == ([0, 24, 42, 54], [0, 5, 20, 30])
    assert (metrics["score"], metrics["episode_length"], metrics["env_one"]) == ([10] * 4, [4] * 4, [4] * 4)
    assert (metrics["train_return"][1:], metrics["train_episodes"]) == ([10] * 3, [0, 6, 3, 3])
    assert metrics["train_reward"][1] == pytest.approx(2.5)
    assert np.isnan([metrics["train_return"][0], metrics["q_loss"][0]]).all()


def test_warm_up_is_exactly_as_asked_and_random_steps_are_uniform():
    greedy = {"exploration": "epsilon_greedy", "epsilon": 0, "lr": 0, "optimiser": {"weight_decay": 0}}
    loop = {"learning_starts": 37, "random_steps": 25, "buffer_size": 60}
    wave = started(tiny(env={"name": Constant}, agent__learner=greedy, loop=loop, num_seeds=1))
    assert advance(wave, 37).agent.training["learner"].optimisers["q"].count == 0
    state = advance(wave, 60)
    assert state.agent.training["learner"].optimisers["q"].count == 23
    assert (len(np.unique(state.replay.ring.action[:25])), len(np.unique(state.replay.ring.action[25:]))) == (2, 1)


@pytest.mark.filterwarnings("ignore:.*episodic_env")
@pytest.mark.parametrize(
    ("env", "evaluation", "score"),
    [
        ({"max_episode_steps": 300}, {}, 300 * 301 / 2),
        ({}, {}, 1000 * 1001 / 2),
        ({"length": 4, "episodic": False}, {"max_steps": 6}, (10 + 3) / 6),
        ({"length": 4}, {"env": {"name": Counter, "length": 2}}, 3),
    ],
)
def test_what_an_evaluation_scores(env, evaluation, score):
    config = trivial({"name": Counter, **env}, eval={"max_steps": None, **evaluation}, steps=11, num_seeds=1)
    assert worldmodel.train(config, progress=False)["metrics"]["score"][0, 0] == pytest.approx(score)


def test_steps_are_counted_past_int32():
    config = make_plan(tiny(steps=10**10, loop__num_envs=1000, loop__buffer_size=7000)).points[0].config
    schedule = Schedule(config)
    assert schedule.steps_at(schedule.iterations) == 10**10
    assert schedule.clock_at(schedule.iterations).cursor == (10**7 % 7, 7)
    with pytest.raises(InputError, match="limited to"):
        Experiment(tiny(steps=10**10))


def test_training_updates_the_state_in_place():
    wave = started(tiny(loop__buffer_size=10**6, num_seeds=1))
    ring = sum(x.nbytes for x in jax.tree.leaves(advance(wave, 1).replay.ring))
    assert ring == 10**6 * (9 + 9 + 4 + 4 + 1 + 1)
    assert wave.program.scratch_bytes() < ring / 100


@pytest.mark.parametrize(("steps", "expected"), [(0, [np.nan, np.nan, 0]), (5, [1, 5, 2]), (99, [1, 10, 4])])
def test_the_rewards_seen_are_those_of_the_rows_written(steps, expected, monkeypatch):
    monkeypatch.setattr(evaluation, "SLOTS_AT_ONCE", 4)
    setup, slots = build(make_plan(tiny()).points[0].config), jnp.arange(10)[:, None]
    ring = SimpleNamespace(reward=1.0 + slots, terminated=slots % 3 == 0)
    state = SimpleNamespace(replay=SimpleNamespace(ring=ring))
    np.testing.assert_array_equal(list(evaluation.rewards_seen(setup, state, jnp.int32(steps)).values()), expected)
