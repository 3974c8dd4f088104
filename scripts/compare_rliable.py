"""Check our statistics against rliable's on the same arrays.

rliable needs pandas below 3, so give this an environment of its own: pip install rliable "pandas<3"
and run it from the project's folder with PYTHONPATH=.
"""

import sys
from functools import partial

import numpy as np
from rliable import library, metrics

from worldmodel.analysis import statistics

RESAMPLES = 20_000
TOLERANCE = 0.05  # of an interval's width: the two draw different resamples


def main() -> int:
    rng = np.random.default_rng(0)
    first, second = (
        rng.gamma(2, 0.3, (10, 5)).round(1),
        rng.gamma(2, 0.25, (10, 5)).round(1),
    )  # runs by tasks, with ties
    tasks, thresholds = list(first.T), np.array([0.25, 0.55, 0.95])
    pairs = {}
    for ours, theirs in [
        (statistics.mean, metrics.aggregate_mean),
        (statistics.median, metrics.aggregate_median),
        (statistics.interquartile_mean, metrics.aggregate_iqm),
    ]:
        estimates = library.get_interval_estimates({"": first}, theirs, reps=RESAMPLES)
        pairs[ours.__name__] = statistics.bootstrap(ours, tasks, RESAMPLES), estimates
    pairs["profile"] = (
        statistics.bootstrap(partial(statistics.performance_profile, thresholds=thresholds), tasks, RESAMPLES),
        library.create_performance_profile({"": first}, thresholds, reps=RESAMPLES),
    )
    pairs["improvement"] = (
        statistics.bootstrap_improvement(tasks, list(second.T), RESAMPLES),
        library.get_interval_estimates({"": (first, second)}, metrics.probability_of_improvement, reps=RESAMPLES // 4),
    )

    agree = True
    for name, (estimate, (values, intervals)) in pairs.items():
        value_gap = np.abs(estimate.value - values[""]).max()
        ends = np.reshape([estimate.low, estimate.high], (2, -1))
        # A profile moves in steps of one run, so its ends may land one step apart.
        gap = np.abs(ends - intervals[""].reshape(2, -1)) - (1 / first.size if name == "profile" else 0)
        end_gap = (np.maximum(gap, 0) / (ends[1] - ends[0])).max()
        agree &= bool(value_gap < 1e-12 and end_gap < TOLERANCE)
        print(f"{name}: values differ by {value_gap:.1g}, interval ends by {end_gap:.1%} of the width")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
