"""What is read from a log by least squares: a stable baseline, the blend, idle inputs, and feedback."""

import numpy as np
import pytest

from worldmodel.replay.ring import Transition
from worldmodel.trained.forecasting.blending import best_shares
from worldmodel.trained.forecasting.excitation import Habit, idle_inputs, seeming_immediate, unexplained_shares
from worldmodel.trained.forecasting.linear import Lagged, fit_linear, linear_forecast


def rows_of(obs, drives):
    ends = np.arange(len(obs) - 1) == len(obs) - 2
    return Transition(obs[:-1, None], drives[:-1], np.zeros(len(ends)), obs[1:, None], ends & False, ends)


def loop(dither, at_once=0.0, rows=1500):
    """A controller holds a level at its target, against the rain. The drives are valve, rain and target."""
    random, level, log = np.random.default_rng(0), 0.0, []
    for rain, target in np.repeat(random.normal(size=(rows // 10, 2)), 10, axis=0):
        reading = level + at_once * rain + 0.02 * random.normal()
        valve = np.clip(2 * (target - reading), -2, 2) + dither * random.normal()
        log.append([reading, valve, rain, target])
        level = 0.9 * level + 0.2 * valve + 0.1 * rain
    return rows_of(np.array(log)[:, 0], np.array(log)[:, 1:])


def test_the_linear_model_has_a_plants_own_coefficients():
    drives, levels = np.random.default_rng(0).normal(5, 2, (200, 1)), [1000.0]
    for drive in drives[:-1, 0]:
        levels.append(0.8 * levels[-1] + 3 * drive + 100)
    found = fit_linear(Lagged.of(rows_of(np.array(levels), drives), most_lags=1))
    np.testing.assert_allclose(found[:, 0], [0.8, 3, 100], rtol=1e-5)


def test_it_is_stable_where_least_squares_is_not():
    rows = rows_of(np.cos(np.arange(2100) / 3) * 1.01 ** np.arange(2100).clip(max=100), np.zeros((2100, 1)))
    found = fit_linear(Lagged.of(Transition(*(x[:100] for x in rows[:6]))))
    assert np.abs(linear_forecast(found, rows, None, np.array([99]), 1000)).max() < 3 * 1.001**1000


def test_a_set_point_is_not_read_and_a_disturbance_is():
    assert idle_inputs(Lagged.of(loop(0.0)), 1) == [2]


@pytest.mark.parametrize(("dither", "least", "most"), [(0, 0, 0.45), (5, 0.9, 1)])
def test_feedback_leaves_little_of_an_action_unexplained(dither, least, most):
    assert least <= unexplained_shares(Lagged.of(loop(dither)), 1)[0] <= most


@pytest.mark.parametrize(("at_once", "suggested"), [(0, []), (0.5, [1])])
def test_an_input_that_shows_in_its_own_row_is_noticed(at_once, suggested):
    assert seeming_immediate(Lagged.of(loop(5, at_once))) == suggested


def test_a_held_valve_departs_from_the_logs_habit_and_its_own_rows_do_not():
    rows = loop(0.0)
    habit, own = Habit.of(Lagged.of(rows), 1), np.hstack([rows.obs, rows.action])[None, 100:150]
    held = np.where(np.arange(4) == 1, 2.0, own)
    assert habit.departures(held)[0, -1, 0] > 10 * habit.departures(own)[0, -1, 0]


def test_a_column_leaves_the_simple_forecasts_only_for_what_wins_in_most_folds():
    ones, folds = np.ones(4), []
    for fold in range(5):
        lucky = 0.0 if fold < 3 else 1.1  # better in all, but worse in two folds
        networks, linear, last = [0.1, lucky, 9, 1], [1, 1, 2, -1], [3, 3, 1, 5]
        folds.append(np.array([networks, linear, last])[:, None] * ones)
    assert best_shares(folds, False).T.tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0.5, 0.5, 0]]


def test_under_feedback_the_networks_stand_alone_only_if_they_are_far_better():
    folds = [np.array([[[1.0, 1]], [[2, 4]], [[9, 9]]])] * 5
    assert best_shares(folds, True).T.tolist() == [[0.5, 0.5, 0], [1, 0, 0]]
