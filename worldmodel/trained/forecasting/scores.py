"""How a model's forecasts do on rows that it never saw, beside two simple ones.

One repeats the last value. The other is least squares on the last ten observations and actions, fed its own forecasts.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from worldmodel.datasets.recording import steps_into_episode
from worldmodel.models.open_loop import FORECAST_CONTEXT
from worldmodel.replay.ring import Transition
from worldmodel.trained.forecasting.forecaster import NUMBERS_AT_ONCE, Forecaster
from worldmodel.trained.forecasting.linear import linear_forecast

HORIZON, STRIDE, FEWEST_FORECASTS, MOST_FORECASTS = 50, 12, 50, 2000
WORTH_MENTIONING = 0.97  # of a baseline's error
LEAST_COVERAGE = 0.8
FEWEST_APART, CHANCE = 5, 0.05
EXPLODED = 3.0  # times the error of repeating
BASELINES = {"repeat_rmse": "repeating the last value", "linear_rmse": "a linear model"}


class Tested(NamedTuple):
    starts: np.ndarray  # [B], among the rows
    real: np.ndarray  # [B, T, O], as are the others
    mean: np.ndarray
    half_width: np.ndarray
    summary: dict[str, Any]


def test_forecasts(forecaster: Forecaster, rows: Transition, horizon: int) -> Tested:
    """Each follows 20 observed rows, and one starts every 12. Where episodes are short or few, both numbers shrink."""
    ends = rows.terminated | rows.truncated
    ages = steps_into_episode(ends)
    left = steps_into_episode(np.roll(ends, 1)[::-1])[::-1] + 1  # of each row's episode, with that row
    horizon = int(min(horizon, left.max()))
    context = int(min(FORECAST_CONTEXT, left.max() - horizon))
    possible = (ages >= context) & (left >= horizon)
    stride = np.clip(possible.sum() // FEWEST_FORECASTS, 1, STRIDE)
    starts = np.flatnonzero(possible & ((ages - context) % stride == 0))
    most = min(MOST_FORECASTS, NUMBERS_AT_ONCE // (horizon * len(forecaster.columns)) + 1)
    starts = starts[:: math.ceil(len(starts) / most)]

    real = np.asarray(rows.next_obs[starts[:, None] + np.arange(horizon)], float).reshape(len(starts), horizon, -1)
    mean, half_width = forecaster(rows, starts, horizon)
    guesses: dict[str, Any] = {"rmse": mean, "repeat_rmse": rows.obs[starts].reshape(len(starts), 1, -1)}
    if forecaster.linear is not None:
        guesses["linear_rmse"] = linear_forecast(forecaster.linear, rows, forecaster.task.action_space, starts, horizon)
    with np.errstate(all="ignore"):
        each = {name: np.square(guess - real) for name, guess in guesses.items()}
        squares = {name: x.mean(axis=0) for name, x in each.items()}
        apart = {name: x[not_overlapping(starts, horizon)].mean(axis=1) for name, x in each.items()}
    overall = {name: np.sqrt(x.mean(axis=0)) for name, x in squares.items()}
    by_step = {name: np.sqrt(x) for name, x in squares.items()}
    if forecaster.intervals is not None:
        by_step["coverage"] = (np.abs(mean - real) <= half_width).mean(axis=0)
        overall["coverage"] = by_step["coverage"].mean(axis=0)

    def by_column(measures: dict[str, np.ndarray]) -> dict[str, Any]:
        return {name: dict(zip(forecaster.columns, x.T.tolist(), strict=True)) for name, x in measures.items()}

    summary = by_column(overall) | {"horizon": horizon, "context": context + 1, "forecasts": len(starts)}
    summary |= {"verdicts": _verdicts(summary, apart), "by_horizon": by_column(by_step)}
    return Tested(starts, real, mean, half_width, summary)


def not_overlapping(starts: np.ndarray, horizon: int) -> list[int]:
    """The places among the `starts` of forecasts that follow each other."""
    apart: list[int] = []
    for place, start in enumerate(starts):
        if not apart or start >= starts[apart[-1]] + horizon:
            apart.append(place)
    return apart


def _verdicts(summary: dict[str, Any], apart: dict[str, np.ndarray]) -> list[str]:
    """A line for each way in which the model is not shown to be better. `apart` has mean squares [forecasts, O]."""
    found: dict[str, list[str]] = {}
    for number, (column, error) in enumerate(summary["rmse"].items()):
        for name in filter(summary.__contains__, BASELINES):
            if name == "linear_rmse" and _exploded(summary, column):
                verdict = "the linear model explodes, so beating it shows nothing"
            elif not error < WORTH_MENTIONING * summary[name][column]:
                verdict = f"the model is no better than {BASELINES[name]}"
            elif not _is_surely_less(apart["rmse"][:, number], apart[name][:, number]):
                verdict = (
                    f"the forecasts that do not overlap are too few ({len(apart[name])}) "
                    f"to show that the model is better than {BASELINES[name]}"
                )
            else:
                continue
            found.setdefault(verdict, []).append(column)
    if narrow := [x for x, share in summary.get("coverage", {}).items() if share < LEAST_COVERAGE]:
        found["the 90% intervals are too narrow on these rows"] = narrow
    return [f"For {', '.join(columns)}, {verdict}." for verdict, columns in found.items()]


def _exploded(summary: dict[str, Any], column: str) -> bool:
    linear, repeating = summary["linear_rmse"][column], summary["repeat_rmse"][column]
    return repeating > 0 and not (linear is not None and linear <= EXPLODED * repeating)


def _is_surely_less(own: np.ndarray, other: np.ndarray) -> bool:
    """By a one-sided t-test on the differences of the forecasts' errors."""
    gains = np.sqrt(other) - np.sqrt(own)
    if len(gains) < FEWEST_APART:
        return False
    return bool(gains.mean() > stdtrit(len(gains) - 1, 1 - CHANCE) * gains.std(ddof=1) / np.sqrt(len(gains)))


def as_table(summary: dict[str, Any]) -> list[list[str]]:
    titles = {"rmse": "Model", "repeat_rmse": "Repeating", "linear_rmse": "Linear", "coverage": "In the 90% interval"}
    shown = [name for name in titles if name in summary]

    def cell(name: str, column: str) -> str:
        if name == "linear_rmse" and _exploded(summary, column):
            return "explodes"
        value = summary[name][column]
        return "–" if value is None else format(value, ".0%" if name == "coverage" else ".3g")

    rows = [[column, *(cell(name, column) for name in shown)] for column in summary["rmse"]]
    return [["Column", *(titles[name] for name in shown)], *rows]


def method_in_words(summary: dict[str, Any]) -> str:
    return (
        "Root mean square errors, in each column's own units, of {forecasts:,} forecasts of {horizon:,} steps. "
        "Each was made from at least {context} observed rows, and the true actions and inputs."
    ).format(**summary)
