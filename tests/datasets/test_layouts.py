"""Other libraries' layouts give the same rows as ours, and a dataset is fitted to its task by name."""

import io
import warnings
from pathlib import Path

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from helpers import assert_same_trees
from PIL import Image

from environments import Box, Discrete
from environments.spaces.actions import Actions
from environments.spaces.frames import Frames
from environments.spaces.observations import Observations
from environments.spaces.spaces import Spaces
from worldmodel import InputError
from worldmodel.config.options.schema import EnvOptions
from worldmodel.datasets.fitting import transitions_of
from worldmodel.datasets.reading import read_recording
from worldmodel.loop.tasks import build_task
from worldmodel.migrations.spaces import FIRST_SPACES

# Eleven episodes, so that the tenth's name sorts before the second's. Those of 2 steps terminate; those of 3 time out.
LENGTHS = [2, 3] * 5 + [3]
EPISODES = [
    {
        "obs": np.float32(10 * number + np.arange(n + 1))[:, None],
        "action": np.ones(n, int),
        "reward": 1.0 + np.arange(n),
        "terminal": np.arange(n) == 1 if n == 2 else np.zeros(n, bool),
    }
    for number, n in enumerate(LENGTHS)
]
ENDS = np.isin(np.arange(1, sum(LENGTHS) + 1), np.cumsum(LENGTHS))
ROWS = {name: np.concatenate([x[name] for x in EPISODES]) for name in ("action", "reward", "terminal")}
ROWS |= {
    "obs": np.concatenate([x["obs"][:-1] for x in EPISODES]),
    "next_obs": np.concatenate([x["obs"][1:] for x in EPISODES]),
}
TIMEOUTS = ENDS & ~ROWS["terminal"]
SPACES = Spaces(Observations(Box(0, 999, (1,))), Actions(Discrete(2)))


def npz(columns, path="data.npz"):
    Path(path).parent.mkdir(exist_ok=True)
    np.savez(path, **columns)
    return path


def hdf5(columns):
    with h5py.File("data.hdf5", "w") as file:
        file.update(columns)
    return "data.hdf5"


def folder(change):
    for number, episode in enumerate(EPISODES):
        npz(change(episode), f"episodes/episode_{number}.npz")
    return "episodes"


def padded(episode, action, reward, **more):
    """With a row for each observation. `action` and `reward` are the zeros to add (before, after)."""
    last = np.append(False, episode["terminal"])
    flags = {"is_first": np.arange(len(last)) == 0, "is_terminal": last, "discount": 1.0 - last}
    columns = {
        "observation": episode["obs"],
        "action": np.pad(episode["action"], action),
        "reward": np.pad(episode["reward"], reward),
    }
    return columns | {name: flags[name] for name in more}


def without(*names):
    return {name: values for name, values in ROWS.items() if name not in names}


LAYOUTS = {
    "indices": lambda: npz(
        {
            "obs": np.concatenate([x["obs"] for x in EPISODES]),
            "acts": ROWS["action"],
            "rews": ROWS["reward"],
            "indices": np.cumsum(LENGTHS)[:-1],
            "terminal": np.array(LENGTHS) == 2,
        }
    ),
    "indices of something else": lambda: npz(ROWS | {"timeouts": TIMEOUTS, "indices": np.arange(len(ENDS))}),
    "episode_starts": lambda: npz(ROWS | {"episode_starts": np.roll(ENDS, 1)}),
    "time_outs": lambda: npz(without("terminal") | {"dones": ENDS, "time_outs": TIMEOUTS}),
    "time_outs among terminals": lambda: npz(ROWS | {"terminal": ENDS, "time_outs": TIMEOUTS}),
    "TimeLimit.truncated": lambda: hdf5(without("terminal") | {"dones": ENDS, "infos/TimeLimit.truncated": TIMEOUTS}),
    "in a group": lambda: hdf5({f"logs/monday/{name}": x for name, x in (ROWS | {"timeouts": TIMEOUTS}).items()}),
    "a group each": lambda: hdf5(
        {f"data/demo_{n}/{name}": x for n, each in enumerate(EPISODES) for name, x in each.items()}
    ),
    "a file each": lambda: folder(dict),
    "one flag for each file": lambda: folder(lambda x: x | {"terminal": x["terminal"][-1]}),
    "ExORL": lambda: folder(lambda x: padded(x, (1, 0), (1, 0), discount=1)),
    "DreamerV3": lambda: folder(lambda x: padded(x, (0, 1), (1, 0), is_first=1, is_terminal=1)),
    "RLDS": lambda: folder(lambda x: padded(x, (0, 1), (0, 1), is_first=1, is_terminal=1)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_rows(layout):
    found, expected = (
        transitions_of(read_recording(x), SPACES)[:8]
        for x in (LAYOUTS[layout](), npz(ROWS | {"timeouts": TIMEOUTS}, "ours.npz"))
    )
    assert_same_trees(found, expected)


def test_with_only_starts_the_limit_says_which_episodes_terminated():
    path = npz(without("terminal") | {"episode_starts": np.roll(ENDS, 1)})
    assert (read_recording(path, 3).terminals == ROWS["terminal"]).all()
    assert (read_recording(path).terminals.any(), "marks no terminals" in read_recording(path).notes[0]) == (
        False,
        True,
    )


def test_a_run_of_the_first_release_finds_its_data_as_it_did():
    path = LAYOUTS["time_outs"]()
    assert (
        read_recording(path, migrated=FIRST_SPACES).checksum
        == read_recording(npz(without("terminal") | {"dones": ENDS}, "old.npz")).checksum
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: hdf5({f"{part}/{name}": x for part in ("train", "test") for name, x in ROWS.items()}),
            "groups test, train each hold rewards",
        ),
        (lambda: folder(lambda x: x | {"action": x["action"][1:]}), r"actions of episode 0 has shape \[1\], not \[2\]"),
        (lambda: folder(lambda x: {"obs": x["obs"]}), "episode_0.npz has no column actions"),
        (lambda: npz(without("terminal") | {"indices": [5, 2]}), "indices must be rising rows"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(make, message):
    with pytest.raises(InputError, match=message):
        read_recording(make())


@pytest.mark.parametrize(
    ("stored", "dtype", "indices"),
    [([1, 3], "int64", [0, 2]), ([0, 2], "int64", [0, 2]), ([1, 2], "int64", [0, 1]), ([1, 2], "int32", [1, 2])],
)
def test_actions_from_one_are_told_from_the_first_releases_indices(stored, dtype, indices):
    columns = dict.fromkeys(("observations", "next_observations", "rewards", "terminals", "timeouts"), np.zeros(2))
    spaces = Spaces(SPACES.observations, Actions(Discrete(3, start=1)))
    rows = transitions_of(read_recording(npz(columns | {"actions": np.array(stored, dtype)})), spaces, notes := [])
    assert (rows.action.tolist(), bool(notes)) == (indices, stored == indices)


def test_single_frames_are_stacked_within_their_episodes():
    spaces = Spaces(SPACES.observations, SPACES.actions, frames=Frames(2, (1,)))
    rows = transitions_of(read_recording(folder(dict)), spaces)
    assert (rows.obs[:4].tolist(), rows.next_obs[1].tolist()) == ([[0, 0], [0, 1], [10, 10], [10, 11]], [1, 2])


class Camera(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(
        view=gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8),
        order=gymnasium.spaces.Text(9),
        depth=gymnasium.spaces.Box(0, 9),
    )
    action_space = gymnasium.spaces.Discrete(2)
    VIEWS = np.uint8([np.zeros((32, 32, 3)), np.arange(32 * 32 * 3).reshape(32, 32, 3) % 251])

    def reset(self, *, seed=None, options=None):
        return {"view": self.VIEWS[0], "order": "go", "depth": np.float32([5])}, {}

    def step(self, action):
        return self.reset()[0] | {"view": self.VIEWS[action]}, 1.0, True, False, {}


@pytest.mark.parametrize(("storage", "action"), [("hdf5", 0), ("hdf5", 1), ("arrow", 1)])
def test_minaris_jpegs_are_decoded_and_its_entries_found_by_name(storage, action, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    recorder = minari.DataCollector(Camera(), data_format=storage)
    recorder.reset()
    recorder.step(action)
    with warnings.catch_warnings(action="ignore"):
        recorder.create_dataset("camera-v0")
    recording, jpeg = read_recording("camera-v0"), io.BytesIO()
    assert ["JPEG" in recording.notes[0], "`order` is left out" in recording.notes[1]] == [True, True]
    Image.fromarray(Camera.VIEWS[action]).save(jpeg, "JPEG")
    wanted = {"depth": Box(0, 9, (1,)), "view": Box(0, 255, (32, 32, 3), "uint8")}
    rows = transitions_of(recording, Spaces(Observations(wanted), SPACES.actions))
    np.testing.assert_array_equal(rows.next_obs[0], np.append(5, Image.open(jpeg)))
    with pytest.raises(InputError, match=r"no entry speed.*its entries: view, depth"):
        transitions_of(recording, Spaces(Observations({"speed": Box(0, 9, (1,))}), SPACES.actions))


@pytest.mark.parametrize(
    ("name", "task", "shape", "set_entries"),
    [("lake", "FrozenLake-v1", (18, 16), 1), ("jack", "Blackjack-v1", (9, 45), 3)],
)
def test_an_older_minaris_discrete_observations_fit_their_task(faults, name, task, shape, set_entries):
    recording = read_recording(faults / f"data/minari-discrete-observations/{name}-v0")
    obs = transitions_of(recording, build_task(EnvOptions(name=f"gymnasium/{task}")).spaces).obs
    assert (obs.shape, set(obs.sum(axis=1))) == (shape, {set_entries})


def test_an_older_minaris_dict_has_its_own_order_except_for_the_first_release(faults):
    now, then = (
        read_recording(faults / "data/minari-dict-order/tank-v0", migrated=x).observations[0]
        for x in (None, FIRST_SPACES)
    )
    assert (now.tolist(), then.tolist()) == ([100, 0], [0, 100])
