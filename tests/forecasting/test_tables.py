"""Tables as people save them."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io

import worldmodel
from environments.spaces.spaces import Spaces
from worldmodel import InputError
from worldmodel.config.data_frames import as_path
from worldmodel.datasets.reading import read_recording
from worldmodel.datasets.spaces import inferred_spaces
from worldmodel.migrations.spaces import FIRST_SPACES

COLUMNS = {"observations": "température,p", "actions": "valve", "episode": "batch"}
_NUMBERS = np.random.default_rng(0).normal(0, 30, (3, 24)).round(2)
TABLE = pd.DataFrame(
    {"time": pd.date_range("2024-01-11 23:59:50", periods=24, freq="s"), "batch": np.repeat([7, 10], 12)}
    | dict(zip(("température", "p", "valve"), _NUMBERS, strict=True))
)
NUMERIC = {name: column.to_numpy() for name, column in TABLE.drop(columns="time").items()}
CLEAN = TABLE.to_csv(index=False)
HEADER, *ROWS = CLEAN.splitlines()


def read(content, **options):
    if not isinstance(content, pd.DataFrame):
        Path("log.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_recording(as_path(content) if isinstance(content, pd.DataFrame) else "log.csv", **COLUMNS | options)


def written(frame=TABLE, **options):
    return frame.to_csv(index=False, **options)


def parquet(frame=TABLE):
    frame.to_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def workbook(rows_above=0, **sheets):
    with pd.ExcelWriter(buffer := io.BytesIO(), engine="openpyxl") as book:
        for name, frame in sheets.items():
            frame.to_excel(book, sheet_name=name, index=False, startrow=rows_above)
    return buffer.getvalue()


def matlab(variables):
    scipy.io.savemat(buffer := io.BytesIO(), variables)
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
    "Parquet with times of day": parquet(TABLE.assign(time=TABLE.time.dt.time)),
    "a workbook": workbook(notes=pd.DataFrame({"by": ["line 3"]}), log=TABLE),
    "a workbook with a title": workbook(5, log=TABLE[::-1]),
    "MATLAB's vectors": matlab({"Ts": 1, **NUMERIC}),
    "a DataFrame with lists": TABLE.assign(unused=[[1]] * 24),
    "a long preamble": "".join(f"setting {n}: {n}\n" for n in range(300)) + "channels: p, valve\n" + CLEAN,
    "R's row names": TABLE.set_axis(map(str, range(5, 53, 2))).to_csv(index_label=False, quoting=2),
    "bare row names": TABLE.drop(columns="time").to_csv(index_label=False),
    "ditto marks": written(TABLE.assign(note="")).replace(",\n", ',"\n', 5),
    "two ditto marks in a row": "\n".join([f"a,b,{HEADER}", *(f'",",{row}' for row in ROWS)]),
    "a note of two lines": written(TABLE.assign(note=["valve 2,\nstuck", '5" pipe'] * 12)),
    "a unit of 1": "\n".join([HEADER, "-,-,°C,bar,1", *ROWS]),
    "summaries, and no time": written(TABLE.assign(time="")) + "Average,,1.5,2.5,3.5\nMax,,4,5,6\n",
    "a nameless index of text": TABLE.drop(columns="time").set_axis(TABLE.time.astype(str).to_numpy())[::-1],
    "MATLAB's cells of dates": matlab({name: x.to_numpy() for name, x in TABLE.astype({"time": str})[::-1].items()}),
    "a footer": CLEAN + "End of export\nMean,,1.5,2.5,3.5\n",
    "a last line cut short": CLEAN + "2024-01-12 00:00:14,10,3",
    "a row written twice": written(TABLE.iloc[[*range(6), *range(5, 24)]]),
    "a row that came late": written(TABLE.iloc[[0, 1, 3, 2, *range(4, 24)]]),
    "a meter beside no time": written(TABLE.drop(columns="time").assign(energy=np.abs(_NUMBERS[0]).cumsum())),
    "episodes 1.1 and 1.10": written(TABLE.drop(columns="time").assign(batch=np.repeat(["1.1", "1.10"], 12))),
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
        *((with_cell(x), [2, 7, 11], f"p is {x} in 1 rows") for x in ("-999", "9999", "-32768", "3.4e+38", "1.5e+07")),
        (with_cell("-1e8", column="valve"), [3, 7, 11], "valve is -1e+08"),
        (written(TABLE.assign(p=TABLE.p.where(TABLE.index < 15))), [11, 2], "with no value for p are left out: 9"),
        (written(TABLE.assign(time=[*range(12), *range(12)], batch=0)), [11, 11], "starts again 1 times"),
    ],
)
def test_nothing_is_learned_across_a_gap(content, lengths, note):
    found = read(content)
    assert found.lengths.tolist() == lengths and note in " ".join(found.notes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_cell("Bad"), "p is 'Bad' in line 5, which is no number.*--missing"),
        (with_cell("inf"), "p is infinite.*line 5"),
        (written(TABLE.assign(p="1,234", température=1, valve=2)), "decimals or thousands.*--decimal"),
        (with_cell("OPEN"), "p is 'OPEN' in line 5.*--missing"),
        (written(TABLE[::-1], date_format="at %H:%M:%S on day %j"), "cannot be read"),
        (with_cell("1,5"), "p is '1,5' in line 5"),
        (workbook(raw=TABLE, smoothed=TABLE), "raw and smoothed.*--sheet"),
        (matlab(NUMERIC | {"p": np.zeros(3)}), "differ in length"),
        (written(TABLE.assign(time=range(24, 0, -1)).rename(columns={"time": "x"})), "x falls.*--time"),
        (written(TABLE.assign(time=np.abs(_NUMBERS[0]).cumsum()).rename(columns={"time": "x"})), "x rises.*--time"),
        (written(TABLE.assign(time=[f"{day} Mrz 2024" for day in range(1, 25)])), "cannot be read.*--time none"),
        (written(header=False), "no header.*by number"),
        (CLEAN.replace("valve", "valves"), "no column 'valve'; did you mean 'valves'"),
        (CLEAN.replace("time", "p"), "both called p"),
        (written(TABLE.assign(p=np.nan)), "p is empty"),
        ("step,batch,température,p,valve\n" + "".join(f"{n},{-n},2,3,4,5\n" for n in range(9)), "6 cells.* 5 names"),
        (written(TABLE.assign(time=TABLE.time.iloc[[3, 1, 2, 0, 2, 1] * 4].array)), "goes back in line 3.*--episode"),
        (CLEAN.encode("cp1252"), "--encoding cp1252"),
        (HEADER, "no row of numbers"),
    ],
)
def test_what_is_unclear_is_named(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        ("998;0,5|1.000;0,7|1.001;1,5", {}, [998, 1000]),
        ("1.998;0.5|1.000;0.7|1.001;1.5", {}, [1.998, 1]),
        ("1.234,5;1|1 000,25;2|3;3", {}, [1234.5, 1000.25]),
        ("1,234.5;1|1,000;2|3;3", {}, [1234.5, 1000]),
        ("1,998;1|1,000;2|3;3", {}, [1.998, 1]),
        ("998;1|1.000;2|3;3", {"decimal": ","}, [998, 1000]),
        ("998;1|1.000;2|3;3", {"decimal": "."}, [998, 1]),
        ("ON;1|off;2|On;3", {}, [1, 0]),
        ("998;1|999;2|1000;3", {}, [998, 999]),
        ("0;1|999;2|500;3", {}, [0, 999]),
        ("5;1|-999;2|6;3", {"missing": "none"}, [5, -999]),
        ("5;1|6;2|Bad;3|-1;4|-999;5|7;6|8;7", {"missing": "Bad,-1"}, [5, 7]),
        ("5;1|6;2|OPEN;3|7;4", {"missing": "open"}, [5]),
        ("400;1|401;2|500;3|999.9;4|510;5|600;6|640;7", {}, [400, 401, 510, 600]),
    ],
)
def test_numbers_are_read_as_their_owner_meant_them(rows, options, expected):
    found = read("x;u\n" + rows.replace("|", "\n") + "\n", observations="x", actions="u", episode=None, **options)
    assert found.observations[:, 0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("other", [["192.168.100.101"] * 4, ["", "3,7", "", ""]])
def test_a_column_that_is_no_numbers_shows_no_decimal_mark(other):
    table = pd.DataFrame({"x": [33.77, 34.125, 35, 36], "u": 1.125, "other": other})
    for content in (written(table, sep="\t", float_format="%.3f"), workbook(log=table)):
        found = read(content, observations="x", actions="u", episode=None)
        assert (found.observations[1, 0], found.actions[0, 0]) == (34.125, 1.125)


def test_a_large_dose_is_no_glitch():
    doses = np.where(np.arange(24) == 5, 100, 0.05 + _NUMBERS[2] / 3000)
    assert read(TABLE.assign(valve=doses)).actions.max() == 100


def test_a_thousand_that_could_be_one_is_refused():
    with pytest.raises(InputError, match=r"1\.000.*--decimal"):
        read("x;u\n998;1\n1.000;2\n999;3\n", observations="x", actions="u", episode=None)


def test_a_sheet_is_read_when_it_is_named():
    assert read(workbook(raw=TABLE.assign(p=0), smoothed=TABLE), sheet="smoothed").checksum == read(CLEAN).checksum


def test_a_struct_and_a_matrix_name_their_columns():
    content = matlab({"log": {"y": _NUMBERS[:2].T, "u": _NUMBERS[2]}})
    found = read(content, observations="log.y.1,log.y.2", actions="log.u", episode=None)
    np.testing.assert_array_equal(found.observations, np.float32(_NUMBERS[:2, :-1].T))


def test_several_tables_are_episodes_with_the_oldest_first_and_no_row_twice():
    TABLE[10:].to_csv("new.csv", sep=";", decimal=",")
    Path("old.xlsx").write_bytes(workbook(log=TABLE[:14]))
    found = read_recording(["new.csv", "old.xlsx"], **COLUMNS | {"episode": None})
    np.testing.assert_array_equal(found.actions[:, 0], np.float32(np.delete(_NUMBERS[2], [13, 23])))
    assert found.table.account[1:] == (24, {"with the same time as another": 4})
    Path("bad.csv").write_text(with_cell("Bad"))
    with pytest.raises(InputError, match=r"^bad\.csv: p is 'Bad' in line 5"):
        read_recording(["new.csv", "bad.csv"], **COLUMNS)


def test_real_logs_are_read_as_they_are(shared_data):
    cell = read_recording(shared_data / "logs/hppc.xlsx", observations="Voltage", actions="Current")
    assert (cell.observations[1, 0], cell.actions[1, 0]) == pytest.approx((4.16441, 3.00361))
    assert (cell.table.account.as_dict()["rows"], cell.table.account.step.size) == pytest.approx((1194, 0.1), 0.01)
    lab = read_recording(shared_data / "logs/tclab_energy.txt", observations="Temperature 2 (degC)", actions=1)
    assert (len(lab.actions), lab.table.account.step.time) == (598, "Time (sec)")


def test_the_soldering_irons_columns_are_not_shifted(shared_data):
    path = shared_data / "logs/Measurement_WellerToJBC.csv"
    found = read_recording(path, observations="temperature", actions="setpoint")
    assert (found.observations[0, 0], found.actions[0, 0]) == pytest.approx((199.438, 335.926))
    assert all(words in " ".join(found.notes) for words in ("5 cells", "uneven", "far from its other values"))
    assert found.actions.min() >= 0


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


def test_a_switch_stays_one_beside_a_real():
    recording = read(TABLE.assign(heater=["ON", "OFF"] * 12), actions="heater,valve")
    for bounds in ({}, {"low": [-500], "high": [500]}):
        actions = Spaces.from_json(inferred_spaces(recording, **bounds)[0].to_json()).actions
        assert actions.to_env(np.float32([[0.72, 0.72], [0.3, 3.5]])).tolist() == [[1, np.float32(0.72)], [0, 3.5]]
        assert (actions.low[0], actions.high[0]) == (0, 1)


def test_arrays_of_one_sign_have_their_own_bounds_but_not_in_a_stored_run():
    np.savez("log.npz", observations=np.zeros((3, 1)), actions=[2.5, 50, 99], terminals=np.zeros(3))
    spaces = (inferred_spaces(read_recording("log.npz", migrated=x))[0].actions.space for x in (None, FIRST_SPACES))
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
