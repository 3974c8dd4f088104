import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NETWORK, agent_of, assert_same_run, assert_same_trees, tiny

import worldmodel
from environments import Box, Discrete, Step
from worldmodel import InputError
from worldmodel.agents.building import hyper_of
from worldmodel.config.loading.plan import make_plan
from worldmodel.loop.acting import Playing, play
from worldmodel.loop.build import build
from worldmodel.loop.evaluation import evaluate
from worldmodel.models.rollouts import Rollout
from worldmodel.planners.contract import Imagination
from worldmodel.planners.mppi import sequence_weights
from worldmodel.results.loading import load_params

MCTS = {"kind": "mcts", "simulations": 4}
MPPI = {"kind": "mppi", "horizon": 2, "samples": 8, "policy_samples": 2}
DIAL = {"name": "probes:Dial"}


class Patience:
    """Action 0 takes 1 and ends. Twice action 1 pays 10. A simulator that went on would pay 100 for action 0."""

    observation_space = Box(0, 1, (1,), bool)
    action_space = Discrete(2)

    def reset(self, key):
        return jnp.int32(0), jnp.ones(1, bool)

    def step(self, key, state, action):
        reward = jnp.where(state < 0, 100, jnp.where(action == 0, 1, 10 * (state == 1)))
        ends = (action == 0) | (state == 1)
        return Step(jnp.where(action == 0, -9, state + 1), jnp.ones(1, bool), reward, ends)


def untrained_score(config):
    checked = make_plan(config).points[0].config
    setup = build(checked)
    return jax.jit(lambda key, hyper: evaluate(setup, setup.agent.init(key, hyper), key)["score"])(
        jax.random.key(0), hyper_of(checked)
    )


@pytest.mark.parametrize(("gamma", "score"), [(0.9, 10), (0.01, 1)])
def test_search_sees_what_the_observation_hides_and_respects_endings_and_the_discount(gamma, score):
    planner = {"kind": "mcts", "simulations": 24, "rollout_steps": 2}
    learner = {"gamma": gamma, "temperature": 10}
    assert untrained_score(tiny("perfect", {"name": Patience}, agent__planner=planner, agent__learner=learner)) == score


def test_mppi_finds_the_best_action_within_the_bounds():
    planner = MPPI | {"samples": 64, "iterations": 3}
    assert untrained_score(tiny("perfect", DIAL, agent__planner=planner, agent__learner__kind="actor_critic")) > -0.01


def test_the_gradient_planner_finds_it_too():
    planner = {"kind": "gradient", "horizon": 2, "iterations": 40}
    assert untrained_score(tiny("perfect", DIAL, agent__planner=planner, agent__learner__kind="actor_critic")) > -0.01


def test_a_return_ends_with_the_learners_value():
    class Doubling:
        def value(self, params, features, action_mask):
            return 2 * features[:, 0]

    world = Imagination(None, Doubling(), lambda *_: None, {"learner": None}, {"gamma": 0.5}, {})
    rollout = Rollout(jnp.full((3, 2, 1), 8.0), None, jnp.array([[1.0, 1], [4, 4]]), jnp.array([[1, 0.0], [0.5, 1]]))
    np.testing.assert_allclose(world.returns(rollout), [1 + 0.5 * 4 + 0.5 * 0.25 * 16, 1])


def test_weights_do_not_depend_on_the_rewards_units():
    weights = sequence_weights(jnp.array([[0.0, 2], [500, 2500], [7, 7]]), 2.0)
    np.testing.assert_allclose(weights[:, 1], [1 / (1 + np.exp(-1))] * 2 + [0.5], rtol=1e-5)


@pytest.mark.parametrize("model", ["observation", "categorical", "gaussian", "rssm", "ensemble", "grid"])
@pytest.mark.parametrize("planner", [MCTS, MPPI], ids=["mcts", "mppi"])
def test_every_model_can_be_searched_under_vmap(model, planner):
    dial = {"name": "probes:Rain", "continuous": True} if model == "grid" else DIAL
    config = tiny(model, dial if planner is MPPI else None, agent__planner=planner, agent__learner__kind="actor_critic")
    checked = make_plan(config).points[0].config
    setup = build(checked)
    envs = setup.task.batch(3)

    def act(key):
        episodes = Playing.begun(setup.agent, envs, key)
        return play(setup.agent, setup.agent.init(key, hyper_of(checked)), envs, episodes, key, 2, True)[1][0].action

    actions = jax.eval_shape(jax.vmap(act), jax.random.split(jax.random.key(0), 5))
    assert actions.shape == ((5, 2, 3, 1) if planner is MPPI else (5, 2, 3))


def test_a_planners_memory_starts_afresh_with_each_episode():
    config = tiny("perfect", {"name": "probes:Counter", "length": 2}, agent__planner={"kind": "plugged:Counting"})
    agent, state = agent_of(config)
    envs, key = agent.task.batch(1), jax.random.key(0)
    rows = play(agent, state, envs, Playing.begun(agent, envs, key), key, 5)[1][0]
    assert rows.action.ravel().tolist() == [0, 1, 0, 1, 0]


def test_training_with_a_planner_sweeps_and_resumes_exactly():
    learner = {"kind": "actor_critic", "network": NETWORK}
    config = tiny("perfect", {"name": "probes:Line"}, agent__planner=MPPI, agent__learner=learner, agent__horizon=2)
    config |= {"sweep": {"agent.planner.std": [0.0, 1.0]}, "num_seeds": 1}
    results = worldmodel.train(config, "whole")
    assert results["meta"]["compilations"] == 1
    assert len(set(results["metrics"]["env_distance"][0])) == 2

    def stop(steps, *_):
        if steps == 20:
            raise KeyboardInterrupt

    worldmodel.train(config, "stopped", on_eval=stop)
    worldmodel.train(config, "stopped", resume=True)
    assert_same_run("whole", "stopped")
    with pytest.raises(InputError, match="needs the simulator's state"):
        worldmodel.load_policy("whole", trust_code=True)(np.zeros(2))
    alone = worldmodel.load_policy("whole", trust_code=True, overrides={"agent.planner": None})
    assert alone(np.zeros(2)).shape == (1,)


@pytest.mark.thorough
def test_a_stored_run_can_be_searched_with_its_own_model_or_the_simulator(cli):
    config = tiny("observation", {"name": "OpenGrid", "grid_size": 3}, num_seeds=1)
    worldmodel.train(config, "run")
    search = ["--set", 'agent.planner={"kind": "mcts", "rollout_steps": 8}', "--set", "agent.learner.temperature=9"]

    def score(*flags):
        return json.loads(cli("eval", "run", "--json", "--episodes", 32, *flags)[1])["score"][0]

    assert score(*search, "--set", "agent.model.kind=perfect") > max(score(), score(*search)) + 1

    planner = MCTS | {"in_training": False}
    worldmodel.train(tiny("observation", num_seeds=1, agent__planner=planner), "searched in evaluations")
    params = [load_params(Path(f"{name}/params.pkl")) for name in ("run", "searched in evaluations")]
    assert_same_trees(*params)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (tiny("replay", agent__planner=MCTS), "agent.planner: needs a model that imagines"),
        (tiny("perfect", agent__planner=MPPI), "mppi needs continuous actions"),
        (tiny("perfect", DIAL, agent__planner=MCTS, agent__learner__kind="actor_critic"), "mcts needs discrete"),
        (tiny("perfect", agent__planner={"simulations": 3}), "agent.planner.kind: required"),
        (tiny("perfect", agent__planner=MCTS | {"samples": 3}), "samples: has no effect when agent.planner.kind"),
        (tiny("perfect", agent__planner=MCTS, eval__env={"name": "OpenGrid"}), "eval.env: cannot be searched"),
    ],
)
def test_impossible_searches_are_refused(config, message):
    with pytest.raises(InputError, match=message):
        worldmodel.train(config)
