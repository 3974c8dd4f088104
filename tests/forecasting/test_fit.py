"""From a log to a model, its forecasts, and a policy."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import NETWORK, RSSM, assert_same_trees, snapshot, trivial

import worldmodel
from environments import Box, Step
from worldmodel import InputError, extend
from worldmodel.api import fitting
from worldmodel.api.training import train_side_by_side
from worldmodel.config.options.replay import parse_dataset
from worldmodel.datasets.spaces import inferred_spaces
from worldmodel.experiment.experiment import Experiment
from worldmodel.replay.offline import OutsideFolds, left_out
from worldmodel.replay.ring import Transition
from worldmodel.results.folder import RunFolder
from worldmodel.results.loading import load_params
from worldmodel.trained.forecasting.held_out import held_out_rows, read_to_test
from worldmodel.trained.forecasting.scores import _verdicts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
COLUMNS = {"observations": ["level"], "actions": ["pump"], "episode": "day"}
BRIEFLY = {"offline_updates": 20, "agent.check_every": 10, "agent.batch_size": 20, "agent.window_length": 8}
BRIEFLY |= {"agent.model.history": 4, "agent.check_steps": 10}


def tank(days=8, noise=2.0):
    """In raw units. The pump acts two rows late, so a row is not the whole state."""
    random, rows = np.random.default_rng(0), []
    for day in range(days):
        pumps, level = random.uniform(10, 90, 100), 2000 + 10 * random.normal()
        for step, pump in enumerate(pumps):
            rows.append({"day": day, "note": "=1+1", "level": level, "pump": pump})
            level += 0.2 * (1750 - level) + pumps[max(step - 2, 0)] + noise * random.normal()
    return pd.DataFrame(rows)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    tank().to_csv(folder / "log.csv", index=False)
    summary = worldmodel.fit(
        folder / "log.csv", folder / "run", **COLUMNS, horizon=10, overrides=BRIEFLY, progress=False
    )
    return folder / "run", summary


def test_it_finds_the_delay_and_its_intervals_hold(fitted):
    run, summary = fitted
    best = 2 * np.sqrt(np.mean(np.cumsum(0.64 ** np.arange(10))))  # the noise alone
    assert summary["rmse"]["level"] == pytest.approx(best, rel=0.2) and summary["repeat_rmse"]["level"] > 10 * best
    assert summary["linear_rmse"]["level"] == pytest.approx(best, rel=0.2) and 0.8 < summary["coverage"]["level"] < 0.99
    assert "For level, the model is no better than a linear model." in (run / "fitted.html").read_text()


def test_a_later_launch_fits_the_same_model_with_stored_programs(monkeypatch):
    """It needs new processes: in this one, tracing has long since set up the libraries that programs call."""
    monkeypatch.setenv("WORLDMODEL_CACHE", str(Path("cache").absolute()))
    tank().to_csv("log.csv", index=False)
    code = f"import sys, worldmodel; worldmodel.fit('log.csv', sys.argv[1], **{COLUMNS}, overrides={BRIEFLY})"
    stored = []
    for launch in ("first", "later"):
        subprocess.run([sys.executable, "-c", code, launch], check=True)
        stored.append({entry: entry.stat().st_ino for entry in Path("cache").glob("*/programs/*")})
    assert stored[0] and stored[0] == stored[1]
    assert_same_trees(*(load_params(Path(launch, "params.pkl")) for launch in ("first", "later")))


def test_held_out_rows_reach_the_model_for_use_but_not_the_tested_one(fitted):
    spoiled = tank()
    spoiled.loc[600:, ["level", "pump"]] *= -3
    summary = worldmodel.fit(spoiled, "run", **COLUMNS, horizon=10, overrides=BRIEFLY, progress=False)
    assert_same_trees(*(load_params(Path(run, "tested-model/params.pkl")) for run in ("run", fitted[0])))
    first, second = (json.loads(Path(run, "tested-model/fitted.json").read_text()) for run in ("run", fitted[0]))
    assert (first["widths"], first["linear"]) == (second["widths"], second["linear"])
    for_use = load_params(Path("run/params.pkl"))[0]["model"]["statistics"]["history"]
    assert for_use["obs_mean"] == pytest.approx(spoiled.level.mean(), 0.01)
    assert summary["rmse"]["level"] > 100 * fitted[1]["rmse"]["level"]


@pytest.mark.parametrize("rows", [60, 333, 1023, 5000])
def test_no_member_learns_from_the_fold_that_checks_it(rows):
    numbers = np.arange(rows)[:, None]
    ring = jax.device_put(Transition(numbers, numbers, numbers, numbers, numbers < 0, numbers < 0, None))
    drawn, folds = OutsideFolds(5000, 20, 5, 4)(jax.random.key(0), ring, None).reward.reshape(5, -1), left_out(5, rows)
    assert (folds.sum(axis=0) == 1).all()
    assert not any(fold[own].any() for fold, own in zip(folds, drawn, strict=True)) and len(np.unique(drawn)) == rows


def next_days():
    table = tank(days=2)
    table.loc[(table.index % 100) >= 90, "level"] = np.nan
    return table


def test_a_forecast_fills_the_empty_cells_and_leaves_the_rest(fitted, cli):
    next_days().to_csv("next.csv", index=False, sep=";", decimal=",")
    assert cli("forecast", str(fitted[0]), "next.csv", "-o", "out.csv")[0] == 0
    out, truth, empty = pd.read_csv("out.csv"), tank(days=2), next_days().level.isna()
    assert list(out) == [*truth, "level_low", "level_high"] and set(out.note) == {"'=1+1"}
    np.testing.assert_allclose(out.level[~empty], truth.level[~empty])
    np.testing.assert_allclose(out.level[empty], truth.level[empty], atol=10)
    assert (out.level_low < out.level).equals(empty) and (out.level_high > out.level).equals(empty)
    np.testing.assert_allclose(worldmodel.forecast(fitted[0], next_days()).level, out.level)
    with pytest.raises(InputError, match="row 95 has no value for pump"):
        worldmodel.forecast(fitted[0], next_days().assign(pump=lambda x: x.pump.where(x.index != 95)))
    with pytest.raises(InputError, match="nothing to forecast"):
        worldmodel.forecast(fitted[0], truth)


FORECAST = """
import json, sys, numpy as np, onnxruntime
model, rows = onnxruntime.InferenceSession("model.onnx"), np.loadtxt("rows.txt", np.float32)
memory, found = np.zeros((1, model.get_inputs()[2].shape[1]), np.float32), []
for level, pump in rows:
    given = {"observation": found[-1] if np.isnan(level) else [[level]], "action": [[pump]], "memory": memory}
    level, memory = model.run(["next_observation", "next_memory"], given)
    found.append(level)
assert "jax" not in sys.modules
print(json.dumps(np.ravel(found).tolist()))
"""


@pytest.mark.threefry
def test_the_exported_model_gives_the_same_forecast(fitted):
    worldmodel.export(fitted[0], "model.onnx")
    np.savetxt("rows.txt", next_days()[["level", "pump"]][:100])
    found = json.loads(subprocess.check_output([sys.executable, "-c", FORECAST]))
    np.testing.assert_allclose(found[89:99], worldmodel.forecast(fitted[0], next_days()).level[90:100], rtol=1e-6)
    with pytest.raises(InputError, match="no policy"):
        worldmodel.export(fitted[0], "model.onnx", part="policy")


def test_eval_and_dream_take_a_held_out_file(fitted, cli):
    tank()[600:].to_csv("test.csv", index=False)
    status, printed, _ = cli("eval", str(fitted[0]), "--set", "dataset.path=test.csv", "--json")
    assert (status, json.loads(printed)["rmse"]) == (0, [fitted[1]["rmse"]])
    dream = worldmodel.dream_run(fitted[0], "dream", overrides={"dataset.path": "test.csv"}, horizon=4)["open_loop"]
    assert dream["obs_error"][-1] < dream["repeat_error"][-1] / 10


def test_no_error_is_reported_on_rows_that_the_weights_saw(fitted):
    def errors(table=None):
        return worldmodel.evaluate_run(fitted[0], overrides={} if table is None else {"dataset.path": table})

    assert errors()["rmse"] == errors(tank())["rmse"] == [fitted[1]["rmse"]]
    assert errors(tank(days=10))["rmse"] == errors(tank(days=10)[800:])["rmse"] != errors()["rmse"]
    with pytest.raises(InputError, match="these same rows"):
        errors(tank()[:300])
    with pytest.raises(InputError, match="these same rows"):
        worldmodel.fit(tank(), **COLUMNS, test=tank()[100:300])


def test_rows_that_two_files_share_are_not_both_learned_and_held_out():
    tank()[:700].to_csv("old.csv")
    tank()[600:].to_csv("new.csv", index=False)
    options = parse_dataset({"path": ["old.csv", "new.csv"], "holdout": 0.22, "time": None, **COLUMNS})
    recording = read_to_test(options)
    rows = held_out_rows(recording, options, inferred_spaces(recording)[0])
    np.testing.assert_array_equal(rows.obs[:, 0], np.float32(tank().level[700:799]))


def test_a_file_to_test_on_is_never_learned_from(fitted):
    worldmodel.fit(tank()[:600], "run", **COLUMNS, test=tank()[600:], horizon=10, overrides=BRIEFLY, progress=False)
    assert_same_trees(load_params(Path("run/params.pkl")), load_params(fitted[0] / "tested-model/params.pkl"))


@pytest.mark.parametrize("failure", [KeyboardInterrupt, InputError("the fit diverged")])
def test_a_fit_that_fails_leaves_the_old_model(fitted, failure, monkeypatch, cli):
    shutil.copytree(fitted[0], "run")
    before, log = snapshot("run"), fitted[0].parent / "log.csv"
    monkeypatch.setattr("worldmodel.api.fitting.fit_report", Mock(side_effect=failure))
    with pytest.raises((KeyboardInterrupt, InputError)):
        worldmodel.fit(log, "run", **COLUMNS, horizon=10, overrides=BRIEFLY, overwrite=True, progress=False)
    assert snapshot("run") == before
    status, _, error = cli("fit", log, "--observations", "level", "--actions", "pump", "-o", "run")
    assert (status, "--overwrite" in error, "--resume" in error) == (2, True, False)


@pytest.mark.parametrize(
    ("forecasts", "linear", "verdict"),
    [(20, 2, None), (2, 2, "too few (2)"), (20, 1e9, "explodes"), (20, np.nan, "explodes"), (20, 1, "no better")],
)
def test_the_model_is_called_better_only_where_that_is_shown(forecasts, linear, verdict):
    errors = {"rmse": 1, "repeat_rmse": 5, "linear_rmse": linear}
    sizes = np.random.default_rng(0).uniform(0.5, 1.5, (3, forecasts, 1))
    apart = {name: np.square(error * size) for (name, error), size in zip(errors.items(), sizes, strict=True)}
    found = _verdicts({name: {"x": error} for name, error in errors.items()}, apart)
    assert verdict in found[-1] if verdict else found == []


class Plant:
    observation_space, action_space, time_limit = Box(0, 5000, (1,)), Box(0, 100, (1,)), 5

    def reset(self, key):
        return 0, np.full(1, 2000, np.float32)

    def step(self, key, state, action):
        return Step(*self.reset(key), action[0], False)


def test_a_policy_is_learned_in_the_fitted_model_within_the_logs_bounds(fitted):
    small = {"offline_updates": 40, "agent.horizon": 4, "agent.batch_size": 5, "agent.lr": 0.02}
    worldmodel.train(
        None, "run", model=fitted[0], overrides=small | {"dataset.reward": lambda _, x, __: -x}, progress=False
    )
    before, after = (load_params(Path(run, "params.pkl"))[0]["model"] for run in (fitted[0], "run"))
    assert_same_trees(*((x["members"], x["statistics"]["history"]) for x in (before, after)))
    assert 10 < worldmodel.evaluate_run("run", overrides={"env.name": Plant})["score"][0] / 5 < 30
    with pytest.raises(InputError, match="these same rows"):
        worldmodel.evaluate_run("run", overrides={"dataset.path": tank()})


@pytest.mark.thorough
def test_arrays_get_the_ensemble_with_a_history_and_auto_learns_in_it():
    log = tank(2)
    columns = {"observations": log[["level"]], "actions": log[["pump"]], "rewards": -log.pump}
    np.savez("log.npz", **columns, terminals=np.zeros(200, bool), timeouts=log.index % 100 == 99)
    summary = worldmodel.fit("log.npz", "run", horizon=10, overrides=BRIEFLY, progress=False)
    assert max(summary["rmse"].values()) < max(summary["repeat_rmse"].values()) / 5
    small = {"offline_updates": 2, "agent.learner.network": NETWORK, "agent.rollout_batch_size": 16}
    assert worldmodel.train(model="run", overrides=small, progress=False)["config"]["agent"]["kind"] == "model_based"
    with pytest.raises(InputError, match=r"dataset\.cost: is for `train --model`, in a model"):
        worldmodel.train(model="run", cost=lambda now, after: 0)


@pytest.mark.thorough
def test_another_model_is_fitted_by_the_same_loop():
    changes = {"agent.model": RSSM, "offline_updates": 2, "agent.window_length": 4, "agent.batch_size": 4}
    summary = worldmodel.fit(tank(2), **COLUMNS, horizon=3, overrides=changes, progress=False)
    assert summary["rmse"]["level"] > summary["linear_rmse"]["level"] > 0


class Drifting(extend.TrainedModel):
    """The observation changes by a learned multiple of the action."""

    def init(self, key):
        return {"gain": jnp.zeros((1, 1))}

    def step(self, params, state, action, key):
        return state + action @ params["gain"]

    def outcomes(self, params, states, actions, next_states):
        return jnp.zeros(states.shape[:-1]), jnp.ones(states.shape[:-1])

    def loss(self, params, hyper, rows, key):
        state, following = (self.encode(params, obs, key) for obs in (rows.obs, rows.next_obs))
        return jnp.square(self.step(params, state, rows.action, key) - following).mean(), {}


def test_a_plug_in_needs_no_option_normalize_data():
    assert "normalize_data" not in Drifting.Options.model_fields
    changes = {"agent.model.kind": Drifting, "offline_updates": 2, "agent.window_length": 4, "agent.batch_size": 4}
    summary = worldmodel.fit(tank(2), "run", **COLUMNS, horizon=3, overrides=changes, progress=False)
    assert np.isfinite(summary["rmse"]["level"])
    assert load_params(Path("run/params.pkl"))[0]["model"]["gain"].any()


@pytest.mark.parametrize(
    ("unit", "normalize_data", "warned"), [(1, False, True), (1, True, False), (1000, False, False)]
)
def test_a_model_that_would_learn_in_raw_units_is_warned_of(unit, normalize_data, warned, recwarn):
    tank(1).assign(level=lambda log: log.level / unit).to_csv("log.csv", index=False)
    agent = {"kind": "model_only", "model": {"kind": "observation", "normalize_data": normalize_data}}
    Experiment({"dataset": {"path": "log.csv", **COLUMNS}, "agent": agent, "offline_updates": 1, "steps": 0})
    assert any("set agent.model.normalize_data" in str(each.message) for each in recwarn) == warned


def test_when_one_of_two_trainings_fails_the_other_is_stopped():
    Path("taken").mkdir()
    Path("taken/results.pkl").write_text("")
    endless = trivial(steps=10**9, num_seeds=1, eval={"every": 10**9})
    with pytest.raises(InputError, match="exists"):
        train_side_by_side([(endless, RunFolder("taken")), (endless, RunFolder("other"))], progress=False)
    assert not Path("other/results.pkl").exists() or not worldmodel.load("other")["meta"]["finished"]


@pytest.mark.parametrize(
    ("rows", "observations", "updates"),
    [(3000, 32, 2000), (3000, 64, 1000), (3000, 500, 400), (30_000, 500, 3000), (10**6, 2, 4000)],
)
def test_only_a_short_and_wide_table_gets_fewer_updates(rows, observations, updates):
    assert fitting._updates("state_space", rows, observations) == updates
    assert fitting._updates("ensemble", rows, observations) == max(updates, 2000)
