"""Statistics for few runs, after Agarwal et al. (2021), "Deep RL at the Edge of the Statistical Precipice".

Scores are a list with one array [runs] per task, so tasks may have different numbers of runs.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
RESAMPLES = 2000

Scores = Sequence[np.ndarray]


class Estimate(NamedTuple):
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


# Each statistic reduces the last axis, so that a leading axis can hold the bootstrap's resamples.


def mean(scores: Scores) -> np.ndarray:
    return np.mean([task.mean(axis=-1) for task in scores], axis=0)


def median(scores: Scores) -> np.ndarray:
    """The median of the tasks' means."""
    return np.median([task.mean(axis=-1) for task in scores], axis=0)


def median_run(scores: Scores) -> np.ndarray:
    """The median of all runs. On a single task, `median` would only repeat the mean."""
    return np.median(np.concatenate(scores, axis=-1), axis=-1)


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


def bootstrap(statistic: Callable[[Scores], np.ndarray], scores: Scores, resamples: int = RESAMPLES) -> Estimate:
    """A percentile interval, resampling the runs of each task by themselves. NaN if a task has one run."""
    value = statistic(scores)
    if min(map(len, scores)) < 2:
        return Estimate(value, np.full_like(value, np.nan), np.full_like(value, np.nan))
    interval = stats.bootstrap(
        scores,
        lambda *resampled, axis: statistic(resampled),
        n_resamples=resamples,
        batch=max(10**7 // sum(map(len, scores)), 1),
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=0,
    ).confidence_interval
    return Estimate(value, interval.low, interval.high)


def bootstrap_improvement(first: Scores, second: Scores, resamples: int = RESAMPLES) -> Estimate:
    tasks = len(first)
    return bootstrap(lambda both: probability_of_improvement(both[:tasks], both[tasks:]), [*first, *second], resamples)


def mean_with_interval(values: np.ndarray) -> Estimate:
    """Student's t interval over the last axis, leaving out NaN. Cheap enough for every point of a curve."""
    count = np.isfinite(values).sum(axis=-1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # one run has no spread, and none has no mean
        centre = np.nanmean(values, axis=-1)
        error = np.nanstd(values, axis=-1, ddof=1) / np.sqrt(count)
    margin = stats.t.ppf((1 + CONFIDENCE) / 2, count - 1) * error
    return Estimate(centre, centre - margin, centre + margin)


def area_under_curve(steps: np.ndarray, values: np.ndarray) -> float:
    """The area divided by the span of steps, which is the mean score over training."""
    return float(np.trapezoid(values, steps) / (steps[-1] - steps[0]) if len(steps) > 1 else values[0])
