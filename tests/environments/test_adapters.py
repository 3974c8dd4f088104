"""One contract for every adapter: true final observations, termination against truncation, and fresh resets."""

import importlib.util

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import play

from environments import EnvError
from environments.registry import BRAX_NAMES, make
from worldmodel import InputError
from worldmodel.config.options.schema import EnvOptions
from worldmodel.loop.tasks import build_task

KEY = jax.random.key(0)
NEEDS = {
    "brax": "brax",
    "playground": "mujoco_playground",
    "gymnasium/Fetch": "gymnasium_robotics",
    "dm_control": "dm_control",
}


def task_of(name, **options):
    for prefix, module in NEEDS.items():
        if name.startswith(prefix) and importlib.util.find_spec(module) is None:
            pytest.skip(f"{module} is not installed")
    return build_task(EnvOptions(name=name, **options))


# Each task is played with a constant action: one that lasts is cut off every 3 steps, and the others fall over.
@pytest.mark.parametrize(
    ("name", "options", "terminates"),
    [
        ("PointMaze", {}, False),
        ("Reacher", {}, False),
        ("Pusher", {}, False),
        ("gymnax/Pendulum-v1", {}, False),
        ("gymnax/CartPole-v1", {}, True),
        ("gymnasium/Pendulum-v1", {}, False),
        ("gymnasium/CartPole-v1", {}, True),
        ("gymnasium/FetchReach-v4", {}, False),
        ("dm_control/cartpole-swingup", {}, False),
        pytest.param("playground/pendulumswingup", {}, False, marks=pytest.mark.thorough),
        ("brax/inverted_pendulum", {"backend": "spring"}, True),
        pytest.param("brax/goal_reacher", {}, False, marks=pytest.mark.thorough),
    ],
)
def test_the_contract(name, options, terminates):
    task = task_of(name, max_episode_steps=40 if terminates else 3, **options)
    shape = getattr(task.action_space, "shape", None)
    rows = play(
        task,
        45 if terminates else 10,
        np.ones(45, int) if shape is None else np.ones((45 if terminates else 10, *shape)),
    )
    ended, other = (rows.terminated, rows.truncated) if terminates else (rows.truncated, rows.terminated)
    assert (ended.sum() >= 3, other.any()) == (True, False)
    assert terminates or np.flatnonzero(ended).tolist() == [2, 5, 8]
    # A row leads to the next one's observation, unless it ends its episode; and it has moved on even then.
    np.testing.assert_array_equal((rows.next_obs[:-1] == rows.obs[1:]).all(axis=1), ~ended[:-1])
    assert (rows.next_obs != rows.obs).any(axis=1).all()
    if terminates:
        assert (np.abs(rows.next_obs[ended, 1 if "brax" in name else 2]) > 0.2).all()  # the pole has fallen
    starts = rows.obs[np.append(True, ended[:-1])]
    assert len(np.unique(starts, axis=0)) == len(starts)
    if goal := task.goal:
        assert len(np.unique(goal.commanded(starts), axis=0)) == len(starts)
        np.testing.assert_array_equal(goal.commanded(rows.obs), goal.commanded(rows.next_obs))
        np.testing.assert_array_equal(
            goal.rewards(*map(jnp.array, (rows.obs, rows.action, rows.next_obs))), rows.reward
        )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "state_dim", "indices", "actions"),
    [("goal_pusher", 20, (10, 11, 12), 7), ("goal_ant_maze", 29, (0, 1), 8)],
)
def test_braxs_heavier_goal_tasks_have_their_published_layout(name, state_dim, indices, actions):
    task = task_of(f"brax/{name}")  # traces a reset and a step; scripts/check_physics.py plays them
    assert (task.goal.state_dim, task.goal.indices, task.action_space.shape) == (state_dim, indices, (actions,))
    assert task.env.render_observation(np.zeros(task.obs_spec.shape)).shape == (256, 256, 3)


def test_a_control_task_has_the_suites_limit_and_runs_in_jax():
    env = task_of("playground/PendulumSwingup").env
    assert (env.time_limit, env.env.mjx_model.impl.value) == (1000, "jax")


def test_playgrounds_reacher_loads_on_a_mujoco_with_two_digits_in_its_version():
    pytest.importorskip("mujoco_playground")
    assert make("playground/ReacherHard").observation_space.shape == (6,)


def test_the_list_of_brax_tasks_is_current():
    task_of("brax/goal_reacher")
    from brax import envs

    assert set(BRAX_NAMES) == set(envs._envs) - {"fast"}


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("playground/PointMass", "playground"),
        ("dm_control/walker-walk", "dm_control"),
        ("brax/ant", "brax"),
        ("gymnasium/Unheard-v0", "robotics"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, name, extra):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(EnvError, match=f"the `{extra}` extra") as refusal:
        make(name)
    assert len(refusal.value.problems) == 1


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("playground/CheetahRum", {}, "did you mean 'CheetahRun'"),
        ("playground/PointMass", {"vision": True}, "env.vision: unknown option"),
        ("dm_control/walker_walk", {}, "did you mean 'walker-walk'"),
        ("dm_control/walker-walk", {"camera": 2}, "env.camera: walker has 2 cameras"),
        ("dm_control/lqr-lqr_2_1", {}, "finite"),
        ("brax/goal-ant", {}, "did you mean 'goal_ant'"),
        ("brax/ant", {"backend": "springs"}, "backend should be"),
        ("gymnasium/CartPol-v1", {}, "did you mean 'CartPole-v1'"),
        ("gymnasium/CartPole-v1", {"gravty": 1}, "gravty"),
        ("gymnasium/Pendulum-v1", {"g": "ten"}, "raised TypeError"),
        ("gymnax/Pendulum-v1", {"randomize": "gravity"}, "env.randomize: must name a function"),
        ("gymnax/Pendulum-v1", {"randomize": lambda params, key: key}, "must return the EnvParams"),
    ],
)
def test_bad_names_and_options(name, options, message):
    with pytest.raises(InputError, match=message):
        task_of(name, **options)


def test_a_limit_beyond_gymnasiums_own_is_refused():
    with pytest.raises(EnvError, match="truncates itself at 500"):
        make(lambda: gymnasium.make("CartPole-v1"), time_limit=501)


def test_each_episode_keeps_the_physics_that_it_drew():
    def draw(params, key):
        return params.replace(g=jax.random.uniform(key, minval=2, maxval=20))

    rows = play(task_of("gymnax/Pendulum-v1", randomize=draw, max_episode_steps=3), 9, np.zeros((9, 1)))
    gravity = ((rows.next_obs[:, 2] - rows.obs[:, 2]) / (1.5 * 0.05 * rows.obs[:, 1])).reshape(3, 3)
    assert np.ptp(gravity, axis=1).max() < 0.01 < 0.2 < np.diff(np.sort(gravity[:, 0])).min()


@pytest.mark.thorough
def test_brax_steps_with_the_physics_drawn():
    def without_motors(system, key):
        return system.tree_replace({"actuator.gear": 0 * jax.random.uniform(key) * system.actuator.gear})

    task = task_of("brax/goal_reacher", randomize=without_motors)
    rows = play(task, 5, np.ones((5, 2)))
    assert np.abs(rows.next_obs[-1, :4] - rows.obs[0, :4]).max() < 0.01
    assert task.env.env.sys.actuator.gear.tolist() == [25, 25]
