"""How often each 95% interval holds the truth, by seeded simulation. `pytest -s` prints the figures."""

import os
import re
from functools import cache

import numpy as np
import pytest
from helpers import made_up_results, thorough_but, tiny
from scipy import stats

import worldmodel
from worldmodel.analysis import statistics as s

RUNS = (2, 3, 4, 5, 6, 10, 15, 30)
MORE = int(os.environ.get("MORE_TRIALS", "1"))  # times the trials, for the slower statistics


def two_humps(success):
    return lambda rng, size: (rng.random(size) < success) + 0.03 * rng.normal(size=size)


# Each with the score of an untrained policy, where a report would have seen one. None has a known ceiling.
SCORES = {
    "normal": (lambda rng, size: rng.normal(size=size), None),
    "long tail down": (lambda rng, size: -rng.exponential(size=size), None),
    "long tail up": (lambda rng, size: rng.lognormal(size=size), None),
    "half fail": (two_humps(0.5), 0),
    "one in four fails": (two_humps(0.75), 0),
    "one in ten fails": (two_humps(0.9), 0),
    "one in five succeeds": (two_humps(0.2), 0),
}
each_kind = pytest.mark.parametrize("kind", thorough_but(SCORES, "normal", "one in ten fails"))


@cache
def population(kind):
    return SCORES[kind][0](np.random.default_rng(0), 400_000)


def trials(kind, *shape):
    return SCORES[kind][0](np.random.default_rng(shape), shape)


def known(kind, runs):
    """The extremes as a report would know them: only from what it has seen."""
    untrained = SCORES[kind][1]
    return runs.min() if untrained is None else min(untrained, runs.min()), runs.max()


def check(name, estimates, truth, shown=True):
    """Two standard errors of the simulation are allowed."""
    _, low, high = np.moveaxis(np.array(estimates, float), 1, 0)
    assert (np.isfinite(low) == shown).all()
    if shown:
        coverage = ((low <= truth) & (truth <= high)).mean(axis=0).min()
        print(f"\n{name}: {coverage:.1%} of {len(low)}", end="")
        assert coverage >= 0.95 - 2 * stats.bernoulli.std(0.95) / np.sqrt(len(low)), name


@each_kind
def test_a_mean_an_area_or_a_point_of_a_curve(kind):
    for runs in (*RUNS, 100):
        drawn = trials(kind, 10_000, runs)
        estimate = s.mean_with_interval([drawn], [np.array([known(kind, x) for x in drawn]).T[..., None]])
        check(f"mean, {kind}, {runs}", np.transpose(estimate), population(kind).mean(), runs >= 15)


@each_kind
def test_a_median(kind):
    for runs in RUNS:
        estimates = [s.median_run_with_interval(x) for x in trials(kind, 400 * MORE, runs)]
        check(f"median, {kind}, {runs}", estimates, np.median(population(kind)), runs >= 6)


@each_kind
def test_an_interquartile_mean(kind, monkeypatch):
    monkeypatch.setattr(s, "RESAMPLES", min(400 * MORE, s.RESAMPLES))
    truth = stats.trim_mean(population(kind), 0.25)
    for runs in RUNS:
        estimates = [s.interquartile_mean_with_interval([x], [known(kind, x)]) for x in trials(kind, 200 * MORE, runs)]
        check(f"IQM, {kind}, {runs}", estimates, truth, runs >= 15)


@each_kind
def test_each_point_of_a_profile(kind):
    shares = np.array([0.05, 0.3, 0.5, 0.9])
    thresholds = np.quantile(population(kind), 1 - shares)
    for runs in RUNS:
        estimate = s.profile_with_interval([trials(kind, 4000, runs)], thresholds)
        check(f"profile, {kind}, {runs}", np.transpose(estimate, (2, 0, 1)), shares)


@each_kind
@pytest.mark.parametrize("rival", ["identical", "steady"])
def test_a_probability_of_improvement(kind, rival):
    """Against a rival that always scores the same, it varies the most that it can."""
    for runs in RUNS:
        first, second = trials(kind, 2, 4000, runs)
        truth = 0.5 if rival == "identical" else 0.7
        second = second if rival == "identical" else np.full_like(second, np.quantile(population(kind), 1 - truth))
        estimate = s.improvement_with_interval([first], [second])
        check(f"improvement, {rival}, {kind}, {runs}", np.transpose(estimate), truth)


@pytest.mark.parametrize("kinds", [[*SCORES, "normal"], ["one in ten fails"] * 8], ids=["mixed", "alike"])
@pytest.mark.parametrize("runs", thorough_but([2, 3, 4, 5, 10, 30, (2, 9)], 2, 30, (2, 9)), ids=str)
def test_across_eight_tasks(kinds, runs, monkeypatch):
    monkeypatch.setattr(s, "RESAMPLES", min(400 * MORE, s.RESAMPLES))
    rng, counts, estimates = np.random.default_rng(0), np.resize(runs, 8), {}
    for _ in range(100 * MORE):
        scores, rivals = ([SCORES[k][0](rng, n) for k, n in zip(kinds, counts, strict=True)] for _ in range(2))
        extremes = list(map(known, kinds, scores))
        for name, estimate in {
            "mean": s.mean_with_interval(scores, extremes),
            "median": s.median_with_interval(scores, extremes),
            "IQM": s.interquartile_mean_with_interval(scores, extremes),
            "profile": np.ravel(s.profile_with_interval(scores, np.array([0.5]))),
            "improvement": s.improvement_with_interval(scores, rivals),
        }.items():
            estimates.setdefault(name, []).append(estimate)
    whole = [population(kind)[: 10_000 * count] for kind, count in zip(kinds, counts, strict=True)]
    truths = {"mean": s.mean(whole), "median": s.median(whole), "IQM": s.interquartile_mean(whole)}
    truths |= {"profile": s.mean([task > 0.5 for task in whole]), "improvement": 0.5}
    for name, truth in truths.items():
        check(f"{name} of tasks, {runs}", estimates[name], truth, name != "median" or counts.min() >= 15)


def test_intervals_are_narrow_enough_to_tell_methods_apart():
    first, second = trials("normal", 2, 1000, 30)
    assert (s.improvement_with_interval([first + 1.5], [second]).low > 0.5).mean() > 0.95
    _, low, high = s.mean_with_interval([first], [(-2, 2)])
    assert np.mean(high - low) < 1.6 * 2 * stats.t.ppf(0.975, 29) / np.sqrt(30)


@pytest.mark.parametrize(("seeds", "brackets"), [(1, 0), (2, 0), (4, 0), (6, 1), (15, 4)])
def test_a_report_leaves_room_for_a_failure_that_no_run_had(seeds, brackets):
    def succeeding(run, progress):
        return progress * (100 + run["index"] / 100)

    text = worldmodel.report(made_up_results(tiny(num_seeds=seeds), succeeding))
    (row,) = (line for line in text.splitlines() if line.startswith("run "))
    lows = [float(low) for low in re.findall(r"\[(\S+),", row)]
    assert len(lows) == brackets
    # All of 15 runs succeed in 5% of trials where 18% fail.
    assert brackets < 4 or lows[0] < 82
