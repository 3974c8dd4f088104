"""Numbers that stand for no reading."""

import re

import numpy as np

OVERLOAD = 1e30
FAR_OUT = 100  # times the range of a column's other values
FAR_OUT_IF_SET = 10_000  # times their size: a short, large dose is an action like any other
RARE, TRIMMED = 0.01, 0.05  # of the rows
_USUAL = re.compile(r"-99(\.9+)?|-?9{3,}(\.(9+|25))?|-?8{4,}|-127|-?32767|-32768|65535|-?214748364[78]|4294967295")


def markers_in(values: np.ndarray, is_action: bool, fitted_range: np.ndarray) -> np.ndarray:
    """Which of a column's values [N] are such as −999, apart from all others, or are glitches.

    `fitted_range` holds values that are known to be real, if any are.
    """
    found = np.isfinite(values) & (np.abs(values) >= OVERLOAD)
    distinct = np.unique(values[np.abs(values) < OVERLOAD])
    usual = [value for value in np.union1d(distinct[:4], distinct[-4:]) if _USUAL.fullmatch(f"{value:.10g}")]
    others = values[np.isin(values, np.setdiff1d(distinct, usual))] if usual else values
    for value in usual:
        if _lies_apart(value, others, fitted_range):
            found |= values == value
    return found | _glitches(np.where(found | np.isinf(values), np.nan, values), is_action, fitted_range)


def _lies_apart(value: float, others: np.ndarray, fitted_range: np.ndarray) -> bool:
    """By far more than the `others` ever change from one row to the next."""
    levels = np.union1d(others, fitted_range)
    if not levels.size:
        return value < 0
    low, high, changes = levels[0], levels[-1], np.abs(np.diff(others))
    gap = max(low - value, value - high)
    if value < 0 and (low >= 0 or gap > (high - low) / 2):
        return -value != high  # or it is the other end of a symmetric range
    if len(np.unique(others)) < 5:  # a few levels may well end at 999
        return gap > 3 * max(high, high - low) > 0
    return gap > 3 * min(high - low, np.quantile(changes[changes > 0], 0.99))


def _glitches(values: np.ndarray, is_action: bool, fitted_range: np.ndarray) -> np.ndarray:
    """Rare values far from all others, which are alone or stuck. A real excursion has several values in a row."""
    distinct = np.unique(values[~np.isnan(values)])
    if not distinct.size:
        return np.zeros(len(values), bool)
    trimmed = max(len(distinct) // 100, 2)
    usual = distinct[[trimmed, -1 - trimmed]] if len(distinct) >= 10 else np.nanquantile(values, [TRIMMED, 1 - TRIMMED])
    low, high = np.union1d(usual, fitted_range)[[0, -1]]
    reach = FAR_OUT_IF_SET * max(-low, high) if is_action else FAR_OUT * (high - low)
    far = np.abs(values - (low + high) / 2) > (reach or np.inf)
    moves = far[1:] & far[:-1] & (values[1:] != values[:-1])
    runs = np.cumsum(np.diff(far, prepend=False))
    is_rare = far.sum() <= max(RARE * len(values), 2)
    return far & is_rare & (np.bincount(runs[1:], moves, runs[-1] + 1)[runs] < 2)
