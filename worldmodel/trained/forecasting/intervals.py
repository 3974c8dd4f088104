"""The 90% intervals of forecasts."""

from typing import Any, NamedTuple

import numpy as np

LEVEL, DEVIATIONS = 0.9, 1.645  # a normal value is within so many of its mean that often
DRIFT = 4.0  # usual changes in each step: how fast a forecast may go wrong, a whole range outside the data


class Intervals(NamedTuple):
    """A half-width is √(w² + (1.645 s)² + x²), where s is the deviation among the members' forecasts.

    w is the least with which intervals cover nine in ten of the errors that members made that far ahead, on rows that
    they did not learn from. x is 0 within the data's ranges. Outside them it grows with the steps, up to a share of
    the column's range: that by which any reading or action, or the column's own forecast, has left its range.
    """

    widths: np.ndarray  # [steps, O]: w
    spreads: np.ndarray  # [steps, O]: the usual s
    low: np.ndarray  # [O + A], of the observations and the actions' numbers; NaN for a counter, which has no range
    high: np.ndarray
    changes: np.ndarray  # [O]: the deviation of a step's change

    @staticmethod
    def stored(fitted: dict[str, Any], size: int) -> "Intervals":
        """`size` is O + A. A bound that is null stands for no range, and one bound may stand for all."""
        widths, spreads, low, high, changes = (np.array(fitted[name], float) for name in Intervals._fields)
        return Intervals(widths, spreads, np.resize(low, size), np.resize(high, size), changes)

    def outside(self, numbers: np.ndarray) -> np.ndarray:
        """How far observations and actions [..., O + A] lie outside their ranges, as shares of those."""
        beyond, width = np.fmax(np.fmax(self.low - numbers, numbers - self.high), 0), self.high - self.low
        differs = beyond > 1e-6 * np.abs(self.high)
        return np.where(width > 0, beyond / np.where(width > 0, width, 1), differs)

    def half_widths(self, ages: np.ndarray, spreads: np.ndarray, outside: np.ndarray) -> np.ndarray:
        """[..., O], `ages` [...] steps after the last whole row, with those shares `outside` [..., O]."""
        ranges = (self.high - self.low)[: len(self.changes)]
        drift = outside * np.fmin(ranges, DRIFT * self.changes * ages[..., None])
        return np.sqrt(_at(self.widths, ages) ** 2 + (DEVIATIONS * spreads) ** 2 + drift**2)

    def usual_spreads(self, ages: np.ndarray) -> np.ndarray:
        return _at(self.spreads, ages)


def _at(measured: np.ndarray, ages: np.ndarray) -> np.ndarray:
    """Beyond the measured steps, it goes on growing as in their second half, but at most in proportion."""
    last, middle = measured[-1], measured[(len(measured) - 1) // 2]
    power = np.log2(np.divide(last, middle, out=np.ones_like(last), where=middle > 0).clip(1, 2))
    return measured[ages.clip(1, len(measured)) - 1] * np.maximum(ages / len(measured), 1)[..., None] ** power
