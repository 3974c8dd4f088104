"""A model learns in standardised units, unless the config, its paper, or the run that is resumed says otherwise."""

import numpy as np
import pytest
from helpers import assert_same_run, stopping_at, tiny

import worldmodel
from worldmodel.config import trees
from worldmodel.config.loading.auto import Auto
from worldmodel.config.loading.plan import make_plan
from worldmodel.loop.tasks import Tasks

REAL = {"name": "probes:Counter"}
FLAT = {"environment": "gymnax/CartPole-v1", "obs_prediction_weight": 1.0}


def scaled(config):
    tasks = Tasks()
    plan = make_plan(config, auto=Auto(tasks.facts_of, needs_scaling=tasks.needs_scaling))
    found = [trees.get(point.config.as_dict(), "agent.model.normalize_data") for point in plan.points]
    stored = make_plan(plan.resolved).points
    assert found == [trees.get(point.config.as_dict(), "agent.model.normalize_data") for point in stored]
    return found


@pytest.mark.parametrize(
    ("config", "right"),
    [
        (tiny("observation", REAL), [True]),
        (tiny("categorical", REAL), [True]),
        (tiny("rssm", REAL), [True]),
        (tiny("observation", REAL, agent__model__normalize_data=False), [False]),
        (tiny("observation", REAL, sweep={"agent.model.normalize_data": [False, True]}), [False, True]),
        (tiny("observation", REAL, sweep={"agent.model.kind": ["ensemble", "latent"]}), [None, True]),
        (tiny("replay", REAL, sweep={"agent.model": [{"kind": "replay"}, {"kind": "latent"}]}), [None, True]),
        (tiny("observation"), [False]),
        (FLAT, [False]),
        ("quickstart", [False]),
        ("dreamer-pendulum", [False]),
    ],
)
def test_where_it_is_turned_on(config, right):
    assert scaled(config) == right


def test_a_run_that_began_without_it_resumes_and_is_loaded_so(monkeypatch):
    config = tiny("observation", REAL, num_seeds=1, steps=40)
    with monkeypatch.context() as patch:
        patch.setattr(Tasks, "needs_scaling", lambda *_: False)
        worldmodel.train(config, "whole", progress=False)
        worldmodel.train(config, "stopped", on_eval=stopping_at(20), progress=False)
    worldmodel.train(config, "stopped", resume=True, progress=False)
    assert_same_run("whole", "stopped")
    assert scaled(config | {"init_from": {"run": "whole"}}) == [False]


def test_a_plant_in_raw_units_is_learned():
    random, unit, offset = np.random.default_rng(0), 30, 1000
    obs, actions = random.normal(size=(400, 1)), random.uniform(-1, 1, (400, 1))
    next_obs = 0.5 * obs + actions
    rows = {"observations": offset + unit * obs, "next_observations": offset + unit * next_obs, "actions": actions}
    np.savez("plant.npz", **rows, rewards=0 * obs[:, 0], terminals=np.zeros(400, bool), timeouts=np.ones(400, bool))
    changes = {"agent__learner__kind": "actor_critic", "agent__model__lr": 0.01, "agent__horizon": 1}
    config = tiny("observation", steps=0, offline_updates=300, num_seeds=1, eval__every=300, **changes)
    worldmodel.train(config | {"env": None, "dataset": {"path": "plant.npz"}}, "run", overwrite=True)
    model = worldmodel.load_model("run")
    imagined = model.imagine(model.encode(rows["observations"]), actions[None]).states[0]
    error = np.sqrt(np.square(imagined - rows["next_observations"]).mean()) / unit
    assert error < 0.15  # repeating the last value is off by 0.76


def test_a_frozen_model_gets_no_bonus_since_it_would_never_fade():
    def bonus(freeze):
        config = {"env": REAL, "init_from": {"run": "run", "freeze": freeze}}
        return make_plan(config, auto=Auto(Tasks().facts_of)).points[0].config.agent.model.bonus

    assert (bonus([]), bonus("model")) == (0.5, 0)
