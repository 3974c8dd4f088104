"""`env.keep`, `env.observation_noise` and `env.action_delay`, which act alike on JAX and Python environments."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import play
from probes import Bandit, Counter

from environments import Box, Discrete, Step
from worldmodel.config.options.schema import EnvOptions
from worldmodel.config.tasks import is_of_the_task, scored_task
from worldmodel.errors import InputError
from worldmodel.loop.tasks import build_task
from worldmodel.results.identity import _filled


class PythonCounter(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1000, (2,)), gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.array([self.count, action], np.float32), self.count, False, False, {}


def showing(space, value, python):
    """An environment whose observation is always `value`. Action 0 would pay 1."""
    if python:

        class Still(gymnasium.Env):
            observation_space, action_space = space, gymnasium.spaces.Discrete(2)

            def reset(self, *, seed=None, options=None):
                return value, {}

            def step(self, action):
                return value, 1.0 - action, False, False, {}

        return Still

    class Pure:
        observation_space, action_space = space, Discrete(2)

        def reset(self, key):
            return (), value

        def step(self, key, state, action):
            return Step((), value, 1.0 - action, False)

    return Pure


def task_of(env, **options):
    return build_task(EnvOptions(name=env, **options))


ARM = {"arm": {"angle": Box(-9, 9, (2,)), "speed": Box(-9, 9, (2,))}, "gear": Discrete(3), "load": Box(0, 9, ())}
READING = {"arm": {"angle": np.array([1.0, 2]), "speed": np.array([3.0, 4])}, "gear": 1, "load": 5.0}
counters = pytest.mark.parametrize("env", [Counter, PythonCounter])
both = pytest.mark.parametrize("python", [False, True])


@counters
@pytest.mark.parametrize(("keep", "seen"), [([1], [[2], [1]]), (0, [[1], [2]]), ([1, 0], [[2, 1], [1, 2]])])
def test_keep_takes_positions_of_a_flat_observation(env, keep, seen):
    assert play(task_of(env, keep=keep), 2, [2, 1]).next_obs.tolist() == seen


@both
@pytest.mark.parametrize(
    ("keep", "seen"), [(["load", "arm.angle"], [1, 2, 5]), (["arm"], [1, 2, 3, 4]), ("gear", [0, 1, 0])]
)
def test_keep_takes_entries_by_name_in_the_spaces_order(python, keep, seen):
    assert play(task_of(showing(ARM, READING, python), keep=keep), 1).next_obs.tolist() == [seen]


@both
def test_a_tuples_kept_entries_keep_their_names(python):
    task = task_of(showing((Discrete(2), Box(0, 9, (1,))), (1, np.array([7.0])), python), keep=[1])
    assert list(task.obs_entries) == ["observation.1"]
    assert play(task, 1).obs.tolist() == [[7]]


def test_keep_takes_the_names_that_a_flat_observation_declares():
    class Named(Counter):
        def __init__(self):
            super().__init__()
            self.observation_keys = {"count": slice(0, 1), "action": slice(1, 2)}

    task = task_of(Named, keep=["action"])
    assert list(task.obs_entries) == ["action"]
    assert play(task, 1, [2]).next_obs.tolist() == [[2]]


@both
def test_a_mask_is_always_kept_and_has_no_noise(python):
    space = {"x": Box(0, 1, (1,)), "y": Box(0, 1, (1,)), "action_mask": Box(0, 1, (2,))}
    value = {"x": np.ones(1), "y": np.ones(1), "action_mask": np.array([0.0, 1])}
    rows = play(task_of(showing(space, value, python), keep=["x"], observation_noise=5.0), 20, [0] * 20)
    assert (rows.next_obs[:, 1:] == [[0, 1]]).all()
    assert not rows.reward.any()


@both
def test_noise_has_its_deviation_and_spares_discrete_entries(python):
    obs = play(task_of(showing(ARM, READING, python), observation_noise=0.5), 1000).obs
    noise = obs[:, [0, 1, 2, 3, 7]] - [[1, 2, 3, 4, 5]]
    assert np.cov(np.c_[noise[1:], noise[:-1]].T) == pytest.approx(0.25 * np.eye(10), abs=0.05)
    assert noise.mean(axis=0) == pytest.approx(0, abs=0.06)
    assert noise[0].all()
    assert (obs[:, 4:7] == [[0, 1, 0]]).all()


@both
def test_a_noisy_picture_is_still_a_picture(python):
    picture = np.full((32, 32, 3), 250, np.uint8)
    task = task_of(showing(Box(0, 255, picture.shape, "uint8"), picture, python), observation_noise=10.0)
    obs = play(task, 1).obs
    assert (bool(task.images), obs.dtype, np.median(obs)) == (True, np.uint8, 250)
    assert 200 < obs.min() < 230  # and so nothing has wrapped around


def test_noisy_flags_become_real_numbers():
    assert play(task_of(Bandit, observation_noise=0.1), 200).obs.std() == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize("name", ["gymnax/Pendulum-v1", "gymnasium/Pendulum-v1"])
def test_noise_is_seeded_and_leaves_the_episode_as_it_was(name):
    actions = np.ones((5, 1), np.float32)
    exact, noisy, again = (play(task_of(name, observation_noise=x), 5, actions) for x in (0.0, 0.1, 0.1))
    assert noisy.reward == pytest.approx(exact.reward)
    assert (noisy.obs == again.obs).all()
    assert (noisy.obs != exact.obs).all()


def test_a_goal_is_judged_without_the_noise():
    exact, noisy = (task_of("PointMaze", observation_noise=x) for x in (0.0, 9.0))
    distances = []
    for task in (exact, noisy):
        key = jnp.zeros(2, jnp.uint32)
        distances.append(task.step(key, task.reset(key)[0], jnp.zeros(2)).metrics["distance"])
    assert distances[0] == distances[1]


@counters
@pytest.mark.parametrize("repeat", [1, 3])
def test_an_action_arrives_whole_decisions_late_and_not_in_the_next_episode(env, repeat):
    task = task_of(env, action_delay=2, action_repeat=repeat, max_episode_steps=4 * repeat)
    rows = play(task, 4, [1, 2, 2, 1])
    assert rows.next_obs[:, 1].tolist() == [0, 0, 1, 2]
    assert rows.action.tolist() == [1, 2, 2, 1]


def test_an_environments_own_option_of_that_name_stays_its_own():
    class Late(Counter):
        def __init__(self, action_delay: int = 0):
            super().__init__(length=action_delay)

    task = task_of(Late, action_delay=7, wrap={"action_delay": 1})
    assert task.env.length == 7
    assert play(task, 2, [2, 1]).next_obs[:, 1].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Counter, {"keep": [2]}, "no position 2; they go from 0 to 1"),
        (Counter, {"keep": [-1]}, "no position -1"),
        (Counter, {"keep": ["count"]}, "has no names; give positions"),
        (Counter, {"keep": []}, "must list names or positions"),
        (Counter, {"keep": [0, 0]}, "each once"),
        (Counter, {"keep": [True]}, "must list"),
        (Counter, {"keep": [0], "pixels": 32}, "give only one"),
        (Counter, {"observation_noise": -1.0}, "env.observation_noise: input should be greater"),
        (Counter, {"action_delay": 0.5}, "env.action_delay: input should be a valid integer"),
        (showing(ARM, READING, False), {"keep": ["arm.angel"]}, "did you mean 'arm.angle'"),
        (showing(ARM, READING, False), {"keep": [0]}, "no entry 0; choose from arm, "),
        (showing(Discrete(3), 1, False), {"keep": [0]}, "a single value"),
        (showing(Discrete(3), 1, False), {"observation_noise": 1.0}, "all discrete"),
    ],
)
def test_refusals(env, options, message):
    with pytest.raises(InputError, match=message):
        task_of(env, **options)


@pytest.mark.parametrize("option", [{"keep": [0]}, {"observation_noise": 0.1}, {"action_delay": 2}])
def test_each_makes_another_task_and_not_another_method(option):
    plain, typed, wrapped = (
        scored_task({"env": _filled({"name": "x"} | x, {})}) for x in ({}, option, {"wrap": option})
    )
    assert plain != typed == wrapped
    assert all(is_of_the_task(f"{section}.{next(iter(option))}", {}) for section in ("env", "env.wrap"))
