"""Runs that earlier releases stored. Each archive has one that was stopped at 40 steps, and the same one finished."""

import json
import zipfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import made_up_results, stopping_at, timeless

import worldmodel
from worldmodel import InputError
from worldmodel.config import trees
from worldmodel.config.loading.plan import make_plan
from worldmodel.migrations.spaces import FIRST_SPACES
from worldmodel.migrations.stored import defaults_to_keep, migrated_run
from worldmodel.results.loading import load_params
from worldmodel.results.merging import merge_results

pytestmark = pytest.mark.threefry
OTHER_DRAWS = ("grid-dqn", "sac-hindsight")  # they now draw other random numbers, and so end elsewhere
OTHER_LOSS = "ensemble-sac"  # its deviations' loss is now weighted, so the members end elsewhere


@pytest.mark.parametrize("archive", sorted(Path(__file__).parent.glob("stored/*.zip")), ids=lambda path: path.stem)
def test_a_stored_run_opens_and_resumes_to_the_same_end(archive):
    with zipfile.ZipFile(archive) as files:
        files.extractall()
    policy = worldmodel.load_policy("whole", overrides={"agent.planner": None} if "mcts" in archive.stem else {})
    assert policy(np.zeros(policy.setup.task.obs_spec.shape)).shape == getattr(
        policy.setup.task.action_space, "shape", ()
    )

    assert worldmodel.train("whole/config.json", "whole", resume=True)["meta"]["finished"]

    evaluated = []
    resumed = worldmodel.train(
        "stopped/config.json", "stopped", resume=True, on_eval=lambda at, *_: evaluated.append(at)
    )
    assert evaluated == [60]
    if archive.stem in OTHER_DRAWS:
        assert [run["status"] for run in resumed["runs"]] == ["ok"] * len(resumed["runs"])
        return
    expected = trees.without(timeless(worldmodel.load("whole")), "trusted_share")  # it was 0 or 1
    params, rtol, atol = [load_params(Path(folder, "params.pkl")) for folder in ("stopped", "whole")], 1e-4, 1e-5
    if archive.stem == OTHER_LOSS:
        expected, rtol, atol = trees.without(expected, "model_loss", "obs_loss", "model_grad_norm"), 1e-2, 2e-4
        params = [[run | {"model": trees.without(run["model"], "members")} for run in each] for each in params]
    for name, values in expected.items():
        np.testing.assert_allclose(resumed["metrics"][name], values, rtol=rtol, atol=atol, err_msg=name)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=atol), *params)

    resumed["runs"] = [run | {"seed": 1} for run in resumed["runs"]]
    assert len(merge_results([("old", worldmodel.load("whole")), ("new", resumed)])[0]["runs"]) == 2 * len(
        resumed["runs"]
    )


def assert_acts_as_it_did(run, overrides=None, start=0):
    policy, acted = worldmodel.load_policy(run, trust_code=True, overrides=overrides), np.load("acted.npz")
    masks = {"action_mask": np.ones((8, 3), bool)} if policy.setup.task.masks else {}
    actions = [policy(row, jax.random.key(0), **masks) for row in acted["observations"]]
    np.testing.assert_allclose(actions, acted["actions"] + start, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "archive",
    [x for release in ("c4e747d", "afe109f") for x in sorted(Path(__file__).parent.glob(f"stored/{release}/*.zip"))],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_a_releases_run_acts_as_it_did_and_trains_on(archive):
    with zipfile.ZipFile(archive) as files:
        files.extractall()
    start = 5 * archive.match("c4e747d/masks.zip")  # that release's policies counted from 0, whatever the space
    assert_acts_as_it_did("stopped", {"agent.planner": None} if "mcts" in archive.stem else {}, start)
    before, evaluated = worldmodel.load("stopped"), []
    resumed = worldmodel.train(
        "stopped/config.json", "stopped", resume=True, on_eval=lambda at, *_: evaluated.append(at)
    )
    assert (evaluated, resumed["meta"]["finished"], resumed["runs"][0]["status"]) == ([60], True, "ok")
    np.testing.assert_array_equal(resumed["metrics"]["score"][:-1], before["metrics"]["score"])
    again = worldmodel.load_policy(
        "stopped", trust_code=True, overrides={"agent.planner": None} if "mcts" in archive.stem else {}
    )
    assert again.setup.config.migrated == before["config"].get("migrated")
    assert worldmodel.train("stopped/config.json", "stopped", resume=True)["meta"]["finished"]


def test_a_run_of_the_first_release_keeps_its_defaults_and_merges_only_with_its_like():
    with zipfile.ZipFile(Path(__file__).parent / "stored" / "latent-dqn.zip") as files:
        files.extractall()
    config = json.loads(Path("stopped/config.json").read_text())
    worldmodel.train(config, "stopped", seed=1, overwrite=True, on_eval=stopping_at(20))  # and left unfinished
    resumed = worldmodel.train(config, "stopped", resume=True, progress=False)
    assert (resumed["config"]["agent"]["model"]["terminal_mask"], resumed["format"]) == ("kl", 2)
    with pytest.raises(InputError, match="terminal_mask was 'kl' and is now 'reconstruction'"):
        worldmodel.train(config, "whole", resume=True, overrides={"agent.model.terminal_mask": "reconstruction"})

    worldmodel.train(config, "new", seed=1, progress=False)
    with pytest.raises(InputError, match=r"different configs: agent\.model\.terminal_mask$"):
        worldmodel.merge(["whole", "new"])
    worldmodel.train(config, "new", seed=1, overwrite=True, overrides={"agent.model.terminal_mask": "kl"})
    assert len(worldmodel.merge(["whole", "new"], "both")["runs"]) == 2 * len(resumed["runs"])
    assert "Options that differ" not in worldmodel.report(["whole", "new"])

    unlimited = {"env": {"name": "probes:Shift"}, "agent": {"kind": "model_based"}}
    defaults = defaults_to_keep(migrated_run({"format": 1, "config": unlimited, "meta": {}}))
    assert make_plan(unlimited, defaults=defaults).points[0].config.eval.step_cap == 100


def test_a_run_of_the_first_release_goes_on_from_its_checkpoints_alone():
    with zipfile.ZipFile(Path(__file__).parent / "stored" / "latent-dqn.zip") as files:
        files.extractall()
    Path("stopped/results.pkl").unlink()
    config = worldmodel.train("stopped/config.json", "stopped", resume=True, progress=False)["config"]
    assert (config["agent"]["model"]["terminal_mask"], config["agent"]["model"]["normalize_data"]) == ("kl", False)


def test_legacy_spaces_is_migrated_in_a_stored_config_and_refused_in_any_other():
    with zipfile.ZipFile(Path(__file__).parent / "stored" / "afe109f" / "masks.zip") as files:
        files.extractall()
    stored = json.loads(Path("stopped/config.json").read_text())
    assert (stored["legacy_spaces"], make_plan(stored).resolved["migrated"]) == (False, None)
    assert make_plan(stored | {"legacy_spaces": True}).resolved["migrated"] == FIRST_SPACES
    assert make_plan(stored | {"legacy_spaces": True, "env": {"name": "OpenGrid"}}).resolved["migrated"] is None
    for config, overrides in (
        ({"extends": "quickstart", "legacy_spaces": True}, {}),
        (stored, {"legacy_spaces": False}),
    ):
        with pytest.raises(InputError, match="legacy_spaces: is no longer an option"):
            make_plan(config, overrides)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_run_of_auto_loses_the_option_that_switched_its_model_off():
    with zipfile.ZipFile(Path(__file__).parent / "stored" / "afe109f" / "suites" / "auto.zip") as files:
        files.extractall()
    assert_acts_as_it_did("stopped")
    points = [f"formerly max_usual_disagreement={x}" for x in (0.05, None)]
    # As it was begun, so `auto` must keep the choice that it made then.
    network = {"hidden_layers": 1, "hidden_units": 4}
    config = {"suite": "quick", "tasks": "Pendulum-v1", "sweep": {"migrated": points}, "steps": 60, "num_seeds": 1}
    config["agent"] = {"model": {"head_units": 4, "network": network}, "learner": {"network": network}}
    config |= {"loop": {"learning_starts": 10, "buffer_size": 20}, "checkpoint": {"keep": 1}}
    config["eval"] = {"every": 20, "episodes": 2, "max_steps": 5, "model_errors": False}
    resumed = worldmodel.train(config, "stopped", resume=True, progress=False)
    assert [(run["sweep"], run["status"]) for run in resumed["runs"]] == [({"migrated": x}, "ok") for x in points]
    assert not resumed["config"]["agent"]["learner"]["through_model"]
    with pytest.raises(InputError, match="max_usual_disagreement: is no longer an option"):
        make_plan({"extends": "quickstart", "agent": {"model": {"max_usual_disagreement": 0.1}}})


def test_a_stored_run_of_playgrounds_control_suite_keeps_its_own_references():
    report = {"suite": "control", "task": "BallInCup"}
    stored = make_plan(
        {"suite": "playground", "tasks": "BallInCup", "agent": {"kind": "sac"}, "report": report}
    ).resolved
    migrated = migrated_run({"format": 1, "config": stored | {"legacy_spaces": False}, "meta": {"edition": 2}})
    assert "The playground suite" in worldmodel.report(made_up_results(migrated["config"], lambda _, x: x))


def test_a_config_that_names_no_removed_option_is_left_to_the_parser():
    config = {"extends": "quickstart", "checkpoint": {}, "log": {}, "variants": ["a"]}
    with pytest.raises(InputError, match="variants"):
        make_plan(config)


def test_the_first_releases_defaults_are_written_into_a_sweep_and_a_papers_file():
    with zipfile.ZipFile(Path(__file__).parent / "stored" / "latent-dqn.zip") as files:
        files.extractall()
    worldmodel.export("whole", "again.out", "paper")
    assert worldmodel.load("again.out")["config"]["agent"]["model"]["terminal_mask"] == "kl"

    sweep = {"agent.model.kind": ["replay", "latent"]}
    config = {"env": {"name": "OpenGrid"}, "agent": {"kind": "model_based"}, "sweep": sweep}
    points = make_plan(migrated_run({"format": 1, "config": config, "meta": {}})["config"]).points
    assert [getattr(x.config.agent.model, "terminal_mask", None) for x in points] == [None, "kl"]


@pytest.mark.parametrize("folder", ["logs", "afe109f/logs"])
def test_a_stored_fit_forecasts_as_it_did(folder):
    with zipfile.ZipFile(Path(__file__).parent / "stored" / folder / "fitted.zip") as files:
        files.extractall()
    if Path("policy").exists():
        assert_acts_as_it_did("policy")
    worldmodel.forecast("fitted", "plan.csv", "again.csv")
    pd.testing.assert_frame_equal(pd.read_csv("again.csv"), pd.read_csv("forecast.csv"), atol=1e-3)
