"""Statistics for few runs, after Agarwal et al. (2021), "Deep RL at the Edge of the Statistical Precipice".

Scores are a list with one array [runs] per task, so tasks may have different numbers of runs.

Their bootstrap is far too narrow with few runs, and so is a t interval where some runs fail and others do not.
Each interval here keeps its level for such scores too. Where there are too few runs for that, its ends are NaN.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
RESAMPLES = 2000
RUNS_FOR_A_MEAN = 15  # with fewer, an outcome that one run in five has is too often missed altogether
RUNS_FOR_A_MEDIAN = 6  # with fewer, all lie on one side of the median in over 5% of trials
BEYOND = 1.5  # standard deviations by which a further run may pass the outermost; enough for a log-normal tail

Scores = Sequence[np.ndarray]
Extremes = tuple[float, float]  # the lowest and the highest score that a task is known to give


class Estimate(NamedTuple):
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean(scores: Scores) -> np.ndarray:
    return np.mean([task.mean(axis=-1) for task in scores], axis=0)


def median(scores: Scores) -> np.ndarray:
    """The median of the tasks' means."""
    return np.median([task.mean(axis=-1) for task in scores], axis=0)


def interquartile_mean(scores: Scores) -> np.ndarray:
    """The mean of the middle half of all runs."""
    ordered = np.sort(np.concatenate(scores, axis=-1), axis=-1)
    cut = ordered.shape[-1] // 4
    return ordered[..., cut : ordered.shape[-1] - cut].mean(axis=-1)


def performance_profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """The share of runs above each threshold [K], averaged over tasks: [K, ...]."""
    return np.stack([mean([task > threshold for task in scores]) for threshold in thresholds])


def probability_of_improvement(first: Scores, second: Scores) -> np.ndarray:
    """The chance that a run of `first` beats one of `second` on a task drawn at random. Ties count half."""
    chances = []
    for x, y in zip(first, second, strict=True):
        n, m = x.shape[-1], y.shape[-1]
        ranks = stats.rankdata(np.concatenate([x, y], axis=-1), axis=-1)[..., :n]
        chances.append((ranks.sum(axis=-1) - n * (n + 1) / 2) / (n * m))
    return np.mean(chances, axis=0)


def mean_with_interval(scores: Scores, extremes: Sequence[Extremes], confidence: float = CONFIDENCE) -> Estimate:
    """The mean of the tasks' means, over the last axis and without NaN.

    Each end is that of Welch's t interval with one more run, at an extreme, on the task where that matters most.
    So runs that all happened to succeed still leave room for one that fails.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # one run has no spread, and none has no mean
        value = np.mean([np.nanmean(task, axis=-1) for task in scores], axis=0)
        lower, higher = zip(*map(_with_one_more, scores, extremes), strict=True)
        low = _t_bounds(scores, lower, (1 - confidence) / 2).min(axis=0)
        high = _t_bounds(scores, higher, (1 + confidence) / 2).max(axis=0)
    return _if_enough_runs(Estimate(value, low, high), scores)


def interquartile_mean_with_interval(scores: Scores, extremes: Sequence[Extremes]) -> Estimate:
    """Each end is that of a percentile bootstrap of all the runs and one more, at an extreme."""
    value, runs = interquartile_mean(scores), np.concatenate(scores)
    if len(runs) < RUNS_FOR_A_MEAN:
        return without_interval(value)
    widest = np.min(extremes), np.max(extremes)
    low, high = (
        stats.bootstrap(
            [padded],
            lambda resampled, axis: interquartile_mean([resampled]),
            n_resamples=RESAMPLES,
            batch=max(10**7 // len(padded), 1),
            confidence_level=CONFIDENCE,
            method="percentile",
            rng=0,
        ).confidence_interval[end]
        for end, padded in enumerate(_with_one_more(runs, widest))
    )
    return _if_enough_runs(Estimate(value, low, high), scores)


def median_run_with_interval(runs: np.ndarray) -> Estimate:
    """The sign test's interval, which lies between two of the runs and holds for any distribution."""
    if len(runs) < RUNS_FOR_A_MEDIAN or np.isnan(runs).any():
        return without_interval(np.median(runs))
    return Estimate(np.median(runs), *stats.quantile_test(runs).confidence_interval(CONFIDENCE))


def median_with_interval(scores: Scores, extremes: Sequence[Extremes]) -> Estimate:
    """The medians of the ends of the tasks' own intervals.

    An end is wrong only if that of a task in one half is, so those tasks share the chance of an error.
    """
    confidence = 1 - (1 - CONFIDENCE) / (len(scores) // 2 + 1)
    means = [mean_with_interval([task], [ends], confidence) for task, ends in zip(scores, extremes, strict=True)]
    _, low, high = np.median(means, axis=0)
    return Estimate(median(scores), low, high)


def profile_with_interval(scores: Scores, thresholds: np.ndarray) -> Estimate:
    """The interval holds for each threshold by itself."""
    return _share_with_interval(performance_profile(scores, thresholds), [task.shape[-1] for task in scores])


def improvement_with_interval(first: Scores, second: Scores) -> Estimate:
    """It varies no more than the share of wins in separate pairs of runs (Hoeffding, 1963), whose interval it gets."""
    pairs = [min(x.shape[-1], y.shape[-1]) for x, y in zip(first, second, strict=True)]
    return _share_with_interval(probability_of_improvement(first, second), pairs)


def without_interval(value: np.ndarray) -> Estimate:
    return Estimate(value, np.full_like(value, np.nan), np.full_like(value, np.nan))


def area_under_curve(steps: np.ndarray, values: np.ndarray) -> float:
    """The area divided by the span of steps, which is the mean score over training."""
    return float(np.trapezoid(values, steps) / (steps[-1] - steps[0]) if len(steps) > 1 else values[0])


def _share_with_interval(share: np.ndarray, trials_by_task: list[int]) -> Estimate:
    """Clopper and Pearson's interval, for a mean of the tasks' shares."""
    if min(trials_by_task) < 2:  # a lone run may also be the one that chose its setting
        return without_interval(share)
    trials = len(trials_by_task) * stats.hmean(trials_by_task)
    wins, losses = share * trials, (1 - share) * trials
    low = np.where(wins == 0, 0, stats.beta.ppf((1 - CONFIDENCE) / 2, wins, losses + 1))
    high = np.where(losses == 0, 1, stats.beta.ppf((1 + CONFIDENCE) / 2, wins + 1, losses))
    return Estimate(share, low, high)


def _with_one_more(runs: np.ndarray, extremes: Extremes) -> tuple[np.ndarray, np.ndarray]:
    """The runs with one that is as bad as may be expected, and with one that is as good."""
    margin = BEYOND * np.nanstd(runs, axis=-1, ddof=1, keepdims=True)
    worst = np.minimum(np.nanmin(runs, axis=-1, keepdims=True) - margin, extremes[0])
    best = np.maximum(np.nanmax(runs, axis=-1, keepdims=True) + margin, extremes[1])
    return np.concatenate([runs, worst], axis=-1), np.concatenate([runs, best], axis=-1)


def _t_bounds(scores: Scores, replacements: Scores, quantile: float) -> np.ndarray:
    """A bound on the mean of the tasks' means, with each task's runs replaced in turn: [tasks, ...]."""
    terms, replaced = (np.stack([_welch_terms(task) for task in each], axis=1) for each in (scores, replacements))
    total, variance, uncertainty = terms.sum(axis=1, keepdims=True) - terms + replaced
    freedom = variance**2 / uncertainty
    margin = np.where(variance <= 0, 0, stats.t.ppf(quantile, freedom) * np.sqrt(variance))
    return (total + margin) / len(scores)


def _welch_terms(runs: np.ndarray) -> np.ndarray:
    """The mean, its variance, and that variance's term in the degrees of freedom. Each adds up over tasks."""
    count = np.isfinite(runs).sum(axis=-1)
    variance = np.nanvar(runs, axis=-1, ddof=1) / count
    return np.stack([np.nanmean(runs, axis=-1), variance, variance**2 / (count - 1)])


def _if_enough_runs(estimate: Estimate, scores: Scores) -> Estimate:
    """Nor is there an interval if only one score was ever seen, which says nothing of how far off another would be."""
    counts = np.array([np.isfinite(task).sum(axis=-1) for task in scores])
    enough = (counts.sum(axis=0) >= RUNS_FOR_A_MEAN) & (counts.min(axis=0) > 1)
    shown = enough & ~np.isclose(estimate.low, estimate.high, rtol=1e-12, atol=0)
    return Estimate(estimate.value, np.where(shown, estimate.low, np.nan), np.where(shown, estimate.high, np.nan))
