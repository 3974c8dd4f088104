"""Forecasts of plans as people write them, from one model of a room with a meter, a set point and a switch."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import worldmodel
from worldmodel import InputError
from worldmodel.models.recent_rows import _ceilings
from worldmodel.trained.forecasting.forecaster import Intervals

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
OBSERVED = ["room", "wall", "meter", "setpoint"]
BRIEFLY = {"offline_updates": 5, "agent.check_every": 5, "agent.batch_size": 20, "agent.window_length": 8}
BRIEFLY |= {"agent.model.history": 2, "agent.check_steps": 10}


def room(rows, seed, meter=45e6, start="2024-03-01", setpoint=5.1):
    random, state, log = np.random.default_rng(seed), np.array([20.0, 20.0]), []
    for _ in range(rows):
        heater, vent = random.integers(2), random.uniform(0, 2)
        log.append((*state, meter, setpoint, heater, vent, 40))
        state = state + np.array([0.2 * (18 - state[0]) + 2 * heater - vent, 0.3 * (state[0] - state[1])])
        state, meter = state + random.normal(0, 0.02, 2), meter + 0.2 + heater
    log = pd.DataFrame(log, columns=[*OBSERVED, "heater", "vent", "fan"])
    return log.assign(time=pd.date_range(start, periods=rows, freq="15min"))


TRUTH = room(40, 2, meter=45_002_000.0)
PLAN = TRUTH.assign(**{name: TRUTH[name][:20] for name in OBSERVED})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("room")
    room(600, 0).to_csv(folder / "log.csv", index=False)
    columns = {"observations": OBSERVED, "actions": "heater,vent,fan", "test": room(100, 1)}
    worldmodel.fit(folder / "log.csv", folder / "run", **columns, horizon=10, overrides=BRIEFLY, progress=False)
    return folder / "run"


@pytest.fixture(scope="module")
def plain(run):
    return worldmodel.forecast(run, PLAN)


@pytest.mark.thorough
def test_a_large_meter_goes_on_counting_beyond_all_that_was_fitted(run, plain):
    np.testing.assert_allclose(plain[OBSERVED], TRUTH[OBSERVED], rtol=0, atol=0.2)
    assert (plain.meter_high - plain.meter_low).max() < 1
    with pytest.raises(InputError, match="float32"):
        worldmodel.export(run, "model.onnx")


def test_a_constant_stays_as_it_is_observed_and_disturbs_nothing(run, plain):
    with pytest.warns(UserWarning, match="setpoint is 9.1 .* outside the range"):
        found = worldmodel.forecast(run, PLAN.assign(setpoint=PLAN.setpoint + 4))
    assert found.setpoint.tolist() == [9.1] * 40 and found.room.equals(plain.room)
    with pytest.raises(InputError, match=r"fan is 60 in row 19, but was always 40"):
        worldmodel.forecast(run, PLAN.assign(fan=60))


def test_only_a_pile_of_rows_that_is_left_again_is_a_ceiling():
    wave = np.sin(np.arange(1000) / 20)
    columns = np.column_stack([np.minimum(wave, 0.8), wave, np.minimum(np.arange(1000) / 900, 1)])
    assert np.asarray(_ceilings(columns[:-1], columns[1:])) == pytest.approx([0.8, 21, 11], 1e-3)


def test_readings_are_used_after_another_sensor_has_died(run):
    """The room is 3 degrees warmer than the model expects, and the wall, whose sensor is dead, follows it."""
    plan = PLAN.assign(room=(TRUTH.room + 3 * (TRUTH.index >= 20))[:35])
    found = worldmodel.forecast(run, plan)
    assert found.room[:35].equals(plan.room[:35]) and found.room_low[:35].isna().all()
    assert (found.room[35] - TRUTH.room[35], found.wall[34] - TRUTH.wall[34]) == pytest.approx((2.4, 3), abs=0.4)


@pytest.mark.parametrize("missing", [np.nan, -999])
def test_a_missing_reading_is_filled_in(run, plain, missing):
    found = worldmodel.forecast(run, PLAN.assign(room=PLAN.room.mask(PLAN.index.isin([10, 19]), missing)))
    np.testing.assert_allclose(found.room, plain.room, atol=0.1)
    assert np.flatnonzero(found.room_low[:20].notna()).tolist() == [10, 19]


def test_a_jump_within_the_fitted_range_is_no_glitch(run):
    quiet = PLAN.assign(room=(20 + PLAN.room / 1e4).mask(PLAN.index == 19, 21.5))
    assert worldmodel.forecast(run, quiet).room[19] == 21.5


def test_a_reading_between_two_steps_is_used(run, plain):
    finer = PLAN.set_index("time").asfreq("5min")
    finer = finer.assign(**finer[["heater", "vent", "fan"]].ffill())
    finer.loc[finer.index[59], "room"] = (plain.room[19] + 2 * plain.room[20]) / 3 + 1
    assert worldmodel.forecast(run, finer).room.iloc[63] == pytest.approx(plain.room[21] + 0.8, abs=0.15)


def test_intervals_widen_outside_the_fitted_range(run, plain):
    with pytest.warns(UserWarning, match="room is 29.* outside the range"):
        found = worldmodel.forecast(run, PLAN.assign(room=PLAN.room + 273.15))
    assert (found.room_high - found.room_low)[20] > 100 * (plain.room_high - plain.room_low)[20]


def test_intervals_go_on_growing_beyond_the_measured_steps():
    widths = np.column_stack([np.sqrt(np.arange(1, 101)), np.ones(100)])
    intervals = Intervals(widths, 0 * widths, np.zeros(2), np.ones(2), np.ones(2))
    assert intervals.half_widths(np.array([400]), np.zeros(2), np.zeros(2))[0] == pytest.approx([20, 1])


def local(start):
    return pd.date_range(start, periods=40, freq="15min", tz="Europe/Berlin").tz_localize(None)


@pytest.mark.parametrize(
    "times",
    [local("2024-10-26 19:00"), local("2024-03-30 19:00"), local("2024-05-01 17:00").strftime("%H:%M"), None],
    ids=["autumn", "spring", "midnight", "none"],
)
def test_a_forecast_goes_on_whatever_the_clock_does(run, plain, times):
    found = worldmodel.forecast(run, PLAN.drop(columns="time") if times is None else PLAN.assign(time=times))
    assert found.room.equals(plain.room)


def test_a_plan_with_another_step_is_resampled_or_refused(run, plain):
    finer = PLAN.set_index("time").asfreq("5min")
    found = worldmodel.forecast(run, finer.assign(**finer[["heater", "vent", "fan"]].ffill()))
    np.testing.assert_allclose(found.room[::3], plain.room, atol=1e-4)
    assert found.room[58:].notna().all()
    hourly = PLAN.assign(time=pd.date_range("2024-01-01", periods=40, freq="1h"))
    with pytest.raises(InputError, match="1 h apart, and the model's step is 15 min"):
        worldmodel.forecast(run, hourly)
    assert worldmodel.forecast(run, hourly, time=None).room.equals(plain.room)
    with pytest.raises(InputError, match="row 24 is followed by a gap"):
        worldmodel.forecast(run, PLAN.drop([25, 26]))


def test_a_forecast_replaces_neither_the_users_file_nor_the_plans_columns(run):
    Path("limits.csv").write_text(text := "tag,alarm_low,alarm_high\nroom,15,25\n")
    with pytest.raises(InputError, match="--overwrite"):
        worldmodel.forecast(run, PLAN, "limits.csv")
    assert Path("limits.csv").read_text() == text
    with pytest.raises(InputError, match="its column room_low"):
        worldmodel.forecast(run, PLAN.assign(room_low=15))


def test_a_meter_that_float32_would_blur_is_refused_where_it_would_matter(run):
    with pytest.raises(InputError, match="subtract the column's first value"):
        worldmodel.train(model=run, overrides={"dataset.reward": "room"})
    with pytest.raises(InputError, match="subtract the column's first value"):
        worldmodel.load_controller(run, lambda now, after: after["room"])
