"""A score is of whole episodes, or says that it is not."""

import gymnasium
import jax
import numpy as np
import pytest
from helpers import agent_of, changed, trivial
from probes import Counter, Shift

import worldmodel
from environments import Step
from worldmodel.config.loading.plan import make_plan
from worldmodel.loop.build import build
from worldmodel.loop.evaluation import evaluate

pytestmark = pytest.mark.filterwarnings("error:evaluation cut")


def unlimited(env, **changes):
    return trivial(env, steps=20, num_seeds=1, eval={"max_steps": None, "episodes": 2}, **changes)


def setup_of(config):
    return build(make_plan(config).points[0].config)


def scores_of(config):
    setup = setup_of(config)
    scores = jax.device_get(evaluate(setup, agent_of(config)[1], jax.random.key(0)))
    return setup.without_unflagged(scores)


@pytest.mark.parametrize(
    ("env", "score"),
    [
        ({"name": Shift}, 150),
        ({"name": lambda: gymnasium.wrappers.TimeLimit(Shift(10**6), 500)}, 500),
        ({"name": Counter, "length": 120}, 120 * 121 / 2),
    ],
)
def test_an_episode_with_no_stated_limit_is_played_to_its_end(env, score):
    scores = scores_of(unlimited(env))
    assert (scores["score"], scores["cut_episodes"], "success_rate" in scores) == (score, 0, False)


@pytest.mark.parametrize("option", ["step_cap", "max_steps"])
def test_a_cut_is_said_by_train_eval_and_report_and_counted(option):
    config = changed(unlimited({"name": "probes:Shift"}), {f"eval.{option}": 30})
    with pytest.warns(UserWarning, match=f"cut episodes of probes:Shift after 30 steps.*eval.{option}"):
        metrics = worldmodel.train(config, "run", progress=False)["metrics"]
    assert (metrics["score"].tolist(), metrics["cut_episodes"].tolist()) == ([[30], [30]], [[2], [2]])
    assert "cut episodes" in worldmodel.report("run")
    with pytest.warns(UserWarning, match="cut episodes"):
        assert worldmodel.evaluate_run("run", trust_code=True)["cut_episodes"] == [2]


@pytest.mark.parametrize(
    "config",
    [
        unlimited({"name": "ProcMaze"}),
        unlimited({"name": "OpenGrid"}),
        unlimited({"name": "PanFlute"}),
        unlimited({"name": "PanFlute", "episodic": True}),
        unlimited({"name": Counter, "episodic": False}),
        {"environment": "probes:Counter", "episodic_env": True},
    ],
)
def test_the_papers_tasks_continuing_tasks_and_flat_configs_keep_100_steps(config):
    assert setup_of(config).eval_steps == 100


@pytest.mark.parametrize("flag", ["is_success", "success", "goal_achieved"])
def test_a_success_flag_is_found_under_any_name_even_on_the_last_step_alone(flag):
    scores = scores_of(unlimited({"name": Shift, "length": 7, "flag": flag}))
    assert (scores["success_rate"], scores["env_success"]) == (1, 1)


def test_a_flag_that_was_set_within_a_repeated_action_counts():
    class Passing(Counter):
        def step(self, key, state, action):
            return Step(*super().step(key, state, action)[:4], {"goal_achieved": state == 0})

    assert scores_of(unlimited({"name": Passing, "length": 4, "action_repeat": 2}))["success_rate"] == 1


def test_check_env_counts_a_truncation_as_an_ending():
    assert not any("no episode ended" in warning for warning in worldmodel.check_env(Shift).warnings)
    assert any("no episode ended" in warning for warning in worldmodel.check_env(Shift, {"length": 999}).warnings)


def test_many_episodes_of_a_python_environment_need_few_copies():
    made = []

    def make():
        made.append(env := Shift(len(made) % 2 + 1))
        return env

    config = changed(unlimited({"name": make}), {"eval.episodes": 1000})
    scores = scores_of(config)
    assert len(made) <= 2 + 64
    np.testing.assert_allclose([scores["score"], scores["return_std"]], [1.5, 0.5], atol=0.02)
