"""On random nested spaces, the environment, `collect`, Minari and `load_policy` all agree with Gymnasium's flatten."""

import warnings
from functools import partial

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from helpers import tiny, tiny_soft

import worldmodel
from environments.spaces.spaces import Spaces
from worldmodel.config.options.schema import EnvOptions
from worldmodel.datasets.fitting import transitions_of
from worldmodel.datasets.reading import read_recording
from worldmodel.loop.tasks import build_task

LENGTH, ROWS = 4, 12


def random_space(random, depth, reals=True, most=3):
    kind = random.integers(5 + 4 * bool(depth)) if reals else random.integers(1, 5 + 2 * bool(depth))
    shape, start = tuple(random.integers(1, most, random.integers(1, 3)).tolist()), int(random.integers(-2, 3))
    if kind < 5:
        return [
            spaces.Box(start, start + 0.7, shape, random.choice([np.float32, np.float64])),
            spaces.Box(start, start + 2, shape, np.int64),
            spaces.Discrete(int(random.integers(2, 5)), start=start),
            spaces.MultiDiscrete(random.integers(2, 4, 2), start=[start, 1]),
            spaces.MultiBinary(2),
        ][kind]
    inner = [random_space(random, depth - 1, reals, most) for _ in range(random.integers(1, most + 1))]
    return (
        spaces.Tuple(inner)
        if kind % 2
        else spaces.Dict(list(zip(random.permutation(list("abz")).tolist(), inner, strict=False)))
    )


def leaves(space, value):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return [leaf for key in keys for leaf in leaves(space[key], value[key])]
    return [(space, value)]


def numbers(space, value):
    return np.concatenate([np.ravel(x) for _, x in leaves(space, value)])


class Anything(gymnasium.Env):
    """Shows random observations, rules out one value of each whole number, and logs all that happens."""

    def __init__(self, case, log):
        random, self.log = np.random.default_rng(case), log
        self.observation_space = random_space(random, 2)
        self.action_space = random_space(random, 1, reals=case % 2, most=2)
        self.is_masked = case % 4 < 2
        self.counts = np.concatenate(
            [self._counts(x) for x, _ in leaves(self.action_space, self.action_space.sample())]
        )

    @staticmethod
    def _counts(space):
        """How many values each number takes; 0 for a real one."""
        if isinstance(space, spaces.Box):
            return np.full(space.low.size, 3 * (space.dtype == np.int64))
        return (
            np.full(2, 2)
            if isinstance(space, spaces.MultiBinary)
            else np.ravel(getattr(space, "nvec", None) if space.shape else space.n)
        )

    def is_legal(self, action):
        lows = [
            np.broadcast_to(getattr(x, "start", getattr(x, "low", 0)), x.shape).ravel()
            for x, _ in leaves(self.action_space, action)
        ]
        chosen = (numbers(self.action_space, action) - np.concatenate(lows))[self.counts > 0]
        return self.action_space.contains(action) and not (self.is_masked and (chosen == self.ruled_out).any())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self._shown()

    def step(self, action):
        assert self.is_legal(action), action
        before, self.steps = self.flat, self.steps + 1
        obs, info = self._shown()
        self.log.append((before, numbers(self.action_space, action), self.flat))
        return obs, 1.0, False, self.steps == LENGTH, info

    def _shown(self):
        obs, counts = self.observation_space.sample(), self.counts[self.counts > 0]
        self.flat, self.ruled_out = spaces.flatten(self.observation_space, obs), self.np_random.integers(counts)
        mask = [flag != out for count, out in zip(counts, self.ruled_out, strict=True) for flag in range(count)]
        return obs, {"action_mask": np.array(mask)} if self.is_masked and mask else {}


def assert_rows(log, *columns):
    for logged, column in zip(zip(*log, strict=True), columns, strict=True):
        np.testing.assert_allclose(np.reshape(column, (len(log), -1)), logged, atol=1e-6)


def assert_trains_on(path, case, log):
    task = build_task(EnvOptions(name=partial(Anything, case, [])))
    spaces = Spaces.from_json(task.spaces.to_json())
    assert spaces.to_json() == task.spaces.to_json()
    rows = transitions_of(read_recording(path), spaces)
    assert_rows(log, rows.obs, task.actions.numbers(rows.action), rows.next_obs)
    assert rows.truncated.tolist() == [row % LENGTH == LENGTH - 1 for row in range(ROWS)]
    if task.masked_actions:
        assert rows.action_mask[np.arange(ROWS), rows.action].all()
        assert not rows.action_mask.all(axis=1).any()


@pytest.mark.parametrize("case", range(48))
def test_what_minari_recorded_is_what_the_environment_showed(case, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = Anything(case, log := [])
    env.action_space.seed(case)
    recorder = minari.DataCollector(env, record_infos=True, data_format=("hdf5", "arrow", "parquet")[case % 3])
    for row in range(ROWS):
        if row % LENGTH == 0:
            recorder.reset(seed=row)
        recorder.step(next(filter(env.is_legal, (env.action_space.sample() for _ in range(10_000)))))
    with warnings.catch_warnings(action="ignore"):
        recorder.create_dataset("anything-v0")
    assert_trains_on("anything-v0", case, log)


@pytest.mark.parametrize("case", range(100, 104))
def test_collect_and_the_policy_speak_the_environments_own_terms(case):
    env = {"name": partial(Anything, case, log := [])}
    config = tiny_soft("sac", env) if case % 2 else tiny(env=env)
    if case % 2 and isinstance(Anything(case, []).action_space, spaces.Discrete):
        config = tiny(env=env)
    config |= {"num_seeds": 1, "steps": 20}
    data = worldmodel.collect(config, ROWS, "data.npz", random=True)
    assert_rows(played := log[1 : ROWS + 1], data["observations"], data["actions"], data["next_observations"])
    assert_trains_on("data.npz", case, played)

    worldmodel.train(config, "run", progress=False)
    policy, live = worldmodel.load_policy("run", env=env["name"]), Anything(case, [])
    obs, info = live.reset(seed=1)
    for _ in range(LENGTH):
        flat = (
            live.flat.reshape(live.observation_space.shape)
            if isinstance(live.observation_space, spaces.Box)
            else live.flat
        )
        action, from_flat = (policy(given, action_mask=info.get("action_mask")) for given in (obs, flat))
        np.testing.assert_array_equal(numbers(live.action_space, action), numbers(live.action_space, from_flat))
        obs, *_, info = live.step(action)
