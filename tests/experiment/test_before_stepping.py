"""A Python environment may be a machine, so whatever can be refused is, before it is reset or stepped."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import saved, tiny

import worldmodel
from worldmodel import InputError
from worldmodel.experiment.experiment import Experiment
from worldmodel.results.folder import RunFolder

MOVES = []


class Machine(gymnasium.Env):
    observation_space = spaces.Dict([("flow", spaces.Box(0, 9, ())), ("level", spaces.Box(0, 9, ()))])
    action_space, mask = spaces.Discrete(2), (0, 1)

    def reset(self, seed=None, options=None):
        MOVES.append("reset")
        return self.shown(), {"action_mask": np.array(self.mask, bool)}

    def step(self, action):
        MOVES.append(action)
        return self.shown(), 0.0, False, len(MOVES) % 3 == 0, {"action_mask": np.array(self.mask, bool)}

    def shown(self):
        return {"flow": 1, "level": 2}


CONFIG = tiny("observation", {"name": Machine}, steps=20, num_seeds=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    worldmodel.train(CONFIG, folder, progress=False)
    assert set(MOVES) == {"reset", 1}, "its mask was found all the same"
    return folder


@pytest.fixture
def unmoved(run):
    MOVES.clear()
    yield
    assert not MOVES


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exists"),
        ({"resume": True, "seed": 5}, "cannot resume"),
        ({"overwrite": True, "overrides": {"agent.learner.lr": -1}}, "lr"),
        ({"overwrite": True, "overrides": {"agent.learner": {"kind": "sac"}}}, "continuous"),
        ({"overwrite": True, "overrides": {"agent": {"kind": "auto", "model": {"latents": 1}}}}, "latents"),
        ({"overwrite": True, "overrides": {"loop.buffer_size": 2**31 - 1, "steps": 2**31 - 1}}, "memory"),
        ({"overwrite": True, "overrides": {"init_from.run": "nowhere"}}, "nowhere"),
        ({"overwrite": True, "only": [7]}, "--only"),
    ],
)
def test_training_is_refused_first(run, unmoved, arguments, message):
    with pytest.raises(InputError, match=message):
        worldmodel.train(CONFIG, run, **arguments)


def test_so_is_a_folder_that_another_process_writes(run, unmoved):
    with RunFolder(run).locked(), pytest.raises(InputError):
        worldmodel.train(CONFIG, run, overwrite=True)


def test_a_dry_run_and_a_finished_one_move_nothing(run, unmoved, cli, monkeypatch):
    monkeypatch.setattr("probes.Machine", Machine, raising=False)
    status, _, said = cli("train", saved({"env": {"name": "probes:Machine"}}), "--dry-run")
    assert (status, "spaces alone" in said) == (0, True)
    assert worldmodel.train(CONFIG, run, resume=True)["meta"]["finished"]


def test_nor_does_loading_a_run_or_refusing_to_play_it(run, unmoved):
    policy, given = worldmodel.load_policy(run, env=Machine), {"env.name": Machine}
    assert [policy({"flow": 1, "level": 2}, action_mask=mask) for mask in np.eye(2)] == [0, 1]
    with pytest.raises(InputError, match="action_mask="):
        policy({"flow": 1, "level": 2})
    worldmodel.load_model(run, env=Machine)
    for refused in (
        lambda: worldmodel.evaluate_run(run, overrides=given | {"agent.learner.lr": 1}),
        lambda: worldmodel.dream_run(run, overrides=given, actions="7"),
        lambda: worldmodel.collect(run, 10**15, overrides=given),
        lambda: worldmodel.collect(CONFIG, 5),
    ):
        with pytest.raises(InputError):
            refused()


def test_nor_does_giving_the_machine_to_a_policy_that_learned_from_its_log():
    worldmodel.collect(CONFIG, 20, "log.npz", random=True)
    offline = {"env": None, "dataset": {"path": "log.npz"}, "steps": 0, "offline_updates": 2}
    worldmodel.train(tiny(num_seeds=1) | offline, "run", progress=False)
    MOVES.clear()
    assert worldmodel.load_policy("run", env=Machine)({"flow": 1, "level": 2}, action_mask=[1, 0]) == 0
    assert not MOVES


def test_another_environment_must_have_the_order_and_the_stack_that_were_learned(run, unmoved):
    class Backwards(Machine):
        observation_space = spaces.Dict(list(Machine.observation_space.items())[::-1])

    with pytest.raises(InputError, match="have the order level, flow"):
        worldmodel.load_policy(run, env=Backwards)
    with pytest.raises(InputError, match="stacks 2 frames, but the agent learned on 1"):
        worldmodel.load_policy(run, env=Machine, overrides={"env.frame_stack": 2})


def test_a_mask_that_cannot_be_read_is_refused():
    with pytest.raises(InputError, match="3 flags, where its actions need 2"):
        worldmodel.train(CONFIG, "run", env=type("Miscounting", (Machine,), {"mask": (1, 1, 0)}))
    assert not Path("run/config.json").exists()


@pytest.mark.parametrize(("value", "option", "model"), [(1, {}, "grid"), (0.5, {"members": 2}, "ensemble")])
def test_what_auto_guessed_from_the_spaces_is_put_right(value, option, model):
    class Board(Machine):
        observation_space = spaces.Box(0, 1, (3, 3))

        def shown(self):
            return np.full((3, 3), value)

    for options in ({}, option):
        MOVES.clear()
        experiment = Experiment({"env": {"name": Board}, "agent": {"model": options}})
        assert not MOVES
        experiment.try_environments()
        assert experiment.plan.resolved["agent"]["model"]["kind"] == model
