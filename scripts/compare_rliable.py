"""Check our statistics against rliable's on the same arrays. Our intervals are wider than its bootstrap's by design.

rliable needs pandas below 3, so give this an environment of its own: pip install rliable "pandas<3"
and run it from the project's folder with PYTHONPATH=.
"""

import sys

import numpy as np
from rliable import library, metrics

from worldmodel.analysis import statistics


def main() -> int:
    rng = np.random.default_rng(0)
    first, second = (
        rng.gamma(2, 0.3, (10, 5)).round(1),
        rng.gamma(2, 0.25, (10, 5)).round(1),
    )  # runs by tasks, with ties
    tasks, thresholds = list(first.T), np.array([0.25, 0.55, 0.95])
    profiles, _ = library.create_performance_profile({"": first}, thresholds, reps=2)
    pairs = {
        "mean": (statistics.mean(tasks), metrics.aggregate_mean(first)),
        "median": (statistics.median(tasks), metrics.aggregate_median(first)),
        "IQM": (statistics.interquartile_mean(tasks), metrics.aggregate_iqm(first)),
        "profile": (statistics.performance_profile(tasks, thresholds), profiles[""]),
        "improvement": (
            statistics.probability_of_improvement(tasks, list(second.T)),
            metrics.probability_of_improvement(first, second),
        ),
    }
    gaps = {name: np.abs(ours - theirs).max() for name, (ours, theirs) in pairs.items()}
    for name, gap in gaps.items():
        print(f"{name}: differs by {gap:.1g}")
    return int(not all(gap < 1e-12 for gap in gaps.values()))


if __name__ == "__main__":
    sys.exit(main())
