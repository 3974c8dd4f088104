"""What a stored policy or model does with the inputs that a real machine gives it."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_trees, tiny, tiny_soft, untrained

import worldmodel
from environments import Box, Step
from worldmodel import InputError
from worldmodel.trained.dream.model import WorldModel

KEY, PENDULUM = jax.random.key(0), {"name": "gymnax/Pendulum-v1"}
READINGS = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
COLUMNS = ["room", "meter", "wind"]
REMEMBERING = {
    "recurrent": tiny("rssm", PENDULUM, agent__learner__kind="actor_critic"),
    "stack": tiny_soft("sac", PENDULUM | {"frame_stack": 3}),
}


@pytest.mark.parametrize("kind", REMEMBERING)
def test_a_reading_that_is_not_finite_raises_and_changes_nothing(kind):
    policy = untrained(REMEMBERING[kind])
    undisturbed = type(policy)(policy.actor, {0: policy.state()})
    for reading, bad in zip(READINGS, (np.nan, -np.inf, 9.9e37, None), strict=True):
        with pytest.raises(InputError, match=r"finite.*entry 1 is"):
            policy([0.0, bad, 0.0], first=True)
        np.testing.assert_array_equal(policy(reading), undisturbed(reading))
    with pytest.raises(InputError, match="entry 2 of row 1 is nan"):
        policy.step(None, np.array([[0, 0, 0], [0, 0, np.nan]]), KEY)


@pytest.mark.parametrize("kind", REMEMBERING)
def test_under_jit_such_a_row_keeps_its_memory_and_its_last_action(kind):
    step = jax.jit(untrained(REMEMBERING[kind]).step)
    memory, before = step(None, READINGS[:2], KEY)
    broken = np.stack([np.full(3, np.nan, np.float32), READINGS[2]])
    kept, actions = step(memory, broken, KEY)
    assert_same_trees(*(jax.tree.map(lambda x: x[0], each) for each in (kept, memory)))
    np.testing.assert_array_equal(actions, [before[0], step(memory, READINGS[1:3], KEY)[1][1]])

    memory, actions = step(None, broken, KEY)
    assert actions[0] == 0, "an episode has no last action at its start"
    np.testing.assert_allclose(step(memory, READINGS[:2], KEY)[1][0], before[0], rtol=1e-5)


def test_a_model_refuses_what_is_not_finite():
    model = WorldModel(untrained(REMEMBERING["recurrent"]))
    state = model.encode(READINGS[0])
    calls = (
        lambda: model.encode([0, np.nan, 0]),
        lambda: model.encode(READINGS[0], state * np.nan, [0.0]),
        lambda: model.imagine(state * np.nan, [0.0]),
        lambda: model.decode(state * np.nan),
    )
    for call in calls:
        with pytest.raises(InputError, match="finite"):
            call()


class Serials:
    observation_space, action_space = Box(0, 2**40, (1,), np.int64), Box(-1, 1, (1,))

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, key, state, action):
        return Step(0, jnp.zeros(1), 0.0, False)


def test_a_large_whole_number_does_not_wrap_around():
    policy = untrained(tiny_soft("td3", {"name": Serials}))
    assert policy(np.array([2**32])) == policy(np.array([2.0**32])) != policy(np.array([0]))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A log, and the run folder of a policy that learned from it."""
    folder = tmp_path_factory.mktemp("table")
    names = [*COLUMNS, "valve", "fan", "reward"]
    frame = pd.DataFrame(np.random.default_rng(0).uniform(-1, 1, (60, 6)).round(3), columns=names)
    frame.to_csv(folder / "log.csv", index=False)
    dataset = {"path": str(folder / "log.csv"), "observations": COLUMNS, "actions": names[3:5], "reward": "reward"}
    config = tiny("ensemble", agent__learner={"kind": "sac"}, steps=0, offline_updates=4, num_seeds=1)
    dataset |= {"action_low": -1, "action_high": 1}
    worldmodel.train(config | {"env": None, "dataset": dataset}, folder / "run", progress=False)
    return frame, folder / "run"


class Room(Serials):
    observation_space, action_space = Box(-9, 9, (3,)), Box(-1, 1, (2,))

    def reset(self, key):
        return 0, jnp.zeros(3)

    def step(self, key, state, action):
        return Step(0, jnp.zeros(3), 0.0, False)


@pytest.mark.parametrize("env", [None, Room])
def test_a_row_of_a_table_is_read_by_name(table, env):
    frame, policy = table[0], worldmodel.load_policy(table[1], env=env)
    right = policy(frame[COLUMNS].to_numpy())
    assert not np.allclose(right, policy(frame[COLUMNS[::-1]].to_numpy()), rtol=1e-3)
    backwards, wider = frame[COLUMNS[::-1]], frame[frame.columns[::-1]].assign(time="noon").rename(columns=str.upper)
    for given in (backwards, wider):
        for rows in (given, given.to_records(), given.to_dict("list")):
            np.testing.assert_array_equal(policy(rows), right)
        for row in (given.iloc[0], given.iloc[0].to_dict(), next(given.itertuples(index=False))):
            np.testing.assert_array_equal(policy(row), policy(frame[COLUMNS].to_numpy()[0]))
    np.testing.assert_array_equal(policy(pd.DataFrame(frame[COLUMNS].to_numpy())), right, "it has no names")
    for row, message in (
        (frame[["room", "valve", "wind"]].iloc[0], "no entry meter"),
        (frame[[*COLUMNS, "room"]].iloc[0], "two entries room"),
        (backwards.assign(wind=np.nan).iloc[0], "is nan"),
    ):
        with pytest.raises(InputError, match=message):
            policy(row)


def test_a_model_reads_observations_and_actions_by_name(table):
    frame, model = table[0][:3], worldmodel.load_model(table[1])
    state = model.encode(frame[COLUMNS[::-1]].iloc[0])
    np.testing.assert_allclose(state, frame[COLUMNS].iloc[0], rtol=1e-6)
    by_name, by_place = (
        model.imagine(state, x, key=KEY) for x in (frame[["fan", "valve"]], frame[["valve", "fan"]].to_numpy())
    )
    assert_same_trees(by_name, by_place)


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """A run that is evaluated on another task than it learned on."""
    folder = tmp_path_factory.mktemp("played")
    config = tiny("observation", num_seeds=1, steps=20, eval__env={"name": "OpenGrid", "grid_size": 3})
    worldmodel.train(config, folder, progress=False)
    return folder


USES = {
    "load_policy": lambda run, changes: worldmodel.load_policy(run, overrides=changes),
    "eval": lambda run, changes: worldmodel.evaluate_run(run, overrides=changes),
    "dream": lambda run, changes: worldmodel.dream_run(run, overrides=changes, episodes=2),
    "collect": lambda run, changes: worldmodel.collect(run, 5, overrides=changes),
}


@pytest.mark.parametrize(
    ("option", "value", "read_by"),
    [
        ("steps", 99, []),
        ("seed", 5, []),
        ("loop", {"buffer_size": 99}, []),
        ("agent.learner.lr", 0.5, []),
        ("agent.batch_size", 4, []),
        ("Agent.Learner.Gamma", 0.5, ["dream"]),
        ("agent.learner.temperature", 5.0, ["load_policy", "dream"]),
        ("agent.model.next_obs", "mode", ["dream"]),
        ("agent.planner.kind", "mcts", list(USES)),
        ("env.sticky_actions", 0.1, ["collect"]),
        ("eval.env.sticky_actions", 0.1, ["eval", "dream"]),
        ("eval.episodes", 3, ["eval"]),
        ("steps", 20, list(USES)),  # the run's own
    ],
)
def test_an_override_is_refused_where_it_has_no_effect(played, monkeypatch, option, value, read_by):
    class Accepted(Exception):
        pass

    def accepted(*_):
        raise Accepted

    monkeypatch.setattr("worldmodel.trained.stored.Policy", accepted)
    for name, use in USES.items():
        outcome = pytest.raises(InputError, match=f"{option.lower()}.*no effect")
        with pytest.raises(Accepted) if name in read_by else outcome:
            use(played, {option: value})


def test_a_stored_policys_bounds_and_rows_cannot_be_overridden(table):
    with pytest.raises(InputError, match=r"dataset\.action_high: has no effect.*train again"):
        worldmodel.load_policy(table[1], overrides={"dataset.action_high": 0.5})
    with pytest.raises(InputError, match=r"dataset\.holdout: has no effect"):
        worldmodel.evaluate_run(table[1], overrides={"dataset.holdout": 0.5})
    with pytest.raises(InputError, match="steps: has no effect on random play"):
        worldmodel.collect(tiny(), 5, random=True, overrides={"steps": 99})
