"""Whether intervals between times are even."""

import numpy as np

JITTER = 0.25  # of the usual interval
GAP, OUTAGE = 1.5, 5.0  # usual intervals
FEW, MOSTLY = 0.1, 0.8  # shares
FEW_GAPS = 10


def usual(intervals: np.ndarray) -> float:
    """The median of those that are positive, or NaN."""
    positive = intervals[intervals > 0]
    return float(np.quantile(positive, 0.5, method="lower")) if positive.size else np.nan


def are_usual(intervals: np.ndarray, jitter: float = JITTER) -> np.ndarray:
    return np.abs(intervals / usual(intervals) - 1) <= jitter


def are_even(intervals: np.ndarray) -> bool:
    """Of positive ones: they are alike, but for outages and a few lost rows."""
    intervals = intervals[intervals > 0]
    is_long = intervals > OUTAGE * usual(intervals)
    is_outage = is_long & (is_long.mean() <= 3 * FEW if is_long.size else True)
    odd = intervals[~are_usual(intervals) & ~is_outage] / usual(intervals)
    are_lost_rows = len(odd) <= FEW_GAPS and (np.abs(odd - odd.round().clip(2)) <= JITTER).all()
    return len(odd) <= (3 * FEW if are_lost_rows else FEW) * len(intervals)
