import json
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import assert_same_trees, line_data

import worldmodel
from environments import Box, Discrete
from environments.spaces.spaces import Spaces
from worldmodel import InputError
from worldmodel.datasets.fitting import returns_to_go, transitions_of
from worldmodel.datasets.reading import read_recording
from worldmodel.datasets.spaces import inferred_spaces

SPACES = Spaces.of(Box(-np.inf, np.inf, (2,), "float32"), Box(-1, 1, (1,)))
DATA = line_data()
DATA["terminals"][9], DATA["timeouts"][9] = True, False


def npz(data, save=np.savez):
    save("data.npz", **data)
    return "data.npz"


def hdf5(data, path="data.hdf5", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in data.items():
            file.create_dataset(name, data=values, **(options if np.ndim(values) else {}))
    return path


def minari(data, folder="lab/line-v0", as_dict=False):
    episodes = {}
    for number, rows in enumerate(np.split(np.arange(40), 8)):
        obs, name = (
            np.vstack([data["observations"][rows], data["next_observations"][rows[-1]]]),
            f"episode_{number * 3}",
        )
        episodes |= (
            {f"{name}/observations/a": obs[:, 0], f"{name}/observations/b": obs[:, 1:]}
            if as_dict
            else {f"{name}/observations": obs}
        )
        own = {"actions": "actions", "rewards": "rewards", "terminations": "terminals", "truncations": "timeouts"}
        episodes |= {f"{name}/{key}": data[ours][rows] for key, ours in own.items()}
    hdf5(episodes, f"{folder}/data/main_data.hdf5")
    Path(folder, "data/metadata.json").write_text(json.dumps({"ref_min_score": "1", "ref_max_score": 3}))
    return folder


def renamed(data, **names):
    return {names.get(name, name): values for name, values in data.items()}


def without(data, *names):
    return {name: values for name, values in data.items() if name not in names}


def with_value(name, row, value, dtype=np.float64):
    values = DATA[name].astype(dtype)
    values[row] = value
    return DATA | {name: values}


def loaded(path, spaces=SPACES, limit=None):
    return transitions_of(read_recording(path, limit), spaces)[:8]


SAVED_AS = {
    "float64 and numbers for flags": lambda: npz({name: x.astype(np.float64) for name, x in DATA.items()}),
    "big-endian, in Fortran order": lambda: npz({name: np.asfortranarray(x, ">f4") for name, x in DATA.items()}),
    "columns": lambda: npz({name: x.reshape(40, -1) for name, x in DATA.items()} | {"actions": DATA["actions"][:, 0]}),
    "compressed": lambda: npz(DATA, np.savez_compressed),
    "unfinished": lambda: npz(with_value("timeouts", -1, 0)),
    "other names": lambda: npz(
        renamed(DATA, observations="obs", next_observations="next_obs", terminals="dones", timeouts="truncations")
    ),
    "dones at timeouts too": lambda: npz(without(DATA, "terminals") | {"Done": DATA["terminals"] | DATA["timeouts"]}),
    "dones and terminals": lambda: npz(without(DATA, "timeouts") | {"dones": DATA["terminals"] | DATA["timeouts"]}),
    "both flags at once": lambda: npz(with_value("timeouts", 9, 1)),
    "an unneeded pickle": lambda: npz(DATA | {"infos": np.array([{}] * 40), "states": np.zeros(3)}),
    "d4rl": lambda: hdf5(DATA | {"infos/qpos": np.zeros(3), "version": "one"}, compression="gzip"),
    "a misleading name": lambda: Path(hdf5(DATA)).rename("dätä set.npz"),
    "minari": lambda: minari(DATA),
    "minari's data folder": lambda: minari(DATA) + "/data",
    "minari with dicts": lambda: minari(DATA, as_dict=True),
    "a minari id": lambda: minari(DATA, "store/lab/line-v0").removeprefix("store/"),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_data_as_people_save_it_loads_the_same(way, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "store")
    expected = loaded(npz(DATA))
    assert_same_trees(loaded(SAVED_AS[way]()), expected)
    assert_same_trees(
        expected[:4], tuple(DATA[name] for name in ("observations", "actions", "rewards", "next_observations"))
    )


def cut_short(path):
    Path(path).write_bytes(Path(path).read_bytes()[:-200])
    return path


def raw(content):
    Path("data.npz").write_bytes(content)
    return "data.npz"


def linked():
    hdf5(DATA, "other.hdf5")
    with h5py.File(hdf5(without(DATA, "rewards")), "a") as file:
        file["rewards"] = h5py.ExternalLink("other.hdf5", "rewards")
    return "data.hdf5"


REFUSED = {
    "rewards is NaN in row 7": lambda: npz(with_value("rewards", 7, np.nan)),
    "obs is infinite.* in row 3": lambda: npz(renamed(with_value("observations", 3, 1e300), observations="obs")),
    "actions has 39 rows.* row 39": lambda: npz(DATA | {"actions": DATA["actions"][1:]}),
    "no column actions": lambda: npz(without(DATA, "actions")),
    "no column terminals": lambda: hdf5(without(DATA, "terminals")),
    "terminals must be 0 or 1, but is 0.5 in row 2": lambda: npz(with_value("terminals", 2, 0.5)),
    "actions is pickled": lambda: npz(DATA | {"actions": DATA["actions"].astype(object)}),
    "rewards holds <U": lambda: npz(DATA | {"rewards": DATA["rewards"].astype(str)}),
    "one number in each row": lambda: npz(DATA | {"rewards": np.zeros((40, 2))}),
    "is empty": lambda: npz({name: values[:0] for name, values in DATA.items()}),
    "obs and state could each": lambda: npz(renamed(DATA, observations="obs") | {"state": DATA["observations"]}),
    r"next_observations has rows of shape \[1\]": lambda: npz(DATA | {"next_observations": DATA["actions"]}),
    r"actions has shape \[2\] from row 0 on.* have \[1\]": lambda: npz(DATA | {"actions": DATA["observations"]}),
    "actions is .* in row 5, outside": lambda: npz(with_value("actions", 5, 1.1)),
    "data.npz: the file is cut short": lambda: cut_short(npz(DATA)),
    "data.hdf5: the file is cut short": lambda: cut_short(hdf5(DATA)),
    "it is a pickle": lambda: raw(pickle.dumps(DATA)),
    "it is empty": lambda: raw(b""),
    "rewards is a link": linked,
    "nothing is downloaded": lambda: "D4RL/door/human-v9",
    "not a Minari dataset": lambda: ".",
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_data_is_refused_by_column_and_row(message):
    with pytest.raises(InputError, match=message):
        loaded(REFUSED[message]())


def test_rewards_may_be_absent_wherever_the_columns_lie():
    columns = without(DATA, "rewards")
    for path in (npz(columns), hdf5({f"log/{name}": x for name, x in columns.items()})):
        recording = read_recording(path)
        assert (recording.has_rewards, recording.lengths.sum()) == (False, 40)


def test_values_that_the_environment_cannot_have():
    data = (
        DATA
        | {name: np.ones((40, 2)) for name in ("observations", "next_observations")}
        | {"actions": np.arange(40.0)[:, None] // 15}
    )
    rows = loaded(npz(data), Spaces.of(Box(-np.inf, np.inf, (2,), "bool"), Discrete(3)))
    assert (rows[0].dtype, rows[1].dtype, rows[1].shape) == (bool, np.int32, (40,))
    assert inferred_spaces(read_recording("data.npz"))[0].actions.space == Discrete(3)
    with pytest.raises(InputError, match="actions is 2 in row 30"):
        loaded("data.npz", Spaces.of(Box(-np.inf, np.inf, (2,), "bool"), Discrete(2)))
    with pytest.raises(InputError, match="observations has a value in row 0"):
        loaded(npz(DATA), Spaces.of(Box(-np.inf, np.inf, (2,), "bool"), Box(-1, 1, (1,))))


def test_a_file_that_would_unpack_past_the_memory_is_refused_unread():
    with h5py.File("huge.hdf5", "w") as file:
        for name in ("observations", "actions", "rewards", "terminals"):
            file.create_dataset(name, (10**13,), np.float32, chunks=(1000,))
    with pytest.raises(InputError, match=r"10,000,000,000,000 rows need .* GB"):
        read_recording("huge.hdf5")


@pytest.mark.parametrize("save", [npz, lambda data: npz(data, np.savez_compressed), hdf5])
def test_a_file_that_is_cut_anywhere_is_refused(save):
    path = Path(save(DATA))
    whole = path.read_bytes()
    for size in np.random.default_rng(0).integers(len(whole), size=40):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError):
            read_recording(path)


def recording_of(rewards, terminals=(), timeouts=None, limit=None, **more):
    rows = np.arange(len(rewards))
    data = {
        "observations": 1.0 * rows[:, None],
        "actions": np.repeat(rows[:, None], 3, 1) / [10, 20, 40],
        "rewards": rewards,
    }
    data |= {"terminals": np.isin(rows, terminals)} | (
        {} if timeouts is None else {"timeouts": np.isin(rows, timeouts)}
    )
    return read_recording(npz(data | more), limit)


def test_returns_worked_example():
    recording = recording_of([1, 2, 3, 0.5, 1, 4], [2], [5])
    np.testing.assert_allclose(returns_to_go(recording, 0.99, 1, 0, None), [5.9203, 4.97, 3, 5.4104, 4.96, 4], 1e-5)
    rows = transitions_of(recording, inferred_spaces(recording)[0])
    assert (rows.obs[:, 0].tolist(), rows.next_obs[:, 0].tolist()) == ([0, 1, 2, 3, 4], [1, 2, 2, 4, 5])
    assert (rows.terminated.tolist(), rows.truncated.tolist()) == ([0, 0, 1, 0, 0], [0, 0, 0, 0, 1])
    assert rows.has_next_action.tolist() == [1, 1, 0, 1, 1]
    np.testing.assert_allclose(rows.next_action, np.array([[1], [2], [0], [4], [5]]) / [10, 20, 40], 1e-6)

    sparse = returns_to_go(recording_of([0, 0, 1, 0, 0, 0], [2], [5]), 0.99, 10, -5, 0)
    np.testing.assert_allclose(sparse, [-5.0495, -0.05, 5, -500, -500, -500], 1e-5)
    np.testing.assert_allclose(
        returns_to_go(recording_of([-1, -1, -1, 0], [1], []), 0.5, 1, 0, -1), [-2, -2, -1, 0], atol=1e-6
    )


def test_where_episodes_end():
    assert recording_of(np.zeros(8), [1], limit=3).lengths.tolist() == [2, 3, 3]
    assert recording_of(np.zeros(3), [2], limit=3).terminals.tolist() == [False, False, True]
    d3rlpy = recording_of(np.zeros(5), [1, 2], episode_terminals=[0, 0, 1, 0, 1])
    assert (d3rlpy.lengths.tolist(), d3rlpy.terminals.tolist()) == ([3, 2], [0, 0, 1, 0, 0])


def test_d3rlpys_layout_by_episode():
    data = {"num_episodes": 2}
    for number, (length, terminated) in enumerate([(3, True), (2, False)]):
        data |= {f"{name}_{number}": np.ones((length, 1)) for name in ("observations", "actions", "rewards")}
        data[f"terminated_{number}"] = terminated
    recording = read_recording(hdf5(data))
    assert (recording.returns.tolist(), recording.terminals.tolist()) == ([3, 2], [0, 0, 1, 0, 0])


def test_the_command_summarises_and_says_what_it_inferred(cli):
    status, out, error = cli(
        "dataset", npz(without(DATA, "timeouts", "next_observations")), "--max-episode-steps", 5, "--json"
    )
    found = json.loads(out)
    assert (status, found["transitions"], found["episodes"], found["terminated_episodes"]) == (0, 40, 8, 1)
    assert found["mean_return"] == pytest.approx(DATA["rewards"].sum() / 8)
    assert ("cut at 5 steps" in error, "no next observations" in error) == (True, True)
    assert "shuffled" in cli("dataset", npz({name: values[::-1] for name, values in DATA.items()}))[2]
    assert (cli("dataset", npz(DATA))[2], worldmodel.describe_dataset(minari(DATA))["reference_scores"]) == ("", [1, 3])


@pytest.mark.parametrize(
    ("name", "rows", "episodes", "mean_return"),
    [
        ("pendulum_v1.1.0.h5", 99_500, 500, -180.48),
        ("cartpole_v1.1.0.h5", 99_866, 1582, 63.13),
        ("minari/D4RL/door/human-v2", 6729, 25, 802.81),
    ],
)
def test_real_datasets(cli, shared_data, name, rows, episodes, mean_return):
    found = json.loads(cli("dataset", shared_data / name, "--json")[1])
    assert (found["transitions"], found["episodes"], found["mean_return"]) == (
        rows,
        episodes,
        pytest.approx(mean_return, abs=0.01),
    )


def test_no_window_crosses_an_end_that_the_file_does_not_mark():
    data = line_data()
    np.savez("data.npz", **data | {"timeouts": np.zeros(40, bool)})
    recording = read_recording("data.npz")
    rows = transitions_of(recording, inferred_spaces(recording)[0])
    np.testing.assert_array_equal(rows.truncated, data["timeouts"])
