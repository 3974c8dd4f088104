"""Environments as other people write them: for old releases, with wrappers, and with small slips."""

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers import purerl
from helpers import play, trivial
from probes import Shift

import worldmodel
from worldmodel import InputError
from worldmodel.config.options.schema import EnvOptions
from worldmodel.loop.tasks import build_task
from worldmodel.migrations.spaces import FIRST_SPACES


def task_of(name, migrated=None, **options):
    return build_task(EnvOptions(name=name, **options), migrated=migrated)


@struct.dataclass
class Limit:
    max_steps_in_episode: int = 3


class OldWalk(environment.Environment):
    """For gymnax 0.0.x: one `done`, for falling off at 2 and for the limit alike. Its state has no `time`."""

    default_params = Limit()

    def reset_env(self, key, params):
        return jnp.zeros(1), (0, 0)

    def step_env(self, key, state, action, params):
        place, count = state[0] + action, state[1] + 1
        return jnp.float32(place)[None], (place, count), 1.0, (place == 2) | (count >= params.max_steps_in_episode), {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 2, (1,))


class OnlyPublic(OldWalk):
    """It resets itself, as gymnax's `step` does."""

    reset_env, step_env = environment.Environment.reset_env, environment.Environment.step_env

    def reset(self, key, params=None):
        return OldWalk.reset_env(self, key, params)

    def step(self, key, state, action, params=None):
        obs, state, reward, done, info = OldWalk.step_env(self, key, state, action, params)
        return *jax.tree.map(lambda x: jnp.where(done, 0, x), (obs, state)), reward, done, info


class OldDoubler(purerl.GymnaxWrapper):
    def step(self, key, state, action, params=None):
        obs, state, reward, done, info = self._env.step(key, state, action, params)
        return obs, state, 2 * reward, done, info


@pytest.mark.parametrize(("make", "reward"), [(OldWalk, 1), (OnlyPublic, 1), (lambda: OldDoubler(OldWalk()), 2)])
def test_an_old_gymnax_task_tells_time_outs_from_terminations(make, reward):
    rows = play(task_of(make), 8, [0, 1, 0, 1, 1, 0, 1, 1])
    assert (np.flatnonzero(rows.terminated).tolist(), np.flatnonzero(rows.truncated).tolist()) == ([4, 7], [2, 7])
    assert (rows.next_obs[2].tolist(), set(rows.reward)) == ([1], {reward})


def test_gymnaxs_own_wrappers_act_except_in_runs_of_the_first_release():
    def stuck():
        env, params = gymnax.make("CartPole-v1")
        return purerl.LogWrapper(purerl.StickyActionWrapper(env, 1.0)), params

    now, then = (play(task_of(stuck, migrated), 3, [1, 1, 1]) for migrated in (None, FIRST_SPACES))
    assert (now.next_obs[-1, 1] < 0, then.next_obs[-1, 1] > 0) == (True, True)
    assert task_of(lambda: purerl.FlattenObservationWrapper(gymnax.make("Catch-bsuite")[0])).obs_spec.shape == (50,)


def test_the_pair_that_gymnax_makes_is_an_environment():
    pair = gymnax.make("CartPole-v1")
    worldmodel.train(trivial(num_seeds=1, steps=20), "run", env=pair, progress=False)
    assert worldmodel.load_policy("run", env=pair)(np.zeros(4)) in (0, 1)


def slipping(**methods):
    return type("Slipping", (Shift,), methods)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"reset": lambda self, **named: Shift.reset(self, **named)[0]}, r"reset must return \(obs, info\)"),
        ({"reset": lambda self: Shift.reset(self)}, "reset must take seed="),
        ({"step": lambda self, action: Shift.step(self, action)[:4]}, "4 values, as in gym's old API"),
        ({"step": lambda self, action: (np.zeros(2), 0, False, False, {})}, r"shape \(2,\), but its space has \(1,\)"),
        ({"step": lambda self, action: (np.zeros(1), np.ones(2), False, False, {})}, "reward must be one number"),
        ({"step": lambda self, action: ({"x": 0}, 0, False, False, {})}, "is a dict, where its space has numbers"),
        ({"action_space": gymnasium.spaces.Box(-np.inf, np.inf)}, "need finite bounds"),
    ],
)
def test_a_slip_gets_one_sentence_from_every_command(methods, message):
    config = trivial({"name": slipping(**methods)})
    for command in (
        lambda: worldmodel.check_env(config["env"]["name"]),
        lambda: worldmodel.train(config),
        lambda: worldmodel.collect(config, 5, random=True),
    ):
        with pytest.raises(InputError, match=message) as refusal:
            command()
        assert "\n" not in str(refusal.value)


def test_a_reward_in_an_array_counts_and_ranges_are_shown():
    def step(self, action):
        obs, _, *rest = Shift.step(self, action)
        return obs, np.array([2.5]), *rest

    facts = worldmodel.check_env(slipping(step=step)).facts
    assert (facts["random play"].endswith("rewards 2.5 to 2.5"), facts["  [0]"].startswith("from 0 to")) == (True, True)


def test_one_shared_object_is_cloned():
    only = Shift(7)
    with pytest.warns(UserWarning, match="clones of it"):
        results = worldmodel.train(trivial({"name": lambda: only}, num_seeds=1, steps=20), progress=False)
    assert (results["metrics"]["score"] == 7).all()


def test_another_packages_name_is_explained():
    with pytest.raises(InputError, match="gymnasium/MODULE:Unheard-v0"):
        task_of("gymnasium/Unheard-v0")


def test_a_brax_environment_of_ones_own():
    base = pytest.importorskip("brax.envs.base")

    class Slide(base.Env):
        observation_size, action_size, backend = 1, 1, "none"

        def reset(self, key):
            return base.State(None, jnp.zeros(1), jnp.zeros(()), jnp.zeros(()))

        def step(self, state, action):
            return state.replace(obs=state.obs + action, reward=action[0], done=1.0 * (state.obs[0] > 0.9))

    rows = play(task_of(Slide), 4, np.full((4, 1), 0.5))
    assert (rows.next_obs.ravel().tolist(), np.flatnonzero(rows.terminated).tolist()) == ([0.5, 1, 1.5, 0.5], [2])


def test_atari_is_preprocessed_and_a_lost_life_ends_no_episode():
    pytest.importorskip("ale_py")
    task = task_of("atari/breakout")
    assert (task.obs_spec.shape, task.obs_spec.dtype, task.action_space.n, task.time_limit) == (
        (84, 84, 4),
        np.uint8,
        4,
        27_000,
    )
    rows = play(task, 160, np.ones(160, int))  # it only serves, and so loses a ball in about 25 steps
    assert 100 < np.flatnonzero(rows.terminated)[0] < 160
    np.testing.assert_array_equal(rows.next_obs[:50, ..., :3], rows.obs[:50, ..., 1:])


def test_navix_reaches_its_goal_and_times_out():
    pytest.importorskip("navix")
    rows = play(task_of("navix/Empty-5x5", max_episode_steps=6), 11, [2, 2, 1, 2, 2] + [0] * 6)
    assert (np.flatnonzero(rows.terminated).tolist(), np.flatnonzero(rows.truncated).tolist()) == ([4], [10])
    assert np.flatnonzero(rows.reward).tolist() == [4]


def test_craftax_logs_its_achievements():
    pytest.importorskip("craftax")
    env = {"name": "craftax/Classic-Symbolic", "max_episode_steps": 10}
    metrics = worldmodel.train(trivial(env, num_seeds=1, steps=20), progress=False)["metrics"]
    rates = np.array([values for name, values in metrics.items() if name.startswith("env_achievement_")])
    assert (len(rates), metrics["episode_length"].max()) == (22, 10)
    np.testing.assert_allclose(metrics["env_achievements"], rates.sum(axis=0), atol=1e-6)
