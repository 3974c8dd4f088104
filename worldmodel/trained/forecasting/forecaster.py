"""A stored model's forecasts, with their 90% intervals."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from environments.contract import Discrete
from environments.spaces.observations import labels_of
from worldmodel.datasets.recording import steps_into_episode
from worldmodel.errors import InputError
from worldmodel.maths.distributions import DEVIATIONS
from worldmodel.maths.pytrees import Params, by_time
from worldmodel.models.contract import is_learned
from worldmodel.models.open_loop import forecast_context, predict, predict_by_member, predict_one_step, what_followed
from worldmodel.models.recent_rows import ROUNDING, UNBOUNDED, are_counters, history_scales, with_scales
from worldmodel.replay.offline import left_out, windows_around
from worldmodel.replay.ring import Transition
from worldmodel.trained.forecasting.excitation import PATIENCE, Habit
from worldmodel.trained.forecasting.linear import places_before
from worldmodel.trained.policy import Policy

LEVEL = 0.9
DRIFT = 4.0  # usual changes in each step: how fast a forecast may go wrong, a whole range outside the data
CALIBRATED_STEPS, CALIBRATED_STARTS, FEWEST_ERRORS = 200, 1024, 20
TOLERATED = 1.6  # times the usual departure from the log's habit, from which on an interval widens
BEYOND = 0.3  # of how far a value lies outside its range: what a forecast may be off by, for that
NUMBERS_AT_ONCE = 20_000_000


class Intervals(NamedTuple):
    """A half-width is √(w² + (1.645 s)² + x²), where s is the deviation among the members' forecasts.

    w is the least with which intervals cover nine in ten of the errors that members made that far ahead, on rows that
    they did not learn from. x is 0 within the data's ranges. Outside them it grows with the steps, up to BEYOND
    times a share of the column's range: that by which any reading or action, or its own forecast, has left its range.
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

    def half_widths(self, ages: np.ndarray, spreads: np.ndarray, outside: Any, departures: Any = 0) -> np.ndarray:
        """[..., O], `ages` [...] steps after the last whole row, with those shares `outside` [..., O].

        w grows with the plan's `departures` [..., 1] from the log's `Habit`, where those are well above the usual.
        """
        ranges = (self.high - self.low)[: len(self.changes)]
        drift = outside * np.fmin(BEYOND * ranges, DRIFT * self.changes * ages[..., None])
        measured = _at(self.widths, ages)
        doubt = np.fmin(measured * np.maximum(departures / TOLERATED - 1, 0), np.nan_to_num(ranges / 2))
        return np.sqrt((measured + doubt) ** 2 + (DEVIATIONS * spreads) ** 2 + drift**2)

    def usual_spreads(self, ages: np.ndarray) -> np.ndarray:
        return _at(self.spreads, ages)


def _at(measured: np.ndarray, ages: np.ndarray) -> np.ndarray:
    """Beyond the measured steps, it goes on growing as in their second half, but at most in proportion."""
    last, middle = measured[-1], measured[(len(measured) - 1) // 2]
    power = np.log2(np.divide(last, middle, out=np.ones_like(last), where=middle > 0).clip(1, 2))
    return measured[ages.clip(1, len(measured)) - 1] * np.maximum(ages / len(measured), 1)[..., None] ** power


class LeftOut(NamedTuple):
    """The members' forecasts from some of the rows that they were fitted on."""

    starts: np.ndarray  # [B]
    members: np.ndarray  # [B, M, T, O], measured from the forecaster's origin
    real: np.ndarray  # [B, T, O], likewise
    running: np.ndarray  # [B, T]: still of the start's episode
    unseen: np.ndarray  # [B, M, T]: that, and in the member's fold


class Forecaster:
    """Its rows [N, ...] are NumPy's. Observations may be float64, and are centred before they are rounded."""

    def __init__(self, policy: Policy, fitted: dict[str, Any] | None = None) -> None:
        self.setup, self.model, self.task = policy.setup, policy.setup.agent.model, policy.setup.task
        if not is_learned(self.model):
            raise InputError("this run has no learned model; `worldmodel fit` makes one")
        if not self.model.has_decoder:
            raise InputError("this run's model has no decoder, so it cannot forecast observations")
        self.columns = labels_of(self.task.observations, self.task.obs_entries, math.prod(self.task.obs_spec.shape))
        self.intervals = Intervals.stored(fitted, len(self.columns) + self.task.actions.low.size) if fitted else None
        self.linear = np.array(fitted["linear"], float) if fitted else None
        self.habit = Habit.stored(fitted["habit"]) if fitted and fitted["habit"] else None
        self.use(policy.params["model"])
        self._members, self._context = self.model.num_members, forecast_context(self.model)
        self._means, self._by_member = jax.jit(self._mean_forecasts), jax.jit(self._members_forecasts)
        self._one_step_forecasts = jax.jit(partial(predict_one_step, self.model, context=self._context))

    def use(self, params: Params) -> None:
        self.params = params
        self._params, self._scales, self._origin = params, history_scales(params), np.zeros(len(self.columns))
        if self._scales:
            self._origin = np.asarray(self._scales["obs_mean"], float)
            self._params = self.model.measured_from(params, self._scales["obs_mean"])

    def __call__(
        self, rows: Transition, starts: np.ndarray, steps: int, ages: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The forecasts [B, T, O] from the rows `starts` [B], and their intervals' half-widths, or NaN.

        If a start was partly filled in, `ages` [B] says how many steps ago the last whole row was.
        """
        mean = self._in_own_units(self._in_pieces(self._means, rows, starts, steps), rows, starts)
        if self.intervals is None:
            return mean, np.full(mean.shape, np.nan)
        stale = np.zeros((len(starts), 1), int) if ages is None else ages[:, None]
        ahead, spreads = (
            stale + np.arange(1, steps + 1),
            self._in_pieces(self._by_member, rows, starts, steps).std(axis=1),
        )
        spreads = np.maximum(spreads, (stale > 0)[..., None] * self.intervals.usual_spreads(ahead))
        actions = windows_around(rows._replace(obs=None, next_obs=None), starts, 0, steps).action
        own, of_actions = np.split(self.outside(mean, actions), [len(self.columns)], axis=-1)
        given = np.maximum(of_actions.max(axis=-1), self._outside_before(rows, starts)[:, None])
        outside = np.maximum.accumulate(np.maximum(own, given[..., None]), axis=1)
        departures = self._departures(rows, starts, mean).max(axis=-1, keepdims=True) if self.habit else 0
        return mean, self.intervals.half_widths(ahead, spreads, outside, departures)

    def following(self, rows: Transition, starts: np.ndarray, steps: int) -> np.ndarray:
        """[B, T, O]: each row's forecast from those before it, with all of their readings that are not NaN."""
        return self._in_own_units(self._in_pieces(self._one_step_forecasts, rows, starts, steps), rows, starts)

    def outside(self, obs: Any, actions: Any) -> np.ndarray:
        """[..., O + A], for flat observations [..., O] and the agent's actions: see `Intervals.outside`."""
        assert self.intervals is not None
        return self.intervals.outside(self._numbers(obs, actions))

    def drop_limits_passed_by(self, obs: np.ndarray) -> None:
        """What the model took for a limit of the machine's is none if one of these readings [N, O] lies beyond it."""
        if self._scales:
            low, high = self._scales["low"], self._scales["high"]
            readings = (obs - self._origin) / self._scales["obs_unit"]
            floor = np.where((readings < low - ROUNDING).any(axis=0) & (low < high), -UNBOUNDED / 2, low)
            ceiling = np.where((readings > high + ROUNDING).any(axis=0) & (low < high), UNBOUNDED / 2, high)
            self._params = with_scales(self._params, low=floor, high=ceiling)

    def left_out_forecasts(self, rows: Transition, horizon: int) -> LeftOut:
        """On the rows that the model was fitted on."""
        count, longest = len(rows.reward), steps_into_episode(rows.terminated | rows.truncated).max() + 1
        steps = int(min(horizon, longest))
        size = min(CALIBRATED_STARTS, NUMBERS_AT_ONCE // (steps * len(self.columns) * self._members) + 1)
        starts = np.unique(np.random.default_rng(0).permutation(count)[:size])
        windows = self._centred(windows_around(rows, starts, self._context, steps))
        real, running = jax.device_get(by_time(what_followed(windows, self._context)))
        members = self._in_pieces(self._by_member, rows, starts, steps)
        in_fold = left_out(self._members, count)[:, (starts[:, None] + np.arange(steps)) % count].swapaxes(0, 1)
        return LeftOut(starts, members, real.next_obs, running, in_fold & running[:, None])

    def calibrate(self, rows: Transition, horizon: int, habit: Habit | None = None) -> Intervals:
        """On the rows that the model was fitted on, whose `habit` that is."""
        starts, members, real, running, unseen = self.left_out_forecasts(rows, max(horizon, CALIBRATED_STEPS))
        count, steps, spreads, self.habit = len(rows.reward), running.shape[1], members.std(axis=1), habit
        if habit:
            departures = self._departures(rows, starts, members.mean(axis=1) + self._origin)
            farthest = (departures * running[..., None])[:, :PATIENCE].max(axis=1)
            self.habit = habit._replace(usual=habit.usual * np.maximum(np.quantile(farthest, LEVEL, axis=0), 1))
        errors = np.sqrt((np.square(members - real[:, None]) - np.square(DEVIATIONS * spreads[:, None])).clip(0))
        each = (errors[:, :, step][unseen[:, :, step]] for step in range(steps))
        widths = [np.quantile(x, LEVEL, axis=0) for step, x in enumerate(each) if len(x) >= FEWEST_ERRORS or not step]
        usual = [spreads[running[:, step], step].mean(axis=0) for step in range(len(widths))]

        obs, next_obs = (np.reshape(x, (count, -1)).astype(float) for x in (rows.obs, rows.next_obs))
        numbers = np.concatenate([self._numbers(x, rows.action) for x in (obs, next_obs)])
        numbers[:, : len(self.columns)][:, np.asarray(are_counters(self._scales)) if self._scales else []] = np.nan
        self.intervals = Intervals(
            widths=np.maximum.accumulate(widths),
            spreads=np.array(usual),
            low=numbers.min(axis=0),
            high=numbers.max(axis=0),
            changes=(next_obs - obs).std(axis=0),
        )
        return self.intervals

    def _departures(self, rows: Transition, starts: np.ndarray, forecasts: np.ndarray) -> np.ndarray:
        """[B, T, actions]: see `Habit.departures`."""
        assert self.habit is not None
        past = places_before(starts, steps_into_episode(rows.terminated | rows.truncated), len(self.habit.weights))
        ahead = (starts[:, None] + np.arange(1, forecasts.shape[1])) % len(rows.reward)
        obs = np.concatenate([rows.obs[past].reshape(*past.shape, -1), forecasts[:, :-1]], axis=1)
        return self.habit.departures(self._numbers(obs, rows.action[np.hstack([past, ahead])]))

    def _numbers(self, obs: Any, actions: Any) -> np.ndarray:
        own = self.task.actions.numbers(actions) if isinstance(self.task.action_space, Discrete) else actions
        return np.concatenate([obs, np.reshape(own, (*obs.shape[:-1], -1))], axis=-1)

    def _outside_before(self, rows: Transition, starts: np.ndarray) -> np.ndarray:
        """[B]: the farthest among the rows that the model remembers at the starts."""
        ages = steps_into_episode(rows.terminated | rows.truncated)[starts, None]
        places = starts[:, None] - np.minimum(np.arange(self.model.context_rows), ages)
        return self.outside(rows.obs[places].reshape(*places.shape, -1), rows.action[places]).max(axis=(1, 2))

    def _centred(self, windows: Transition) -> Transition:
        if not self._scales:
            return windows
        origin = self._origin.reshape(self.task.obs_spec.shape)
        return windows._replace(obs=np.float32(windows.obs - origin), next_obs=np.float32(windows.next_obs - origin))

    def _in_own_units(self, centred: np.ndarray, rows: Transition, starts: np.ndarray) -> np.ndarray:
        """[B, T, O]. What has not moved but for rounding is the start's own reading, to its last digit."""
        found, start = centred + self._origin, rows.obs[starts].reshape(len(starts), 1, -1)
        return np.where(np.abs(found - start) <= 3e-7 * np.abs(centred), start, found)

    def _in_pieces(self, function: Callable[..., Any], rows: Transition, starts: np.ndarray, steps: int) -> Any:
        size = max(NUMBERS_AT_ONCE // (steps * (len(self.columns) + 8) * 10 * self._members), 1)
        count = math.ceil(len(starts) / size)
        pieces = np.resize(starts, (count, math.ceil(len(starts) / count)))  # of one size, for one compilation
        windows = (self._centred(windows_around(rows, x, self._context, steps)) for x in pieces)
        return np.concatenate([function(self._params, each) for each in windows])[: len(starts)]

    def _mean_forecasts(self, params: Params, windows: Transition) -> Any:
        """[B, T, O]."""
        return by_time(predict(self.model, params, windows, self._context).obs[:, 0])

    def _members_forecasts(self, params: Params, windows: Transition) -> Any:
        """[B, M, T, O]."""
        for_each = jax.tree.map(lambda x: jnp.stack([x] * self._members), windows)
        return by_time(predict_by_member(self.model, params, for_each, self._context))
