import json
from pathlib import Path

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NETWORK, changed, line_data, stopping_at
from probes import Counter, Dial, Rain

import worldmodel
from environments import Box, Discrete, Step
from worldmodel import InputError
from worldmodel.config import trees
from worldmodel.config.loading import auto
from worldmodel.config.loading.plan import make_plan
from worldmodel.loop.tasks import Tasks

PENDULUM, CART_POLE = ({"env": {"name": f"gymnax/{name}-v1"}} for name in ("Pendulum", "CartPole"))
SMALL = {"agent.model.network": NETWORK, "agent.learner.network": NETWORK, "agent.model.head_units": 16}
SMALL |= {"agent.batch_size": 16, "agent.rollout_batch_size": 8, "agent.horizon": 2, "agent.real_batch_size": 16}
SMALL |= {"agent.learner_batch_size": 8, "num_seeds": 1, "eval.episodes": 2}


class Fog:
    observation_space, action_space = Box(0, 1, (3, 4)), Discrete(2)

    def __init__(self, later: float = 1.0):
        self.later = later

    def reset(self, key):
        return 0, jnp.eye(3, 4)

    def step(self, key, state, action):
        return Step(state + 1, jnp.eye(3, 4) * jnp.where(state > 9, self.later, 1), 0.0, False)


class Board(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, high: int = 1):
        self.observation_space = gymnasium.spaces.Box(0, high, (3, 3))

    def reset(self, seed=None, options=None):
        return np.eye(3, dtype=np.float32), {}

    def step(self, action):
        return np.full((3, 3), 0.5, np.float32), 0.0, False, False, {}  # unseen, as choosing must cost no real steps


def planned(config, **changes):
    chooser = auto.Auto(Tasks().facts_of)
    return make_plan(changed(config, changes), auto=chooser), chooser.lines


def chosen(config, **changes):
    return planned(config, **changes)[0].points[0].config.as_dict()


@pytest.mark.parametrize(
    ("config", "changes", "expected"),
    [
        (PENDULUM, {}, ("ensemble", "sac", 0.975)),
        (PENDULUM, {"env__action_repeat": 4}, ("ensemble", "sac", 0.95)),
        (CART_POLE, {"env__max_episode_steps": 5000}, ("ensemble", "dqn", 0.995)),
        ({"env": {"name": "ProcMaze"}}, {"agent__memory": True}, ("rssm", "dqn", 0.95)),
        (CART_POLE, {"agent__model__kind": "latent", "agent__learner__gamma": 0.5}, ("latent", "dqn", 0.5)),
        (PENDULUM, {"agent__learner__kind": "actor_critic"}, ("ensemble", "actor_critic", 0.975)),
        ({"env": {"name": Counter}}, {}, ("ensemble", "dqn", 0.99)),
        ({"env": {"name": "ProcMaze"}}, {}, ("grid", "dqn", 0.95)),
        ({"env": {"name": "ProcMaze", "grid_size": 33}}, {}, ("ensemble", "dqn", 0.95)),
        ({"env": {"name": Fog}}, {}, ("grid", "dqn", 0.99)),
        ({"env": {"name": Fog, "later": 0.5}}, {}, ("ensemble", "dqn", 0.99)),
        ({"env": {"name": Board}}, {}, ("grid", "dqn", 0.99)),
        ({"env": {"name": Board, "high": 2}}, {}, ("ensemble", "dqn", 0.99)),
        ({"env": {"name": Rain, "continuous": True}}, {}, ("grid", "sac", 0.95)),
    ],
)
def test_what_it_chooses_and_says(config, changes, expected):
    plan, (line,) = planned(config, **changes)
    agent = plan.points[0].config.agent
    assert (agent.kind, agent.model.kind, agent.learner.kind, agent.learner.gamma) == ("model_based", *expected)
    assert all(word in line for word in expected[:2])
    assert ("discount" not in line) if "agent__learner__gamma" in changes else f"discount of {expected[2]}," in line


@pytest.mark.parametrize(
    ("space", "value", "horizon"),
    [
        (Box(0, 9, (4, 4), "uint8"), 2, 2),
        (Box(0, 9, (16,), "uint8"), 2, 8),
        (Box(0, 1, (256,)), 1, 2),
        (Box(0, 1, (256,)), 0.5, 8),
    ],
)
def test_symbols_get_short_rollouts_and_no_bonus(space, value, horizon):
    class Shown(Fog):
        observation_space = space

        def reset(self, key):
            return 0, jnp.full(space.shape, value, space.dtype)

        def step(self, key, state, action):
            return Step(*self.reset(key), 0.0, False)

    agent = chosen({"env": {"name": Shown}})["agent"]
    assert (agent["horizon"], agent["model"]["bonus"] > 0) == (horizon, horizon > 2)


@pytest.mark.parametrize(
    ("changes", "through_model"),
    [
        ({}, True),
        ({"agent__model__kind": "plugged:LinearModel"}, True),
        ({"agent__learner__through_model": False}, False),
        ({"agent__model__kind": "rssm"}, False),
        ({"env__pixels": 32}, True),
        ({"env__pixels": 32, "agent__model__kind": "rssm"}, False),
    ],
)
def test_the_actor_learns_through_a_model_of_vectors(changes, through_model):
    assert chosen(PENDULUM, **changes)["agent"]["learner"]["through_model"] == through_model


@pytest.mark.parametrize(
    ("config", "changes", "remembers"),
    [
        (PENDULUM, {}, True),
        (CART_POLE, {}, True),
        (CART_POLE, {"agent__memory": False}, False),
        (CART_POLE, {"agent__model__memory": None}, False),
        (CART_POLE, {"agent__window_length": 1}, False),
        ({"env": {"name": Board, "high": 2}}, {"agent__memory": True, "agent__model__kind": "ensemble"}, True),
    ],
)
def test_the_ensemble_remembers_unless_something_rules_that_out(config, changes, remembers):
    plan, (line,) = planned(config, **changes)
    agent = plan.points[0].config.agent
    assert (agent.model.memory is not None, agent.window_length >= 12, "with a memory" in line) == (remembers,) * 3


def test_the_name_of_a_task_does_not_matter():
    first, second = (
        chosen({"env": {"name": name, "max_episode_steps": 99}}) for name in (Counter, "gymnax/Acrobot-v1")
    )
    assert trees.without(first, "env") == trees.without(second, "env")


def test_without_a_gradient_through_the_model_the_control_gets_more_updates_and_longer_returns():
    method, control = (chosen(PENDULUM, agent__imagine=imagine)["agent"] for imagine in (True, False))
    assert control["learner"] == method["learner"] | {"real_n_step": 3}
    assert control["learner_updates"] == 2 * method["learner_updates"]


def test_the_control_has_the_same_learner_updates_and_real_rows():
    method, control = chosen(CART_POLE, agent__memory=False), chosen(CART_POLE, agent__imagine=False)
    assert control["agent"].pop("imagine") is False
    assert control == method | {"agent": {name: method["agent"][name] for name in control["agent"]}}
    assert {"learner", "learner_updates", "real_batch_size"} <= set(control["agent"])


@pytest.mark.parametrize("envs", [1, 5, 20])
def test_more_environments_get_the_same_updates_for_each_step(envs):
    loop = chosen(PENDULUM, loop__num_envs=envs)["loop"]
    assert loop["steps_per_iter"] * envs / loop["updates_per_iter"] == 5


@pytest.mark.parametrize(("steps", "updates"), [(100, 4), (1000, 4), (1200, 3), (2000, 2), (2001, 1), (50_000, 1)])
@pytest.mark.parametrize("imagine", [True, False])
def test_a_short_run_gets_more_updates_and_says_so(steps, updates, imagine):
    plan, (line,) = planned(PENDULUM, steps=steps, agent__imagine=imagine)
    loop = plan.points[0].config.loop
    assert (loop.steps_per_iter, loop.updates_per_iter) == (5, updates)
    assert (f"{updates} times the usual updates" in line) == (updates > 1)


@pytest.mark.parametrize("effort", [0.1, 0.25, 0.5, 1, 1.5, 4, 100])
@pytest.mark.parametrize("steps", [1000, 50_000])
def test_effort_multiplies_the_updates_for_each_step(effort, steps):
    plan, (line,) = planned(PENDULUM, steps=steps, agent__effort=effort)
    loop = plan.points[0].config.loop
    assert 5 * loop.updates_per_iter / loop.steps_per_iter == pytest.approx(effort, rel=0.05)
    assert (f"{effort} times the usual updates, as given" in line) == (effort != 1)


def test_a_sweep_over_effort_is_a_variant_for_each():
    plan, _ = planned(PENDULUM | {"sweep": {"agent.effort": [1, 3]}})
    found = [(point.config.report.method, point.config.loop.updates_per_iter) for point in plan.points]
    assert found == [("effort=1", 1), ("effort=3", 3)]


def test_a_short_run_keeps_the_updates_that_it_is_given():
    plan, (line,) = planned(PENDULUM, steps=1000, loop__updates_per_iter=1)
    assert plan.points[0].config.loop.updates_per_iter == 1 and "updates" not in line


@pytest.mark.filterwarnings("ignore:.*with no environment")
def test_with_a_dataset_disagreement_is_a_penalty():
    np.savez("data.npz", **line_data())
    config = chosen({"dataset": {"path": "data.npz"}})
    model = config["agent"]["model"]
    assert (model["bonus"], config["steps"]) == (0, 0) and model["penalty"] > 0 < config["offline_updates"]
    assert not config["agent"]["learner"]["through_model"] and model["memory"] is None
    assert chosen({"dataset": {"path": "data.npz"}}, agent__memory=True)["agent"]["model"]["memory"]


def test_each_point_of_a_sweep_gets_its_own_choice():
    plan, _ = planned({"sweep": {"env.name": ["gymnax/Pendulum-v1", "gymnax/CartPole-v1"]}} | PENDULUM)
    assert [point.config.agent.learner.kind for point in plan.points] == ["sac", "dqn"]
    plan, _ = planned(CART_POLE | {"sweep": {"agent.memory": [False, True], "agent.learner.lr": [0.1, 0.2]}})
    found = [(bool(point.config.agent.model.memory), point.config.agent.learner.lr) for point in plan.points]
    assert found == [(False, 0.1), (False, 0.2), (True, 0.1), (True, 0.2)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agent__learner__epsilon": 0.1}, "agent.learner.epsilon"),
        ({"agent__memory": "perhaps"}, "agent.memory"),
        ({"agent__horizn": 3}, "horizon"),
        ({"agent__memroy": True}, "did you mean 'memory'"),
        ({"steps": -1, "agent__learner__actor_lr": 0.1}, "^steps: [^\n]*$"),
        ({"sweep": {"agent.model.kind": ["latent", "latnt"]}}, "agent.model.kind"),
    ],
)
def test_a_bad_option_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        planned(PENDULUM, **changes)


class Priced(Dial):
    def step(self, key, state, action):
        return Step((), np.ones(1, bool), 5000 + 1000 * super().step(key, state, action).reward, True)


def test_it_learns_in_any_units_and_a_run_outlives_a_change_of_its_settings(monkeypatch):
    policies, options = [], SMALL | {"steps": 600, "eval.every": 200}
    worldmodel.train(output="run", env=Priced, overrides=options, on_eval=stopping_at(200), progress=False)
    assert json.loads(Path("run/config.json").read_text())["agent"]["kind"] == "model_based"

    monkeypatch.setattr(auto, "choose", lambda *_: pytest.fail("it chose anew"))
    results = worldmodel.train(
        output="run", env=Priced, overrides=options, resume=True, on_eval=lambda *x: policies.append(x[2])
    )
    assert policies[-1](np.ones(1, bool))[0] == pytest.approx(3, abs=0.25)
    assert results["metrics"]["q_mean"][-1, 0] == pytest.approx(4000, rel=0.35)  # with the random actions' rows
    assert results["meta"]["finished"] and results["meta"]["findings"] == []


def test_random_play_is_collected_from_a_config_with_no_agent():
    assert worldmodel.collect({"env": {"name": Counter}}, 3, random=True)["rewards"].tolist() == [1, 2, 3]


def test_a_sweep_over_imagine_overrules_the_value_beside_it():
    plan, _ = planned(CART_POLE | {"sweep": {"agent.imagine": [True, False]}}, agent__imagine=False)
    assert plan.points[0].config.as_dict() == chosen(CART_POLE) and plan.points[1].config.agent.imagine is False


@pytest.mark.parametrize("switch", [{"agent.imagine": False}, {"agent.model.kind": "latent"}])
def test_a_switch_drops_the_options_that_it_leaves_without_effect(switch):
    config = CART_POLE | {"agent": {"model": {"bonus": 2}}}
    found = make_plan(config, switch, auto=auto.Auto(Tasks().facts_of)).points[0].config.as_dict()
    assert found == chosen(CART_POLE, **switch)


def test_the_control_of_any_agent_keeps_its_models_batch():
    config = CART_POLE | {"agent": {"kind": "model_based", "model": {"kind": "rssm"}}}
    agent = make_plan(config, {"agent.imagine": False}).points[0].config.agent
    assert (agent.batch_size, agent.window_length) == (16, 16)


@pytest.mark.parametrize("changes", [{"agent__imagine": False}, {"agent__model__kind": "latent"}])
def test_it_says_when_memory_is_asked_for_in_vain(changes):
    assert "there is no memory" in planned(CART_POLE, agent__memory=True, **changes)[1][0]


@pytest.mark.parametrize(
    ("changes", "path", "expected"),
    [
        ({"agent__learner__real_n_step": None}, "agent.real_batch_size", None),
        ({"agent__learner__real_n_step": 20}, "agent.window_length", 20),
        ({"agent__window_length": 1}, "agent.learner.real_n_step", 1),
        ({"agent__model__kind": "rssm", "agent__window_length": 4}, "agent.window_starts", 4),
        ({"agent__window_length": 32, "loop__num_envs": 8, "steps": 2000}, "loop.learning_starts", 256),
        (
            {"agent__model__kind": "rssm", "loop__num_envs": 2, "loop__devices_per_run": 2},
            "agent.learner_batch_size",
            4,
        ),
    ],
)
def test_its_own_values_give_way_to_the_users(changes, path, expected):
    assert trees.get(chosen(PENDULUM, **changes), path) == expected


@pytest.mark.parametrize(("name", "flag"), [("gymnax/CartPole-v1", "--env"), ("quick", "--suite")])
def test_a_name_in_the_place_of_a_config_points_to_its_flag(name, flag, cli):
    assert f"use {flag} {name}" in cli("train", name)[2]
