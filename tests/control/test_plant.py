"""From the log of a linear plant, whose right answers are known, to its controller and its policy."""

import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pandas as pd
import pytest

import worldmodel
from worldmodel import InputError
from worldmodel.planners.closed_loop import Stretch, played
from worldmodel.replay.offline import windows_around
from worldmodel.trained.forecasting.held_out import rows_of_file

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
COLUMNS = {"observations": "heat", "actions": "valve,fan", "inputs": "load,target", "immediate": "load"}
BRIEFLY = {"offline_updates": 5, "agent.check_every": 5, "agent.batch_size": 4, "agent.window_length": 8}
BRIEFLY |= {"agent.model.history": 3, "agent.model.members": 4, "agent.check_steps": 10}
NOISE = 0.02


def play(control, loads, targets, leak=0.0):
    """At rest, heat = 10 + valve / 10 − 2 · fan + load. The valve acts a step late, and the load at once."""
    random, stored, waiting, rows = np.random.default_rng(1), 14.0, 40.0, []
    inputs = pd.DataFrame({"load": loads, "target": targets}, dtype=float)
    for step, now in enumerate(inputs.to_dict("records")):
        reading = {"heat": stored + now["load"] + NOISE * random.normal(), **now}
        rows.append(reading | control(reading, inputs[step + 1 :]))
        stored += 0.4 * (10 + waiting / 10 - 2 * rows[-1]["fan"] - leak - stored)
        waiting = rows[-1]["valve"]
    return pd.DataFrame(rows)


def logged(rows, seed):
    random = np.random.default_rng(seed)
    loads, targets = (np.repeat(random.uniform(*x, rows // 10), 10) for x in ((0, 2), (14, 17)))
    log = play(lambda *_: {"valve": random.uniform(0, 100), "fan": random.integers(2)}, loads, targets)
    return log.assign(time=pd.date_range("2024-03-01", periods=rows, freq="15min"))


def cost(now, after):
    return (after["heat"] - after["target"]) ** 2 + now["fan"]


def mean_cost(log):
    return cost(log[:-1].reset_index(), log[1:].reset_index()).mean()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plant")
    logged(600, 0).to_csv(folder / "log.csv", index=False)
    options = {"test": logged(100, 1), "horizon": 10, "overrides": BRIEFLY, "progress": False}
    assert worldmodel.fit(folder / "log.csv", folder / "run", **COLUMNS, **options)["ignored"] == ["target"]
    return folder / "run"


@pytest.fixture(scope="module")
def shared_controller(run):
    return worldmodel.load_controller(run, cost, limits={"heat": (None, 18)}, max_change={"valve": 30}, horizon=8)


@pytest.fixture
def controller(shared_controller):
    shared_controller.reset()
    return shared_controller


def test_a_forecast_follows_the_plans_inputs(run):
    truth = play(lambda *_: {"valve": 60.0, "fan": 0}, [0] * 15 + [2] * 5, [15] * 20)
    found = worldmodel.forecast(run, truth.assign(heat=truth.heat[:10]))
    np.testing.assert_allclose(found.heat[[14, 15, 19]], [16, 18, 18], atol=0.05)
    other_targets = worldmodel.forecast(run, truth.assign(heat=truth.heat[:10], target=16.5))
    np.testing.assert_allclose(other_targets.heat, found.heat, atol=1e-5)
    with pytest.raises(InputError, match="row 12 has no value for load"):
        worldmodel.forecast(run, truth.assign(heat=truth.heat[:10], load=truth.load.where(truth.index != 12)))
    page = (run / "fitted.html").read_text()
    assert "does not read target" in page and "responses to a step" in page


def test_the_logged_actions_give_the_log_back_in_any_member(controller, run):
    model, params, problem = controller.control[:3]
    rows = rows_of_file(problem.options, model.task.spaces, None)
    log = Stretch.of(model, problem, windows_around(jax.device_put(rows), np.array([0, 5, 300, 590]), 3, 13), 12)
    table = pd.read_csv(run.parent / "log.csv")
    np.testing.assert_allclose(log.inputs[2], table[["load", "target"]][300:313], rtol=1e-6)
    assert log.running.sum(axis=1).tolist() == [12, 12, 12, 9]
    _, own = played(model, params, problem, log, lambda step, *_: (step + 1, log.actions[:, step]), jnp.zeros((), int))
    np.testing.assert_allclose(own.obs[:3], log.obs[:3], atol=1e-4)


def test_it_acts_ahead_of_a_new_target_on_levels_and_by_small_steps(controller):
    log = play(controller, [1] * 40, [14] * 20 + [17] * 20)
    np.testing.assert_allclose([log.valve[8:14].mean(), log.valve[30:].mean()], [30, 60], atol=1)
    assert log.heat[19] > 14.3 and log.heat[20] > 15.7 and set(log.fan) <= {0, 1} and not log.fan[12:].any()
    assert log.valve.diff().abs().max() <= 30 + 1e-4
    assert list(controller.plan) == ["valve", "fan", "load", "target", "heat", "heat_low", "heat_high"]
    assert len(controller.plan) == 8 and controller.plan.valve[0] == log.valve.iloc[-1]


def test_a_limit_holds_for_the_interval_whatever_the_cost_wants(controller):
    with warnings.catch_warnings(action="error"):
        log = play(controller, [1] * 100, [19] * 100)
    assert 17.8 < log.heat[20:].mean() < log.heat.max() <= 18
    assert controller.feasible and controller.plan.heat_high.max() <= 18


def test_where_no_plan_is_feasible_it_does_its_best_and_says_so(controller):
    with pytest.warns(UserWarning, match="no plan keeps heat within limits"):
        log = play(controller, [12] * 12, [25] * 12)
    assert not controller.feasible and log[["valve", "fan"]].iloc[-1].round().tolist() == [0, 1]


def test_it_corrects_a_steady_offset(controller):
    misses = 15 - play(controller, [1] * 400, [15] * 400, leak=1.5).heat
    assert misses[6:12].mean() > 0.3 and abs(misses[-50:].mean()) < 0.03


def test_it_bears_missing_readings_but_not_at_the_first(controller):
    with pytest.raises(InputError, match="first must be whole, and this has no number for heat"):
        controller({"heat": None, "load": 1, "target": 15})
    steps = iter(range(30))

    def forgetful(reading, ahead):
        return controller(reading | ({"heat": np.nan, "load": None} if 10 <= next(steps) < 25 else {}), ahead)

    assert abs(play(forgetful, [1] * 30, [15] * 15 + [16] * 15).heat[20:].mean() - 16) < 0.1


def test_it_goes_on_from_what_was_really_applied(controller):
    reading = pd.Series({"heat": 12.0, "load": 1, "target": 17.5})
    assert controller(reading, applied={"valve": 10, "fan": 0})["valve"] == pytest.approx(40, abs=0.5)
    assert controller(reading, applied={"valve": 0})["valve"] == pytest.approx(30, abs=0.5)


@pytest.mark.parametrize(
    ("reading", "ahead", "cause"),
    [
        ({"heat": 15, "load": 1}, None, "no entry target"),
        ([15, 1, 15], None, "by name"),
        ({"heat": "warm", "load": 1, "target": 15}, None, "heat must hold only numbers"),
        ({"heat": [15, 16], "load": 1, "target": 15}, None, "heat must be one number"),
        ({"heat": 15, "load": 1, "target": 15}, {"load": [1]}, r"ahead.*no entry target"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(controller, reading, ahead, cause):
    with pytest.raises(InputError, match=cause):
        controller(reading, ahead)
    with pytest.raises(InputError, match="no plan yet"):
        _ = controller.plan


def test_its_estimate_is_what_it_then_costs(controller):
    log = logged(300, 2)
    found, truth = controller.assess(log, "page.html"), mean_cost(play(controller, log.load, log.target)[10:])
    assert found["cost"] == pytest.approx(truth, rel=0.15) and found["cost_low"] < truth < found["cost_high"]
    assert found["logged_cost"] == pytest.approx(mean_cost(log), rel=0.01) and found["over_limits"] == 0
    assert "the new controller beside" in Path("page.html").read_text().lower()
    with pytest.raises(InputError, match="1 h apart"):
        controller.assess(log.assign(time=pd.date_range("2024-03-01", periods=300, freq="1h")))


@pytest.mark.thorough
def test_with_no_preview_the_estimate_is_that_of_calls_without_one(controller):
    log = logged(300, 2)
    truth = mean_cost(play(lambda reading, _: controller(reading), log.load, log.target)[10:])
    assert controller.assess(log, preview=0)["cost"] == pytest.approx(truth, rel=0.15)
    assert controller.assess(log)["cost"] < truth / 2


@pytest.fixture(scope="module")
def policy_run(run):
    small = {"offline_updates": 700, "agent.horizon": 18, "agent.batch_size": 16, "agent.lr": 0.01}
    options = {"cost": cost, "limits": {"heat": (None, 16.5)}, "preview": 4, "overrides": small, "progress": False}
    return run.parent / "policy", worldmodel.train(None, run.parent / "policy", model=run, **options)


def test_a_policy_follows_the_function_and_its_limits(policy_run):
    folder, results = policy_run
    log = play(worldmodel.load_policy(folder), [1] * 60, [15] * 30 + [17] * 30)
    assert abs(log.heat[10:25].mean() - 15) < 0.3 and log.heat[30] > 15.5 and set(log.fan) <= {0, 1}
    assert 15.8 < log.heat[40:].mean() < log.heat.max() <= 16.5 + 3 * NOISE  # its target is 17
    estimate = results["runs"][0]["assessment"]
    assert estimate["cost"] < estimate["logged_cost"] / 5 and (folder / "assessed.html").is_file()
    assert worldmodel.load(folder)["runs"][0]["assessment"] == estimate
    again = worldmodel.train(folder / "config.json", folder, cost=cost, resume=True, progress=False)
    assert again["runs"][0]["assessment"] == estimate


def test_imagined_rewards_are_the_functions_also_beyond_the_log(policy_run):
    model = worldmodel.load_model(policy_run[0], plug_ins=[cost])
    imagined = model.imagine(model.encode([15.0]), [[90, 0, 1, -40]] * 3)
    np.testing.assert_allclose(imagined.rewards, -np.square(model.decode(imagined.states)[:, 0] + 40), rtol=1e-5)


@pytest.mark.threefry
def test_the_exported_policy_acts_as_the_loaded_one(policy_run):
    worldmodel.export(policy_run[0], "policy.onnx")
    session, policy = onnxruntime.InferenceSession("policy.onnx"), worldmodel.load_policy(policy_run[0])
    assert [(x.name, x.shape[1:]) for x in session.get_inputs()[:2]] == [("observation", [1]), ("inputs", [5, 2])]
    memory, log = np.zeros((1, session.get_inputs()[2].shape[1]), np.float32), logged(20, 3)
    for step in range(12):
        inputs = np.float32(log[["load", "target"]][step : step + 5])[None]
        given = {"observation": np.float32([[log.heat[step]]]), "inputs": inputs, "memory": memory}
        actions, memory = session.run(None, given)
        np.testing.assert_allclose(actions[0], list(policy(log.iloc[step], log[step + 1 :]).values()), atol=0.01)


@pytest.mark.thorough
def test_without_its_function_a_policy_is_assessed_by_an_imitation_and_says_so(policy_run):
    exact = worldmodel.load_policy(policy_run[0], plug_ins=[cost]).assess(logged(200, 2))
    with pytest.warns(UserWarning, match="imitation of cost"):
        imitated = worldmodel.load_policy(policy_run[0]).assess(logged(200, 2))
    assert imitated["logged_cost"] == pytest.approx(exact["logged_cost"], rel=0.5) and imitated != exact


@pytest.mark.thorough
@pytest.mark.threefry
def test_the_exported_model_takes_the_inputs_apart(run):
    worldmodel.export(run, "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    memory = np.zeros((1, session.get_inputs()[3].shape[1]), np.float32)
    given = {"observation": [[16]], "action": [[50, 0]], "inputs": [[1, 15]], "memory": memory}
    found = session.run(["next_observation"], {name: np.float32(x) for name, x in given.items()})
    assert found[0].item() == pytest.approx(16, abs=0.05)


def test_other_agents_refuse_what_they_would_ignore(run):
    dataset = {"path": str(run.parent / "log.csv"), "observations": "heat", "actions": "valve", "reward": "fan"}
    config = {"agent": {"kind": "td3"}, "steps": 0, "offline_updates": 1}
    for name, value in (("inputs", "load"), ("limits", {"heat": [0, 1]})):
        with pytest.raises(InputError, match=rf"dataset\.{name}: (is|are) for"):
            worldmodel.train(config | {"dataset": dataset | {name: value}})
    with pytest.raises(InputError, match="the model stays as it was fitted"):
        worldmodel.train(model=run, cost=cost, overrides={"agent.model.lr": 0.1})
    with pytest.raises(InputError, match="or give a cost"):
        worldmodel.train(model=run)


def test_a_trainer_goes_on_from_the_fit_and_its_model_follows_a_change_of_the_plant(run):
    overrides = {"offline_updates": 2, "agent.batch_size": 4, "agent.horizon": 24, "agent.adaptation": 0.3}
    overrides |= {"agent.network.hidden_units": 8, "dataset.mixing_ratio": 1, "loop.learning_starts": 30}
    problem = {"cost": cost, "limits": {"heat": (None, 18)}, "max_change": {"valve": 30}, "preview": 2}
    random, applied = np.random.default_rng(0), []

    def control(reading, ahead):
        if applied:
            with pytest.raises(InputError, match="reading: heat is not a finite number"):
                trainer.observe(reading | {"heat": None})
            trainer.observe(reading, action=applied[-1])
        chosen = trainer.act(reading, ahead)
        assert chosen["fan"] in (0, 1) and abs(chosen["valve"] - (applied or [chosen])[-1]["valve"]) < 30.001
        applied.append({"valve": random.uniform(0, 100)})
        return chosen | applied[-1]

    given = {"start_from": run, "dataset": logged(600, 0), "overrides": overrides}
    with worldmodel.Trainer("run", steps=80, **problem, **given) as trainer:
        log = play(control, random.uniform(0, 2, 81), [15] * 81, leak=2)
    rows = worldmodel.datasets.reading.read_recording("run")
    drives = np.column_stack([log.valve[:-1], log.fan[:-1], log.load[1:], log.target[:-1]])
    np.testing.assert_allclose(rows.actions, drives, rtol=1e-6)
    assert -rows.rewards.mean() == pytest.approx(mean_cost(log), rel=1e-4)

    policy = worldmodel.load_policy("run", plug_ins=[cost])
    assert set(policy({"heat": 15, "load": 0, "target": 15})) == {"valve", "fan"}
    model, resting = policy.control.model, jnp.tile(jnp.array([60.0, 0, 0, 15]), (1, 20, 1))
    start = model.begun(policy.control.params, jnp.full((1, 3, 1), 14.0), resting[:, :3])
    assert model.continued(policy.control.params, start, resting)[1][:, 0, -1].mean() == pytest.approx(14, abs=0.2)
