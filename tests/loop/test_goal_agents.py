"""SAC with hindsight and CRL in one experiment, through every command."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_trees, timeless, tiny_soft
from PIL import Image

import worldmodel

VARIANTS = {
    "her": {"agent": tiny_soft("sac", agent__her={})["agent"], "sweep": {"agent.her.fraction": [0, 0.8]}},
    "crl": {"agent": tiny_soft("crl")["agent"], "sweep": {"agent.gamma": [0.5, 0.9]}},
}
CONFIG = tiny_soft("sac", loop__num_envs=2, checkpoint={"every": 34}) | {"agent": {}, "variants": VARIANTS}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("goals")
    worldmodel.train(CONFIG, folder, progress=False)
    return folder


@pytest.mark.thorough
def test_seeds_and_sweeps_need_one_compilation_for_each_agent_and_log_only_their_own(run):
    results = worldmodel.load(run)
    metrics = results["metrics"]
    assert (results["meta"]["compilations"], len(np.unique(metrics["critic_loss"][-1]))) == (2, 8)
    assert np.isnan(metrics["categorical_accuracy"][-1]).tolist() == [True] * 4 + [False] * 4
    assert metrics["replay_rows"][:, 0].tolist() == [0, 20, 40, 40]


def test_resuming_is_exact(run):
    shutil.copytree(run, "run", ignore=shutil.ignore_patterns("30", "*.pkl"))
    assert [path.name for path in Path("run/checkpoints").glob("*/*")] == ["17", "17"]
    resumed = worldmodel.train("run/config.json", "run", resume=True, progress=False)
    assert_same_trees(timeless(resumed), timeless(worldmodel.load(run)))
    assert Path("run/params.pkl").read_bytes() == (run / "params.pkl").read_bytes()


def test_eval_plot_and_report(run, cli):
    status, out, _ = cli("eval", run, "--run", 5, "--json", "--video", "play.gif")
    assert (status, {"score", "time_near_goal", "final_distance"} < set(json.loads(out))) == (0, True)
    with Image.open("play.gif") as gif:
        assert gif.size == (256, 256)
    assert cli("plot", run, "-o", "distance.png", "--metric", "final_distance")[0] == 0
    status, out, _ = cli("report", run, "-o", "report.html")
    assert (status, "her" in out, "crl" in out) == (0, True, True)
    assert cli("dream", run, "-o", "dream")[0] == 2


def test_a_stored_run_imports_its_physics_only_when_trusted(run):
    overrides = {"env": {"name": "gymnax/Pendulum-v1", "randomize": "anyone:draw"}}
    with pytest.raises(worldmodel.InputError, match="would import anyone:draw"):
        worldmodel.evaluate_run(run, overrides=overrides)
