"""Arithmetic and input at their edges."""

from pathlib import Path
from types import SimpleNamespace

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import line_data, play, tiny, tiny_soft
from probes import Bandit, Dial, Shift

import worldmodel
from environments import Box, Step
from environments.task import Task
from worldmodel import InputError
from worldmodel.agents.continuous import Normaliser
from worldmodel.agents.contract import AgentState
from worldmodel.config.loading.plan import make_plan
from worldmodel.config.loading.presets import presets
from worldmodel.config.options.schema import EnvOptions
from worldmodel.experiment.experiment import Experiment
from worldmodel.loop.tasks import build_task
from worldmodel.maths.distributions import bernoulli_nll
from worldmodel.planners.mppi import sequence_weights
from worldmodel.runtime import host_memory


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e30])
def test_a_rollout_that_blew_up_gets_no_weight(bad):
    weights = sequence_weights(jnp.array([[0, 2, bad], [bad, bad, bad]]), 1.0)
    np.testing.assert_allclose(weights, [[0.119203, 0.880797, 0], [1 / 3] * 3], rtol=1e-5)


class Cliff(Dial):
    def step(self, key, state, action):
        step = super().step(key, state, action)
        return step._replace(reward=jnp.where(action[0] < 1, jnp.nan, step.reward))


class Trap(Bandit):
    def step(self, key, state, action):
        return Step((), jnp.ones(1, bool), jnp.array([jnp.nan, 1.0, -1.0])[action], True)


@pytest.mark.parametrize(
    ("env", "planner", "learner", "score"),
    [pytest.param(Cliff, "mppi", "actor_critic", 0, marks=pytest.mark.thorough), (Trap, "mcts", "dqn", 1)],
)
def test_a_planner_finds_the_best_action_beside_a_nan(env, planner, learner, score):
    config = tiny("perfect", {"name": env}, agent={"planner": {"kind": planner}, "learner": {"kind": learner}})
    config["agent"]["learner"] |= {"temperature": 100} if learner == "dqn" else {}  # or an untrained Q's prior decides
    config["num_seeds"], scores = 24, []  # some of which overrate every action
    with pytest.raises(ZeroDivisionError):
        worldmodel.train(config, on_eval=lambda _, metrics, __: 1 / len(scores.extend(metrics["score"]) or ""))
    np.testing.assert_allclose(scores, score, atol=0.1)


def test_a_bernoulli_loss_is_refused_outside_0_to_1_and_has_a_lower_bound():
    for env in ("probes:Counter", "gymnasium/CartPole-v1"):
        with pytest.raises(InputError, match="bernoulli needs observations between 0 and 1, but random play"):
            Experiment(tiny("observation", {"name": env}, agent__model__obs_loss="bernoulli")).try_environments()
    assert Experiment(tiny("categorical", {"name": "gymnax/Catch-bsuite"}, agent__model__obs_loss="bernoulli")).runs
    np.savez("data.npz", **line_data() | {"actions": np.arange(40) % 2})
    offline = tiny("categorical", agent__model__obs_loss="bernoulli", dataset={"path": "data.npz"}, offline_updates=1)
    with pytest.raises(InputError, match="but the dataset has some"):
        Experiment(offline | {"env": None, "steps": 0})
    assert bernoulli_nll(jnp.array([50.0, -50]), jnp.array([3.0, -3])).min() >= 0


class Echo(Dial):
    observation_space = action_space = Box(1, 2, (1,))

    def reset(self, key):
        return (), jnp.ones(1)

    def step(self, key, state, action):
        return Step((), action, 0.0, True)


class PythonEcho(Shift):
    observation_space = action_space = gymnasium.spaces.Box(1, 2, (1,))

    def step(self, action):
        return action, 0.0, True, False, {}


@pytest.mark.parametrize("env", [Echo, PythonEcho])
def test_a_sticky_action_starts_within_the_bounds(env):
    rows = play(build_task(EnvOptions(name=env, sticky_actions=0.5)), 30, np.full((30, 1), 1.5))
    assert set(rows.next_obs.ravel()) == {1, 1.5}


@pytest.mark.parametrize("freeze", [False, True])
def test_the_first_change_of_a_constant_entry_keeps_its_size(freeze):
    normaliser = Normaliser(SimpleNamespace(normalize_states=True), Task(Shaped()))
    obs = np.column_stack([np.zeros(70), np.full(70, 123.456), np.arange(70) % 2 * 1e-5]).astype(np.float32)
    state = normaliser.on_rows(AgentState(normaliser.init(), {}, None), SimpleNamespace(obs=jnp.array(obs)), freeze)
    scaled = normaliser(state.params, jnp.array([[1, 124.456, 1e-5]]))
    np.testing.assert_allclose(scaled[0], [1, 1, 5e-6 / (5e-6 + 1e-3 * freeze)], rtol=1e-4)


class Shaped(Dial):
    observation_space = Box(0, 1, (3,))

    def reset(self, key):
        return (), jnp.zeros(3)


@pytest.mark.parametrize(
    ("folder", "limit", "usage", "prefix"),
    [
        ("job", "memory.max", "memory.current", ""),
        ("memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_free_memory_counts_the_groups_other_processes_but_not_its_cached_files(folder, limit, usage, prefix):
    group = Path("cgroup", folder)
    group.mkdir(parents=True)
    (group / limit).write_text("10000\n")
    (group / usage).write_text("9000\n")
    (group / "memory.stat").write_text(f"anon 6000\n{prefix}active_file 1000\n{prefix}inactive_file 2000\n")
    Path("membership").write_text("0::/job/step\n")
    assert host_memory._cgroup_headroom(Path("cgroup"), Path("membership")) == [4000]


@pytest.mark.parametrize("text", ["", " \n", "\ufeff", "// to do\n", "{}"])
def test_an_empty_config_is_called_empty(text):
    Path("a.json").write_text(text)
    with pytest.raises(InputError, match=r"^a\.json is empty"):
        make_plan("a.json")


def test_every_rebrac_preset_for_d4rl_has_reference_scores():
    scores = {
        name: own["eval"].get("reference_scores")
        for name, own in presets().items()
        if name.count("-") > 1 and name.startswith("rebrac")
    }
    assert len(scores) == 39 and all(scores.values())
    assert scores["rebrac-maze2d-large"] == [6.7, 273.99]


def test_an_adroit_preset_says_that_its_task_is_not_d4rls():
    pytest.importorskip("gymnasium_robotics")
    worldmodel.collect(tiny_soft("td3", {"name": "gymnasium/AdroitHandPen-v1"}), 5, "data.npz", random=True)
    with pytest.warns(UserWarning, match="is not D4RL's pen task: it lasts 200 steps"):
        Experiment("rebrac-pen-human", {"dataset.path": "data.npz"})
