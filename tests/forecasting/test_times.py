"""A table's time: how it is found, the order of the rows, and equal steps."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import worldmodel
from worldmodel import InputError
from worldmodel.datasets.reading import read_recording


def read(frame, **options):
    frame.to_csv("log.csv", index=False)
    return read_recording("log.csv", **{"observations": "x", "actions": "u"} | options)


def counting(times, name="when"):
    """Each true step adds 1 to x."""
    return pd.DataFrame({"x": np.arange(len(times)) + 0.5, name: np.asarray(times), "u": np.arange(len(times)) % 3})


def minutes(count, start="2024-01-31 23:00", step="1min", **more):
    return pd.date_range(start, periods=count, freq=step, **more)


def jittered(times):
    return times + pd.to_timedelta(np.random.default_rng(0).integers(0, 900, len(times)), "ms")


def local(start, step, zone="Europe/Berlin", count=300):
    return minutes(count, start, step, tz=zone).tz_localize(None)


EVEN = {  # the times, the step, and the number of episodes
    "autumn, with jitter": (jittered(local("2024-10-27", "1min")), "1 min", 2),
    "autumn, hourly": (local("2024-10-20", "1h"), "1 h", 2),
    "spring in New York": (local("2024-03-09", "15min", "America/New_York"), "15 min", 2),
    "with offsets": (minutes(300, "2024-10-27", tz="Europe/Berlin"), "1 min", 1),
    "with zones' names": (minutes(300, "2024-10-27", tz="Europe/Berlin").strftime("%F %T %Z"), "1 min", 2),
    "times of day, over three midnights": (minutes(300, step="15min").strftime("%H:%M"), "15 min", 1),
    "twelve hours": (minutes(300, step="15min").strftime("%I:%M:%S %p"), "15 min", 1),
    "hours and minutes as digits": (minutes(300, step="15min").strftime("%H%M").astype(int), "15 min", 1),
    "dates as digits": (minutes(90, step="1D").strftime("%Y%m%d"), "1 day", 1),
    "the year first, in two digits": (minutes(60, "2024-01-05", "1D").strftime("%y-%m-%d"), "1 day", 1),
    "the day first, in two digits": (minutes(60, "2024-01-05", "1D").strftime("%d.%m.%y"), "1 day", 1),
    "months": (minutes(36, "2022-01-01", "MS").strftime("%m/%d/%Y"), "2.6", 1),
    "midnight with no time": (minutes(99, step="1h").strftime("%d/%m/%Y %H:%M").str.removesuffix(" 00:00"), "1 h", 1),
    "coarse stamps": (minutes(600, step="10s")[2:].strftime("%F %R"), "10 s", 1),
    "stamps on a few rows": (pd.Series(minutes(100)).where(np.arange(100) % 10 == 0), "1 min", 1),
    "milliseconds since 1970": (1_700_000_000_000 + 250 * np.arange(100), "0.25 s", 1),
    "runs of five rows": (np.arange(100) % 5 * 0.5 + np.linspace(0, 0.01, 100), "0.5", 20),
}


@pytest.mark.parametrize("how", EVEN)
def test_no_step_is_false_and_none_is_lost(how):
    times, step, episodes = EVEN[how]
    found = read(counting(times, "time" if "digits" in how or "runs" in how else "when"))
    assert (found.next_observations - found.observations == 1).all()
    assert (len(found.actions), len(found.lengths)) == (len(times) - episodes, episodes)
    assert str(found.table.account.step).startswith(step) or how == "months"
    assert how != "months" or found.table.account.step.size / 86_400 == pytest.approx(30.4, abs=0.1)


@pytest.mark.parametrize("name", ["time/s", "Test_Time(s)", "~Time[s]", "Tiempo", "c7"])
def test_the_time_is_known_by_what_it_holds(name):
    found = read(counting(np.arange(300) * 2.0 + 1000 * (np.arange(300) >= 150), name).assign(row=range(300)))
    assert (found.lengths.tolist(), found.table.account.step[:3]) == ([149, 149], (name, "numbers", 2))


def test_a_date_in_several_columns():
    times = minutes(100, step="1h")
    parts = {name: getattr(times, name) for name in ("year", "month", "day", "hour")}
    ending = {"date": times.strftime("%F"), "ends": [f"{hour + 1}:00" for hour in times.hour]}
    for columns in (
        parts,
        ending,
        {"date": times.date, "h": times.hour},
        {"Datum": times.strftime("%d.%m.%Y"), "Uhr": times.strftime("%H:%M")},
    ):
        found = read(counting(times).drop(columns="when").assign(**columns).drop(range(30, 54))[::-1])
        assert found.lengths.tolist() == [29, 45] and (found.next_observations - found.observations == 1).all()


def test_a_gap_is_seen_in_coarse_stamps():
    assert read(counting(minutes(600, step="10s").strftime("%F %R")).drop(range(100, 400))).lengths.tolist() == [
        99,
        199,
    ]


def test_no_step_is_taken_where_rows_are_lost_or_mixed():
    coarse = counting(minutes(300, step="10s").strftime("%F %R")).drop([61, 62])
    sorted_by_local_time = counting(local("2024-10-26", "15min")).sort_values("when", kind="stable")
    for log, lengths in ((coarse, [59, 233]), (sorted_by_local_time, [103, 187])):
        found = read(log)
        assert found.lengths.tolist() == lengths and (found.next_observations - found.observations == 1).all()


@pytest.mark.parametrize(
    "other",
    [
        {"kwh": np.random.default_rng(0).uniform(0.8, 1.2, 200).cumsum()},
        {"runtime": (np.arange(200) // 40 % 2).cumsum()},
        {"cycle_time": np.random.default_rng(0).normal(30, 1, 200).round(2)},
        {"t_jacket": 20 + 60 * np.exp(-np.arange(200) / 50)},
        {"batch": np.arange(200)[::-1] // 50},
        {"version": np.repeat(["1.2.3", "1.2.4", "1.3.0", "10.0.0.1"], 50)},
    ],
    ids=lambda other: next(iter(other)),
)
def test_what_only_resembles_a_time_is_not_taken_for_one(other):
    found = read(counting(range(200)).drop(columns="when").assign(**other))
    assert (found.table.account.step.time, found.lengths.tolist()) == (None, [199])


def test_two_runs_at_the_same_times_are_never_interleaved():
    times = minutes(50)
    found = read(counting([*times, *(times + pd.Timedelta("30s"))]))
    assert found.lengths.tolist() == [49, 49] and (found.next_observations - found.observations == 1).all()
    in_turn = counting(times.repeat(2)).assign(x=lambda log: log.x + 100 * (log.index % 2), machine=["a", "b"] * 50)
    with pytest.raises(InputError, match=r"machines in turn.*--episode"):
        read(in_turn)
    assert read(in_turn, episode="machine").lengths.tolist() == [49, 49]


def test_uneven_steps_are_resampled():
    """x is the integral of u, so each step must add its mean action times its length."""
    random = np.random.default_rng(0)
    lengths, actions = random.uniform(0.5, 3.5, 400), random.uniform(0, 1, 400)
    log = pd.DataFrame({"time": lengths.cumsum() - lengths, "x": (lengths * actions).cumsum() - lengths * actions})
    for asked in (None, 5):
        found = read(log.assign(u=actions), step=asked)
        step = found.table.account.step.size
        assert step == pytest.approx(asked or 2, 0.06) and len(found.actions) == log.time.max() // step
        np.testing.assert_allclose(found.next_observations - found.observations, step * found.actions, atol=1e-4)


def test_any_part_of_an_uneven_log_gives_the_same_steps():
    random = np.random.default_rng(0)
    log = pd.DataFrame({"t": random.uniform(0.5, 3.5, 200).cumsum(), "x": random.normal(size=200), "u": 1.5})
    whole, part = read(log, step=2), read(log[77:], step=2)
    np.testing.assert_array_equal(whole.observations[-len(part.actions) :], part.observations)


def test_a_log_with_two_rates_is_read_at_the_one_that_most_of_its_time_has():
    times = np.append(np.arange(100), 100 + 10 * np.arange(60))
    found = read(pd.DataFrame({"t": times, "x": times, "u": 1.5}))
    assert (found.next_observations - found.observations).ravel().tolist() == [10] * 69


def test_a_slow_sensor_sets_the_step_and_actions_are_averaged():
    log = counting(minutes(101)).assign(slow=lambda log: (2 * log.x).where(log.index % 5 == 0))
    found = read(log, observations="x,slow")
    assert found.observations.tolist() == [[x + 0.5, 2 * x + 1] for x in range(0, 100, 5)]
    np.testing.assert_allclose(found.actions[:, 0], log.u[:100].to_numpy().reshape(20, 5).mean(axis=1), 1e-6)
    assert str(found.table.account.step) == "5 min"


def test_an_action_holds_if_it_is_written_on_change_but_not_if_its_logger_dies():
    log = counting(minutes(100)).assign(u=np.arange(100) // 7 % 2)
    assert read(log.assign(u=log.u.where(log.u.diff() != 0))).checksum == read(log).checksum
    assert len(read(log.assign(u=log.x.where(log.index < 30))).actions) == 30
    assert len(read(log.assign(u=log.x.where((log.index < 60) & (log.index % 2 == 0)))).actions) == 59
    marked = read(log.assign(u=log.u.where(log.u.diff() != 0).mask(log.index == 14, -999)))
    assert marked.lengths.tolist() == [14, 78]


def test_an_event_between_two_readings_counts_for_its_share_of_the_step():
    log = pd.DataFrame({"t": np.arange(40.0), "x": np.arange(40.0), "u": np.nan})
    events = pd.DataFrame({"t": [0, 10.25, 20.5], "u": [0, 8, 4]})
    found = read(pd.concat([log, events]).sort_values("t", kind="stable"))
    assert found.actions[:, 0].tolist() == [0] * 10 + [6] + [8] * 9 + [6] + [4] * 18
    assert found.table.account.used == 43


SPELLINGS = [
    *("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%d/%m/%y %H:%M:%S"),
    *("%y-%m-%d %H:%M", "%d-%b-%Y %H:%M:%S", "%a %b %d %Y %H:%M", "%Y%m%d%H%M%S", "%Y/%m/%d %H:%M:%S,000"),
    *("[%Y-%m-%d %H:%M:%S]", "%Y%m%d_%H%M%S", "%Y-%m-%d %H.%M.%S", "%d%b%Y:%H:%M:%S", "%Y年%m月%d日 %H:%M"),
    *("seconds", "milliseconds", "elapsed"),
]


@pytest.mark.thorough
@settings(max_examples=150, phases=[Phase.generate])
@given(st.data())
def test_one_table_written_in_many_ways_gives_the_same_steps_or_a_refusal(data):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    count, random = 120, np.random.default_rng(data.draw(st.integers(0, 99)))
    times = minutes(count, one_of("2024-01-31 23:00", "2024-02-03 10:00", "2023-12-31"), one_of("1min", "1h", "6h"))
    log = pd.DataFrame({"x": random.normal(1000, 30, count), "u": random.uniform(0, 9, count)}).round(2)
    absent = {
        start + row for start in data.draw(st.sets(st.integers(0, count), max_size=3)) for row in range(one_of(1, 9))
    }
    marked = data.draw(st.sets(st.integers(0, count - 1), max_size=4))
    steps = [row for row in range(count - 1) if not {row, row + 1} & (absent | marked)]

    seconds, spelling = (times - pd.Timestamp(0)).total_seconds(), one_of(*SPELLINGS)
    numbers = {"seconds": seconds, "milliseconds": 1000 * seconds, "elapsed": seconds - seconds[0]}
    name, marker = one_of("time", "Zeitstempel", "ts", "c1"), one_of("", "NaN", "#N/A", "-999", "-9999", "9.9e37")
    separator, decimal = one_of(",.", ";,", "\t.", ";.")
    table = log.assign(**{name: numbers[spelling] if spelling in numbers else times.strftime(spelling)})
    table["x"] = table.x.map(lambda x: str(x).replace(".", decimal)).where(~log.index.isin(marked), marker)
    table = table.drop(absent, errors="ignore")[list(one_of([name, "x", "u"], ["u", "x", name]))]
    orders = {"as is": table, "newest first": table[::-1], "shuffled": table.sample(frac=1, random_state=0)}
    order = (
        one_of("halves swapped", *orders)
        if spelling != "elapsed" or name == "time"
        else one_of("as is", "newest first")
    )
    table = orders.get(order, pd.concat([table[50:], table[:50]]))
    table.to_csv("log.csv", index=False, sep=separator, decimal=decimal)

    columns = {"observations": "x", "actions": "u"}
    try:
        found = read_recording("log.csv", **columns)
    except InputError as refusal:
        assert (spelling, order) == ("elapsed", "newest first") and "--time" in str(refusal)
        found = read_recording("log.csv", **(columns := columns | {"time": name}))
    expected = np.float32([[log.x[row], log.u[row], log.x[row + 1]] for row in steps])
    np.testing.assert_array_equal(np.hstack([found.observations, found.actions, found.next_observations]), expected)
    account = worldmodel.describe_dataset("log.csv", **columns)
    assert account["rows_used"] == len({*steps, *(row + 1 for row in steps)})
    assert account["rows_used"] + sum(account["rows_left_out"].values()) == len(table)
