"""Tables as people save them."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import worldmodel
from worldmodel import InputError
from worldmodel.data_frames import as_path
from worldmodel.datasets.reading import read_recording
from worldmodel.datasets.spaces import inferred_spaces

COLUMNS = {"observations": "température,p", "actions": "valve", "episode": "batch"}
_NUMBERS = np.random.default_rng(0).normal(0, 30, (3, 24)).round(2)
TABLE = pd.DataFrame(
    {"time": pd.date_range("2024-01-11 23:59:50", periods=24, freq="s"), "batch": np.repeat([7, 10], 12)}
    | dict(zip(("température", "p", "valve"), _NUMBERS, strict=True))
)
CLEAN = TABLE.to_csv(index=False)
HEADER, *ROWS = CLEAN.splitlines()


def read(content, **options):
    if not isinstance(content, pd.DataFrame):
        Path("log.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_recording(as_path(content) if isinstance(content, pd.DataFrame) else "log.csv", **COLUMNS | options)


def written(frame=TABLE, **options):
    return frame.to_csv(index=False, **options)


def parquet():
    TABLE.to_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


SAME = {
    **{encoding: CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le")},
    **{f"parted by {x!r}": written(sep=x) for x in "\t;|"},
    "aligned by spaces": TABLE.drop(columns="time").to_string(index=False),
    "decimal commas": written(sep=";", decimal=","),
    "quoted decimal commas": written(decimal=","),
    "CRLF, and blank lines": CLEAN.replace("\n", "\r\n\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "trailing commas": CLEAN.replace("\n", ",\n") + ",,,,,\n",
    "spaces and capitals": CLEAN.replace(",", ", ").replace("valve", "Valve "),
    "a title and units": "\n".join(['Line 3, "north', "2024", "", HEADER, "s,,°C,bar,%", *ROWS]),
    "a row of totals": CLEAN + "Total,," + ",".join(f"{x:.2f}" for x in _NUMBERS.sum(axis=1)),
    "months by name": written(TABLE[::-1], date_format="%d %b %Y %H:%M:%S"),
    "months first, by name": written(TABLE[::-1], date_format="%b %d, %Y %H:%M:%S"),
    "a header behind #": "# " + CLEAN,
    "with pandas' index": TABLE.to_csv(),
    "newest first": written(TABLE[::-1]),
    "shuffled": written(TABLE.sample(frac=1, random_state=0)),
    "day first": written(TABLE[::-1], date_format="%d.%m.%Y %H:%M:%S"),
    "machines in turn": written(TABLE.drop(columns="time").iloc[np.arange(24).reshape(2, 12).T.ravel()]),
    "an episode named once": written(TABLE.assign(batch=["a", *[""] * 11, "b", *[""] * 11])),
    "more cells than names": "\n".join([HEADER, *(f"{row},1.5,2.5," for row in ROWS)]),
    "Parquet": parquet(),
    "a DataFrame": TABLE[::-1].set_index("time"),
}


@pytest.mark.parametrize("how", SAME)
def test_the_same_steps_however_it_was_saved(how):
    found, kept = read(SAME[how]), np.delete(np.arange(23), 11)
    np.testing.assert_array_equal(found.observations, np.float32(_NUMBERS[:2, kept].T))
    np.testing.assert_array_equal(found.next_observations, np.float32(_NUMBERS[:2, kept + 1].T))
    np.testing.assert_array_equal(found.actions[:, 0], np.float32(_NUMBERS[2, kept]))
    assert (found.lengths.tolist(), found.has_rewards) == ([11, 11], False)


@pytest.mark.parametrize("header", [False, True, list("01234")])
def test_columns_go_by_number(header):
    assert read(written(header=header), observations="2,3", actions=4, episode=1).checksum == read(CLEAN).checksum


def test_another_encoding_is_read_when_it_is_named():
    assert read(CLEAN.encode("cp1252"), encoding="cp1252").checksum == read(CLEAN).checksum


def with_cell(value, row=3, column="p"):
    return written(TABLE.astype({column: object}).assign(**{column: lambda x: x[column].where(x.index != row, value)}))


@pytest.mark.parametrize(
    ("content", "lengths", "note"),
    [
        (with_cell(""), [2, 7, 11], "2 steps have an empty cell, the first in line 5"),
        (with_cell("#N/A", column="valve"), [3, 7, 11], "empty cell, the first in line 5"),
        (written(TABLE.drop([3, 4])), [2, 6, 11], "time has 1 gaps, the first before line 5"),
        (written(TABLE.assign(time=np.cumsum([1, 2, 1.4] * 8))), [11, 11], "uneven"),
        (written(TABLE.assign(time=[*range(12), *range(12)], batch=0)), [11, 11], "starts again 1 times"),
    ],
)
def test_nothing_is_learned_across_a_gap(content, lengths, note):
    found = read(content)
    assert found.lengths.tolist() == lengths and note in " ".join(found.notes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_cell("Bad"), "p is 'Bad' in line 5, which is no number"),
        (with_cell("inf"), "p is infinite.*line 5"),
        (with_cell("1,234"), "decimals or thousands"),
        (with_cell("1,5"), "beside decimal commas"),
        (written(header=False), "no header.*by number"),
        (CLEAN.replace("valve", "valves"), "no column 'valve'; did you mean 'valves'"),
        (CLEAN.replace("time", "p"), "both called p"),
        (written(TABLE.assign(p=np.nan)), "p is empty"),
        (TABLE.drop(columns="time").to_csv(index_label=False), "5 cells, and its header 4 names"),
        (written(TABLE.assign(time=[1, 2, 0] * 8)), "goes back in line 4, and repeats"),
        (CLEAN.encode("cp1252"), "--encoding cp1252"),
        (HEADER, "no row of numbers"),
    ],
)
def test_what_is_unclear_is_named(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_the_soldering_irons_columns_are_not_shifted(shared_data):
    path = shared_data / "logs/Measurement_WellerToJBC.csv"
    found = read_recording(path, observations="temperature", actions="setpoint")
    assert (found.observations[0, 0], found.actions[0, 0]) == pytest.approx((199.438, 335.926))
    assert all(words in " ".join(found.notes) for words in ("5 cells", "uneven", "far from its other values"))


@pytest.mark.parametrize(
    ("valve", "bounds", "expected"),
    [
        ([0, 37, 100], {}, (0, 100)),
        ([-2, 0.5, 9], {}, (-2, 9)),
        ([5, 6, 7], {"low": [0], "high": [10]}, (0, 10)),
        ([0, 1, 1], {}, 2),
    ],
)
def test_the_actions_bounds_are_the_datas_own_unless_given(valve, bounds, expected):
    space = inferred_spaces(read(TABLE.assign(valve=valve * 8)), **bounds)[0].actions.space
    assert (space.n if expected == 2 else (space.low, space.high)) == expected


def test_arrays_of_one_sign_have_their_own_bounds_but_not_in_a_stored_run():
    np.savez("log.npz", observations=np.zeros((3, 1)), actions=[2.5, 50, 99], terminals=np.zeros(3))
    spaces = (inferred_spaces(read_recording("log.npz"), legacy=legacy)[0].actions.space for legacy in (False, True))
    assert [(x.low, x.high) for x in spaces] == [(2.5, 99), (-99, 99)]


def test_a_reward_is_a_column_or_a_function():
    by_column = worldmodel.describe_dataset(TABLE, **COLUMNS, reward="p")
    by_function = worldmodel.describe_dataset(TABLE, **COLUMNS, reward=lambda obs, *_: obs[:, 1])
    assert (
        by_column["mean_return"]
        == by_function["mean_return"]
        == pytest.approx(np.delete(_NUMBERS[1], [11, 23]).sum() / 2)
    )
    with pytest.raises(InputError, match="one number for each of 22 rows"):
        worldmodel.describe_dataset(TABLE, **COLUMNS, reward=lambda *_: 1.0)
    with pytest.raises(InputError, match=r"no column rewards.*fit"), pytest.warns(UserWarning):
        worldmodel.train({"dataset": {"path": TABLE, **COLUMNS}})
