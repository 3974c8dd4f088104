"""Costs, limits and allowed actions, on worked examples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from environments import Box
from environments.spaces.actions import Actions
from worldmodel import InputError
from worldmodel.config.options.replay import parse_dataset
from worldmodel.planners.closed_loop import Actuators
from worldmodel.planners.gradient import descended
from worldmodel.planners.problem import Problem

COLUMNS = {"path": "log.csv", "observations": "level", "actions": "valve,pumps", "inputs": "rain,load"}


def problem(**options):
    space = Box(np.float32([0, 0, 0, 0]), np.float32([80, 3, 1, 1]), (4,))
    return Problem(parse_dataset(COLUMNS | options), Actions(space))


def test_an_immediate_input_drives_the_step_that_leads_to_its_row():
    drives = problem(immediate="load").drives(jnp.ones((2, 2)), jnp.array([[1.0, 10], [2, 20], [3, 30]]))
    assert drives.tolist() == [[1, 1, 1, 20], [1, 1, 2, 30]]


@pytest.mark.parametrize(
    ("wanted", "has_last", "allowed"),
    [([70, 2.9], True, [40, 1]), ([70, 2.9], False, [70, 3]), ([-5, 0.4], False, [10, 0]), ([99, 1.6], False, [90, 1])],
)
def test_actions_keep_their_bounds_levels_and_largest_steps(wanted, has_last, allowed):
    own = problem(limits={"valve": [10, 90]}, max_change={"valve": 10, "pumps": 2}, levels={"pumps": [3, 0, 1]})
    assert own.allowed(jnp.float32(wanted), jnp.array([30.0, 0]), jnp.array(has_last)).tolist() == allowed


def test_margins_draw_limits_in_but_never_close_the_room_between_them():
    own, levels = problem(limits={"level": [0, 10]}), jnp.array([[-1.0], [5], [9.5]])
    assert own.excess(levels, 1).ravel().tolist() == [2, 0, 0.5]
    assert own.excess(levels, 100).ravel().tolist() == [5, 0, 3.5]


@pytest.mark.parametrize("xp", [jnp, np])
def test_a_cost_has_its_gradient_in_either_library(xp):
    cost = problem().by_name(lambda now, after: now["rain"] * now["valve"] + xp.maximum(after["level"] - 1, 0) ** 2)
    rows = jnp.array([[0.0, 2, 0]] * 2), jnp.array([[10.0, 0]] * 2), jnp.array([[4.0, 0, 0], [0.5, 0, 0]])
    np.testing.assert_allclose(jax.jit(cost)(*rows), [29, 20])
    of_actions, of_after = jax.grad(lambda *x: cost(*x).sum(), (1, 2))(*rows)
    np.testing.assert_allclose([of_actions[:, 0], of_after[:, 0]], [[2, 2], [6, 0]], rtol=1e-3)


@pytest.mark.parametrize(
    ("cost", "cause"),
    [
        (lambda now, after: after["valve"], "no column 'valve'"),
        (lambda now, after: max(after["level"], 0), "not max or if"),
        (lambda now, after: jnp.stack([now["level"]] * 2), "one number for each row"),
        (lambda now: 0, "raised TypeError"),
    ],
)
def test_a_cost_that_cannot_work_is_refused(cost, cause):
    with pytest.raises(InputError, match=cause):
        problem().by_name(cost)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"limits": {"rain": [0, 1]}}, "rain is none of level, valve, pumps"),
        ({"limits": {"level": [2, 1]}}, r"must be \(low, high\)"),
        ({"limits": {"valve": [90, None]}}, "give both of its bounds"),
        ({"max_change": {"level": 1}}, "level is none of valve, pumps"),
        ({"max_change": {"pumps": 0.5}, "levels": {"pumps": [0, 1]}}, "up to 1 apart"),
        ({"limits": {"pumps": [0.2, 0.8]}, "levels": {"pumps": [0, 1]}}, "none is within them"),
        ({"immediate": "level"}, "among the actions or inputs"),
        ({"inputs": "valve"}, "named twice"),
    ],
)
def test_a_problem_that_contradicts_itself_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        problem(**options)


def test_descending_finds_a_minimum_within_the_bounds_or_on_them():
    found = descended(lambda x: jnp.square(x - jnp.array([0.3, 4])).sum(), jnp.zeros(2), 150, 0.05)
    np.testing.assert_allclose(found, [0.3, 1], atol=2e-3)


def test_an_actuator_is_late_by_its_lag_and_overdoes_a_move_by_its_gain():
    earlier, drives = jnp.array([[[9.0], [1], [2], [3]]]), jnp.array([[[7.0]]])
    late, strong = Actuators(0.25, 0), Actuators(0, 0.5)
    assert (late.applied(drives, earlier).item(), strong.applied(drives, earlier).item()) == (6, 9.5)
