import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from helpers import assert_same_trees, tiny
from PIL import Image
from probes import Corridor
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import worldmodel
from worldmodel import InputError
from worldmodel.config.options.schema import LogOptions
from worldmodel.experiment.observers import make_sinks
from worldmodel.results.folder import RunFolder

CORRIDOR = tiny(env={"name": "probes:Corridor"}, steps=400, agent__learner={"lr": 0.01, "temperature": 1})
ROOMS = np.eye(3, dtype=bool)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    extras = {"eval.every": 100, "eval.keep_params": True, "eval.video_every": 250, "log.tensorboard": True}
    worldmodel.train(CORRIDOR, folder, overrides=extras, progress=False)
    return folder


def test_a_stored_run_imports_its_environment_only_when_trusted(run, cli):
    for command in (["eval", run], ["collect", run, "--steps", 5, "-o", "d.npz"]):
        status, _, error = cli(*command)
        assert (status, "--trust-code" in error) == (2, True)
    assert worldmodel.load_policy(run, env=Corridor())(ROOMS[1]) == 1


def test_a_loaded_policy_acts_alone_in_batches_and_under_jit(run):
    policy = worldmodel.load_policy(run, 1, trust_code=True)
    assert policy(ROOMS[[1, 1]]).tolist() == [1, 1]
    assert jax.jit(policy)(ROOMS[1], jax.random.key(0)) == 1
    assert policy(ROOMS[[1] * 2000], explore=True).mean() == pytest.approx(0.731, abs=0.04)
    with pytest.raises(InputError, match=r"shape \(3,\)"):
        policy(np.zeros(4))


def test_snapshots_and_videos_are_kept_during_training(run):
    last, early = (worldmodel.load_policy(run, 1, at=steps, trust_code=True).params for steps in (400, 0))
    assert_same_trees(last, worldmodel.load_policy(run, 1, trust_code=True).params)
    assert not early["learner"]["q"]["linear"]["b"].any()
    assert sorted(str(path.relative_to(run)) for path in run.rglob("*.gif")) == [
        "videos/run-0/0.gif",
        "videos/run-0/300.gif",
    ]


def test_eval(run, cli):
    status, output, _ = cli("eval", run, "--trust-code", "--json", "--episodes", 3, "--video", "v.gif")
    assert (status, json.loads(output)) == (
        0,
        {"run": [0, 1], "episodes": [3, 3], "episode_length": [2, 2], "return_std": [0, 0], "score": [1, 1]}
        | {"cut_episodes": [0, 0]},
    )
    with Image.open("v.gif") as video:
        assert video.n_frames == 3
    assert cli("eval", run, "--trust-code", "--run", 1, "--set", "env.max_episode_steps=1")[1].startswith(
        "run 1: score 0 "
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--run", 2], "numbered 0 to 1"),
        (["--at", 5], "no snapshot at 5"),
        (["--video", "v.mp4"], "must end in .gif"),
        (["--set", "env.name=PanFlute"], "do not fit"),
        (["--episodes", 0], "eval.episodes"),
    ],
)
def test_bad_eval_flags(run, cli, flags, message):
    status, _, error = cli("eval", run, "--trust-code", *flags)
    assert (status, message in error) == (2, True), error


def test_collect_from_a_run(run, cli):
    assert cli("collect", run, "--steps", 1001, "-o", "d.npz", "--trust-code")[0] == 0
    with np.load("d.npz", allow_pickle=False) as data:
        assert set(data) == {"observations", "actions", "rewards", "next_observations", "terminals", "timeouts"}
        assert data["rewards"].tolist() == data["terminals"].tolist() == [0, 1] * 500 + [0]
        assert data["next_observations"].argmax(1).tolist() == [1, 2] * 500 + [1]
    assert worldmodel.collect(run, 1000, random=True, trust_code=True)["rewards"].mean() == pytest.approx(
        0.25, abs=0.05
    )


def test_tensorboard_reads_the_events(run):
    events = EventAccumulator(str(run / "tensorboard" / "run-1")).Reload()
    losses = worldmodel.load(run)["metrics"]["q_loss"][1:, 1]
    assert [(event.step, event.value) for event in events.Scalars("q_loss")] == list(
        zip((100, 200, 300, 400), losses, strict=True)
    )


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_tensorboard_outlasts_a_deleted_folder_and_warns_once_of_a_full_disk():
    folder = RunFolder("run")
    (sink,) = make_sinks(Mock(log=LogOptions(tensorboard=True)), folder, Mock())
    evaluation = Mock(run_ids=[0], position=5, metrics={"score": np.array([2.0])})
    sink.evaluated(evaluation)
    shutil.rmtree(folder.path)
    sink.evaluated(evaluation)
    sink.evaluated(evaluation)
    (file,) = folder.entries("tensorboard")
    assert [(x.step, x.value) for x in EventAccumulator(str(file)).Reload().Scalars("score")] == [(5, 2.0)] * 2
    file.unlink()
    file.symlink_to("/dev/full")
    with pytest.warns(UserWarning, match="TensorBoard failed.*No space left") as caught:
        for _ in range(20):
            sink.evaluated(evaluation)
    assert len(caught) == 1


def test_weights_and_biases_offline():
    worldmodel.train(CORRIDOR, "run", overrides={"log.wandb": {"project": "tests"}}, progress=False)
    (log,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert b"run-1/q_loss" in log.read_bytes()


def test_a_failing_sink_does_not_stop_training(monkeypatch):
    def fail(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr("wandb.init", fail)
    with pytest.warns(UserWarning, match="Weights & Biases failed.*no network") as caught:
        results = worldmodel.train(CORRIDOR, "run", overrides={"log.wandb": {}}, progress=False)
    assert results["meta"]["finished"]
    assert sum("no network" in str(warning.message) for warning in caught) == 1


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(InputError, match="`wandb` extra"):
        worldmodel.api.training.train(CORRIDOR, "run", overrides={"log.wandb": {}})


def test_on_eval_sees_each_evaluation_and_nothing_is_written_without_an_output():
    seen = []
    results = worldmodel.train(CORRIDOR, env=Corridor(), on_eval=lambda *args: seen.append(args), progress=False)
    assert [steps for steps, *_ in seen] == results["metrics"]["steps"][:, 0].tolist()
    np.testing.assert_array_equal([metrics["score"] for _, metrics, _ in seen], results["metrics"]["score"])
    assert not seen[0][2].params["learner"]["q"]["linear"]["b"].any(), "an early policy is not changed by training"
    assert results["config"]["env"]["name"] == "<object> Corridor"
    assert not list(Path().iterdir())


def test_a_run_can_be_read_while_it_trains(monkeypatch):
    monkeypatch.setattr("worldmodel.experiment.output.CHEAP_SECONDS", 1e9)
    seen = []

    def read(steps, *_):
        results = worldmodel.load("run")
        seen.append((results["metrics"]["steps"][-1, 0], results["meta"]["finished"]))

    worldmodel.train(CORRIDOR, "run", overrides={"eval.every": 200}, on_eval=read, progress=False)
    assert seen == [(0, False), (200, False), (400, False)]
