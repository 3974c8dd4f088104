# ruff: noqa: E501 (a table of messages)
import re
import sys
from pathlib import Path

import jax
import numpy as np
import plugged
import pytest
from helpers import agent_of, assert_same_run, changed, tiny, tiny_soft

import worldmodel
from worldmodel import InputError
from worldmodel.config.loading.plan import make_plan
from worldmodel.experiment.experiment import Experiment
from worldmodel.replay.ring import Transition, blank_rows


def with_all_plug_ins(name):
    model = {"kind": name("LinearModel"), "lr": 0.01, "extra_losses": {"Same": {"kind": name("Consistency")}}}
    learner = {"kind": name("ShiftedDQN"), "network": {"kind": name("Gated"), "gates": 3}}
    sweep = {"agent.learner.bonus": [0, 2], "agent.model.reward_weight": [0.5]}
    agent = {"model": model, "learner": learner, "planner": {"kind": name("Counting")}, "horizon": 2}
    return tiny(agent=agent, sweep=sweep, num_seeds=1)


def test_plug_ins_are_swept_logged_resumed_and_played(cli):
    config = with_all_plug_ins("plugged:{}".format)
    results = worldmodel.train(config, "whole")
    assert results["meta"]["compilations"] == 1
    last = {name: values[-1].tolist() for name, values in results["metrics"].items()}
    assert (last["bonus_seen"], last["weight_seen"]) == ([0, 2], [0.5, 0.5])
    assert last["q_loss"][1] > last["q_loss"][0] and last["extra_same_loss"][0] > 0
    assert results["config"]["agent"]["model"]["extra_losses"] == {"same": {"kind": "plugged:Consistency", "weight": 1}}

    worldmodel.train(config | {"steps": 40}, "extended")
    assert cli("train", "whole/config.json", "-o", "extended", "--resume")[0] == 0
    assert_same_run("whole", "extended")
    status, _, error = cli("eval", "whole")
    assert status == 2 and "would import plugged:LinearModel; pass --trust-code" in error
    policy = worldmodel.load_policy("whole", trust_code=True)
    assert policy.params["learner"]["q"]["linear"]["w"].shape[1] == 3
    assert worldmodel.load_model("whole", trust_code=True).state_size == policy.setup.task.obs_spec.size


def test_objects_work_as_names_do_and_must_be_given_again():
    config = with_all_plug_ins(lambda name: getattr(plugged, name))
    results = worldmodel.train(config | {"steps": 40}, "run")
    assert results["config"]["agent"]["learner"]["kind"] == "<object> ShiftedDQN"
    assert worldmodel.train(config, "run", resume=True)["metrics"]["steps"][-1, 0] == 60
    with pytest.raises(InputError, match=r"agent.model.kind: was a Python object \(LinearModel\); pass it again"):
        worldmodel.load_policy("run")
    given = [plugged.LinearModel, plugged.ShiftedDQN, plugged.Gated, plugged.Counting]
    assert worldmodel.load_policy("run", plug_ins=given).recurrent


def test_reading_a_run_imports_none_of_its_code(cli, monkeypatch):
    Path("telltale.py").write_text("from worldmodel.extend import DQN as Mine\nopen('imported', 'w').close()")
    monkeypatch.syspath_prepend(Path.cwd())
    config = tiny(agent__learner__kind="telltale:Mine")
    worldmodel.train(config, "run", only=[0])
    worldmodel.train(config, "other", only=[1])
    del sys.modules["telltale"]
    Path("imported").unlink()
    assert cli("merge", "run", "other", "-o", "both")[0] == cli("report", "both", "-o", "page.html")[0] == 0
    assert cli("eval", "both")[0] == cli("collect", "both", "--steps", 5, "-o", "data.npz")[0] == 2
    with pytest.raises(InputError, match="kind was 'telltale:Mine' and is now 'dqn'"):
        worldmodel.train(tiny(), "run", only=[0], resume=True)
    assert not Path("imported").exists()


def test_switching_to_a_plug_in_drops_the_inherited_options_that_it_lacks():
    model = make_plan("quickstart", {"agent.model.kind": "plugged:LinearModel"}).resolved["agent"]["model"]
    assert (model["lr"], model["reward_weight"], "num_latents" in model) == (0.004, 10, False)


def test_switching_back_drops_the_plug_ins_own_options():
    config = tiny(agent__learner={"kind": "plugged:ShiftedDQN", "bonus": 1, "lr": 0.5})
    learner = make_plan(config, {"agent.learner.kind": "dqn"}).resolved["agent"]["learner"]
    assert (learner["lr"], "bonus" in learner) == (0.5, False)


def test_the_least_learner_trains_dreams_and_collects():
    config = tiny("observation", num_seeds=1)
    config["agent"]["learner"] = {"kind": plugged.Stubborn}
    worldmodel.train(config, "run")
    given = {"plug_ins": [plugged.Stubborn]}
    assert worldmodel.collect("run", 3, **given)["actions"].tolist() == [1, 1, 1]
    calibration = worldmodel.dream_run("run", episodes=2, horizon=2, **given)["calibration"]
    assert "reward" in calibration and "value" not in calibration
    with pytest.raises(InputError, match="only our learners and their subclasses share"):
        make_plan(config, {"loop": {"devices_per_run": 2, "num_envs": 2}})


def test_a_subclass_keeps_the_defaults_of_its_family():
    config = make_plan(tiny(agent={"model": {"kind": "worldmodel.extend:RSSM"}}, loop__learning_starts=16))
    assert config.points[0].config.agent.window_length == 16


def test_any_agent_takes_a_users_network():
    _, state = agent_of(tiny_soft("sac", agent__critic_network={"kind": plugged.Gated}))
    assert state.params["critic"]["q0"]["linear_2"]["w"].shape == (5, 1)


@pytest.mark.parametrize("model", ["observation", "categorical", "gaussian", "rssm"])
def test_an_extra_loss_reaches_the_parameters_of_every_learned_model(model):
    agent, state = agent_of(tiny(model, agent__model__extra_losses={"same": {"kind": plugged.Consistency}}))
    windows = blank_rows(agent.task, 3, 2)
    windows = Transition(~windows.obs, *windows[1:])

    def loss(params, key):
        observed = agent.model.observe_windows(params, windows, key)
        return agent.trainer.extra_losses({"same": {}}, {"same": {"weight": 1.0}}, params, observed, key)[0]

    gradients = jax.jit(jax.grad(loss))(state.params["model"], jax.random.key(0))
    reached = {name for name, part in gradients.items() if any(np.any(x) for x in jax.tree.leaves(part))}
    assert reached == {"observation": {"next_obs"}, "rssm": {"encoder", "core", "prior", "posterior"}}.get(
        model, {"encoder", "prior"}
    )


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("model", {"kind": "plugged:WideStep"}, "must give the next state, here float32[8, 9], but it gave float32[8, 10]"),
        ("model", {"kind": "plugged:UnreducedModel"}, "(float32[], {name: float32[], ...}), but it gave (float32[8], {})"),
        ("model", {"kind": "plugged:Unfinished"}, "Unfinished(options, task) raised TypeError"),
        ("model", {"kind": "plugged:Empty"}, "must be a subclass of worldmodel.extend's ImaginingModel"),
        ("model", {"kind": "plugged:LinearModel", "reward_wait": 1}, "did you mean 'reward_weight'"),
        ("model", {"kind": "plugged:LinearModel", "reward_weight": -1}, "must be greater than or equal to 0"),
        ("model", {"kind": "plugged:LinearModel", "num_latents": 3}, "has no effect when agent.model.kind is"),
        ("model", {"kind": "plugged:Linear"}, "agent.model.kind: 'plugged' has no 'Linear'; did you mean"),
        ("model", {"kind": plugged.Empty(0, 0)}, "a plug-in is a class"),
        ("learner", {"kind": "plugged:FloatActions"}, "actions [B, ...], here int32[8], but it gave float32[8, 5]"),
        ("learner", {"kind": "plugged:Empty"}, "(plugged:Empty): must be a subclass of worldmodel.extend's Learner"),
        ("learner", {"kind": "plugged:StaleOption"}, 'read hyper["bonus"]'),
        ("learner", {"kind": "plugged:StaleNestedOption"}, 'read hyper["weight_decay"]'),
        ("learner", {"kind": "plugged:EchoingDQN"}, "already have a metric 'obs_loss'"),
        ("model", {"kind": "plugged:Undecodable"}, "must say has_decoder = False), here float32[2, 8, 9]"),
        ("learner", {"kind": "plugged:ScoringDQN"}, "already have a metric 'score'"),
        ("learner", {"network": {"kind": "plugged:Collapsing"}}, "here [8, units] for float32[8, 9], but it gave float32[8]"),
        ("learner", {"network": {"kind": "plugged:TracedTorso"}}, "declare slope as a plain float"),
        ("planner", {"kind": "plugged:Forgetful"}, "here (int32[8], int32[8]), but it gave int32[8]"),
        ("model.extra_losses", {"x": {"kind": "plugged:BareLoss"}}, "must give a loss and metrics"),
        ("model.extra_losses", {"x": {"kind": "plugged:Mismatched"}}, "(plugged.py, line "),
        ("model.extra_losses", ["plugged:Consistency"], 'must be an object, {"label": {"kind": "module:name"}}'),
        ("model.extra_losses", {"a b": {"kind": "plugged:Consistency"}}, "needs another label"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)  # fmt: skip
def test_a_broken_contract_gets_a_sentence(path, value, message):
    config = tiny("observation", eval__model_errors=True)
    config["agent"] = {key: part for key, part in config["agent"].items() if key != path}
    with pytest.raises(InputError, match=re.escape(message)):
        Experiment(changed(config, {f"agent.{path}": value}))


def test_a_plug_in_and_a_built_in_kind_are_swept_as_whole_objects():
    kinds = {"agent.learner.kind": ["dqn", "plugged:ShiftedDQN"]}
    with pytest.raises(InputError, match=r"bonus: belongs to only some swept kinds; sweep agent\.learner over whole"):
        make_plan(tiny(agent__learner__bonus=1, sweep=kinds))
    plan = make_plan(tiny(sweep={"agent.learner": [{"kind": "dqn"}, {"kind": "plugged:ShiftedDQN", "bonus": 1}]}))
    for points in (plan.points, make_plan(plan.resolved).points):
        assert [getattr(point.config.agent.learner, "bonus", None) for point in points] == [None, 1]
