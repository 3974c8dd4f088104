import itertools
from pathlib import Path

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import play, tiny
from probes import Constant, Corridor, Counter

import worldmodel
from environments import Box, Discrete, EnvError, Step
from environments.batch import TaskBatch
from environments.checker import check_structure
from environments.names import import_object
from environments.registry import BUILT_IN, BUILT_IN_DEFAULTS, CONTINUING, GYMNAX_NAMES, default_options, make
from environments.task import Task
from worldmodel import InputError
from worldmodel.config.loading.plan import make_plan
from worldmodel.loop.build import build

KEY = jax.random.key(0)


def test_a_row_keeps_the_final_observation_and_the_next_starts_afresh():
    for task, ending, other in [
        (Task(Counter(3)), "terminated", "truncated"),
        (Task(Counter(), max_episode_steps=3), "truncated", "terminated"),
    ]:
        rows = play(task, 7)
        assert rows.obs[:, 0].tolist() == [0, 1, 2, 0, 1, 2, 0]
        assert rows.next_obs[:, 0].tolist() == [1, 2, 3, 1, 2, 3, 1]
        assert np.flatnonzero(getattr(rows, ending)).tolist() == [2, 5]
        assert not getattr(rows, other).any()


@pytest.mark.parametrize("task", [Task(Counter(5), action_repeat=3), Task(Counter(), 5, action_repeat=3)])
def test_a_repeated_action_sums_rewards_and_stops_at_the_end(task):
    rows = play(task, 3)
    assert rows.reward.tolist() == [1 + 2 + 3, 4 + 5, 1 + 2 + 3]
    assert (rows.terminated | rows.truncated).tolist() == [False, True, False]


def test_sticky_actions_keep_the_last_action_taken():
    actions = np.arange(900) % 3
    rows = play(Task(Counter(), sticky_actions=0.25), 900, actions)
    taken = rows.next_obs[:, 1]
    stuck = taken != actions
    assert (taken[stuck] == rows.obs[stuck, 1]).all()
    assert stuck.mean() == pytest.approx(0.25, abs=0.05)


def test_only_finished_copies_are_reset_and_none_if_no_run_needs_it():
    calls = []

    class Noisy(Counter):
        def reset(self, key):
            jax.debug.callback(lambda: calls.append(1))
            return super().reset(key)

    envs = TaskBatch(Task(Noisy(2)), 2)
    start = envs.reset(KEY)[0]
    reset = jax.vmap(
        lambda done: envs.advance(KEY, start._replace(simulator=1 * done), jnp.zeros(2, int), True)[2][:, 0]
    )
    jax.effects_barrier()
    calls.clear()
    assert reset(jnp.zeros((2, 2), bool)).tolist() == [[1, 1], [1, 1]]
    assert not calls
    assert reset(jnp.array([[True, False], [False, False]])).tolist() == [[0, 1], [1, 1]]
    assert calls


@pytest.fixture
def gymnax_broadcasting():
    with jax.numpy_rank_promotion("allow"):
        yield


def test_the_listed_gymnax_names_are_gymnaxs():
    assert set(GYMNAX_NAMES) == set(gymnax.registered_envs) - {"MNISTBandit-bsuite"}


@pytest.mark.thorough
@pytest.mark.usefixtures("gymnax_broadcasting")
@pytest.mark.parametrize("name", GYMNAX_NAMES)
def test_every_gymnax_environment_keeps_the_contract(name):
    env = make(f"gymnax/{name}", time_limit=4)
    check_structure(env)
    rows = play(Task(env), 12)
    done = rows.terminated | rows.truncated
    assert np.isfinite(rows.next_obs).all()
    assert (rows.obs.dtype == bool) == name.endswith(("MinAtar", "FrozenLake-misc"))
    assert np.diff(np.flatnonzero(done), prepend=-1).max() <= 4
    np.testing.assert_array_equal(rows.next_obs[:-1][~done[:-1]], rows.obs[1:][~done[:-1]])
    if name not in ("SimpleBandit-bsuite", "FrozenLake-misc", "Snake-misc", "Seaquest-MinAtar"):  # can end so soon
        assert np.flatnonzero(rows.truncated).tolist() == [3, 7, 11]
        assert not rows.terminated.any()


def test_cart_pole_terminates_with_its_true_final_observation():
    rows = play(Task(make("gymnax/CartPole-v1")), 40, [1] * 40)
    ends = np.flatnonzero(rows.terminated[:-1])
    assert len(ends) >= 3
    assert not rows.truncated.any()
    assert (np.abs(rows.next_obs[ends, 2]) > 0.209).all()
    assert (np.abs(rows.obs[ends + 1]) <= 0.05).all()


def test_gymnax_options_reach_the_constructor_and_the_parameters():
    assert make("GYMNAX/catch-bsuite", {"rows": 6.0}).observation_space.shape == (6, 5)
    assert make("gymnax/MemoryChain-bsuite", {"Memory_Length": 9}).params.memory_length == 9
    assert make("gymnax/DeepSea-bsuite", {"size": 5}).time_limit == 5
    env, params = gymnax.make("CartPole-v1")
    assert make((env, params.replace(gravity=1.0))).params.gravity == 1
    assert make(env, {"gravity": 2}, time_limit=900).params == params.replace(gravity=2, max_steps_in_episode=900)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("PanFlut", {}, "did you mean 'PanFlute'"),
        ("CartPole-v1", {}, "did you mean 'gymnax/CartPole-v1'"),
        ("gymnax/CartPole", {}, "did you mean 'CartPole-v1'"),
        ("gymnax/MNISTBandit-bsuite", {}, "downloads"),
        ("gymnax/CartPole-v1", {"gravty": 1}, "did you mean 'gravity'"),
        ("PanFlute", {"num_pipe": 3}, "did you mean 'num_pipes'"),
        ("PanFlute", {"num_pipes": 0}, "env.num_pipes: .* greater than or equal to 1"),
        ("PanFlute", {"num_pipes": "3"}, "env.num_pipes: .* integer"),
        ("PanFlute", {"spontaneous_reward": 1}, "boolean"),
        ("ButtonGrid", {"grid_size": 2, "num_buttons": 5}, "do not fit"),
        ("no_such_module:make", {}, "cannot import 'no_such_module'"),
        ("probes:Countr", {}, "did you mean 'Counter'"),
    ],
)
def test_bad_names_and_options_are_refused(name, options, message):
    with pytest.raises(EnvError, match=message):
        make(name, options)


def test_a_users_own_environments_file_can_be_named():
    Path("environments.py").write_text("from probes import Counter as Mine")
    assert make("environments:Mine", {"length": 4}).length == 4


def test_that_file_runs_once_unless_it_fails():
    Path("environments.py").write_text("class Mine: pass\nunfinished")
    with pytest.raises(EnvError, match="NameError"):
        import_object("environments:Mine")
    Path("environments.py").write_text("class Other: pass")
    assert import_object("environments:Other") is import_object("environments:Other")


def broken(**attributes):
    env = type("Broken", (Corridor,), attributes)()
    env.observation_space = attributes.get("observation_space", env.observation_space)
    return env


def stepping(**changes):
    return broken(step=lambda self, *args: Corridor.step(self, *args)._replace(**changes))


def counting(self, *arguments):
    self.t += 1
    return Corridor.step(self, *arguments)


_draws = itertools.count()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (object(), "has no reset, step"),
        (broken(observation_space=Box(0, 1, (4,))), r"shape \(3,\), but observation_space says \(4,\)"),
        (broken(action_space=2), "must be Discrete, .* of type int"),
        (broken(action_space=Discrete(0)), "empty"),
        (broken(time_limit=-1), "positive integer"),
        (broken(grid_shape=(2, 2, 1)), r"grid_shape must be .* with 3 entries, not \(2, 2, 1\)"),
        (broken(continuing=True), "yet it terminated"),
        (broken(reset=lambda self, key: Corridor.reset(self, key)[::-1]), r"returns \(state, obs\)"),
        (broken(step=lambda self, key, state, action: 1 if action else 0), r"line \d+: .*1 if action.*jnp.where"),
        (broken(step=lambda self, key, state, action: (state, 0)), "must return Step"),
        (broken(step=lambda self, key, state, action: 1 / 0), r"ZeroDivisionError: .*\(test_contract.py, line"),
        (stepping(reward=jnp.zeros(1)), "reward must be a scalar"),
        (stepping(reward=jnp.nan), "reward is NaN"),
        (stepping(metrics=False), "dict of metrics"),
        (stepping(obs=jnp.zeros(3)), "bool from reset, but float32 from step"),
        (stepping(state=0.5), r"state is int32\[\] from reset, but float32\[\] from step"),
        (stepping(state=(0, 0)), r"different structure: only reset gives state; only step gives state\[0\]"),
        (broken(step=counting, t=0), r"step changes self\.t"),
        (broken(step=lambda self, key, s, a: Step(s, jnp.ones(3, bool), next(_draws), False)), "same keys"),
    ],
)
def test_check_env_names_what_is_broken(env, message):
    with pytest.raises(InputError, match=message):
        worldmodel.check_env(env)


def test_check_env_describes_and_warns():
    report = worldmodel.check_env(Constant)
    assert "0 terminations, 800 truncations" in str(report)
    assert not report.warnings
    assert "no episode ended" in str(worldmodel.check_env(Counter))
    assert "every time-out is also a termination" in str(worldmodel.check_env(broken(time_limit=2)))


def test_an_unreachable_goal_and_a_count_on_self_are_warned_of():
    assert "no ending and no reward but -1" in str(worldmodel.check_env(stepping(reward=-1.0, terminated=False)))
    with pytest.warns(UserWarning, match=r"step changes self\.t"):
        build(make_plan(tiny(env={"name": broken(step=counting, t=0)})).points[0].config)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine.py:Mine", "name the module, not its file, as mine:"),
        ("mine.py", "your own is mine:ClassName"),
        ("elsewhere:Mine", "not installed, nor in .*; work in the folder that holds it"),
        ("mine:Mine", r"No module named 'absent' \(mine.py, line 1: import absent\)"),
    ],
)
def test_a_module_that_cannot_be_imported_comes_with_its_remedy(name, message):
    Path("mine.py").write_text("import absent")
    with pytest.raises(EnvError, match=message):
        make(name)


def test_the_listed_options_are_the_tasks_own():
    assert {name: default_options(name, make(name)) for name in BUILT_IN} == BUILT_IN_DEFAULTS
    assert {name for name in BUILT_IN if getattr(make(name), "continuing", False)} == set(CONTINUING)


def test_repeated_actions_lose_no_metric():
    class Unlocks:
        observation_space, action_space = Box(0, 9, (1,)), Discrete(2)

        def reset(self, key):
            return 0, jnp.zeros(1)

        def step(self, key, t, action):
            return Step(t + 1, jnp.zeros(1), 1.0, t == 2, {"achievement": t == 0, "term": 1.0, "success": t < 2})

    task, key = Task(Unlocks(), action_repeat=4), jax.random.key(0)
    outcome = task.step(key, task.reset(key)[0], jnp.int32(0))
    assert (outcome.reward, outcome.metrics) == (3, {"achievement": 1, "term": 3, "success": 1})
