"""The last rows of a log as a model reads them: standardised, by scales and bounds that the dataset fixes.

A column that only ever rose is a counter: it has no bounds, and networks see how it changes, but not its level.
One that never changed has equal bounds: it stays as it is observed, and networks do not see it.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.batch import select
from worldmodel.errors import InputError
from worldmodel.maths.pytrees import Params
from worldmodel.maths.scales import Scale, along
from worldmodel.models.statistics import STATISTICS
from worldmodel.networks.observations import flatten
from worldmodel.replay.offline import windows_around
from worldmodel.replay.ring import Transition
from worldmodel.replay.samplers import episode_starts

MOST_INPUTS, MOST_FITTED_ROWS = 2048, 20_000
FAINTEST = 1e-3  # a direction of the inputs with less variance than this is not magnified to 1
ROUNDING = 1e-3  # deviations
SATURATED_SHARE = 0.005  # of the rows: fewer at a column's extreme show no limit of the machine's
COUNTING_SHARE = 0.05  # of the steps: a column that rises in fewer is a set point, and no counter
UNBOUNDED, UNKNOWN_UNIT = 1e30, 1e12


class RecentRows:
    """A *window* [B, S] holds the last K observations, the K − 1 actions between them, and whether any was taken.

    With the action that follows in place of that flag, it is *recent* [B, K · (O + A)]. Before an episode's start,
    the machine is taken to have rested at its first observation and action. Actions are given as real numbers.
    """

    def __init__(self, rows: int, obs_size: int, action_size: int) -> None:
        self.rows, self.obs_size, self.action_size = rows, obs_size, action_size
        self.size, self._end = rows * (obs_size + action_size), rows * obs_size
        if self.size > MOST_INPUTS:
            raise InputError(
                f"agent.model.history: its rows hold {self.size:,} numbers, and the limit is {MOST_INPUTS:,}"
            )

    def init_scales(self) -> Params:
        scales = {name: jnp.ones(self.obs_size) for name in ("obs_mean", "obs_unit", "change_unit", "low", "high")}
        scales |= {name: jnp.ones(self.action_size) for name in ("action_mean", "action_unit")}
        return scales | {"whitening": jnp.eye(self.size), "known": jnp.zeros(())}

    def blank(self, count: int) -> Array:
        return jnp.zeros((count, self.size - self.action_size + 1))

    def after(self, params: Params, window: Array, action: Array, obs: Array, first: Array) -> Array:
        """The window, once `action` has led to `obs`."""
        obs = scale_of(params, "obs").standardised(flatten(obs))
        resting = jnp.concatenate([jnp.tile(obs, (1, self.rows)), window[:, self._end :] * 0], axis=1)
        return select(first, resting, self.pushed(self.with_action(params, window, action), obs))

    def with_action(self, params: Params, window: Array, action: Array) -> Array:
        action = scale_of(params, "action").standardised(action)
        earlier = jnp.where(window[:, -1:] > 0, window[:, self._end : -1], jnp.tile(action, (1, self.rows - 1)))
        return jnp.concatenate([window[:, : self._end], earlier, action], axis=1)

    def pushed(self, recent: Array, obs: Array) -> Array:
        """The next window."""
        older, actions = recent[:, self.obs_size : self._end], recent[:, self._end + self.action_size :]
        return jnp.concatenate([older, obs, actions, jnp.ones((len(obs), 1))], axis=1)

    def of(self, params: Params, obs: Array, actions: Array) -> Array:
        """Recent, from [B, K, O] and [B, K, A] in their own units."""
        parts = scale_of(params, "obs").standardised(obs), scale_of(params, "action").standardised(actions)
        return jnp.concatenate([flatten(x) for x in parts], axis=1)

    def in_last_episode(self, windows: Transition) -> Transition:
        """Windows [B, K, ...], in which the last episode's first row stands for any before it."""
        places = jnp.arange(self.rows)[None]
        first = (places * episode_starts(windows)).max(axis=1, keepdims=True)
        return jax.tree.map(lambda x: x[jnp.arange(len(x))[:, None], jnp.maximum(places, first)], windows)

    def split(self, recent: Array) -> tuple[Array, Array]:
        """[B, K, O] and [B, K, A]."""
        obs, actions = (x.reshape(len(x), self.rows, -1) for x in (recent[:, : self._end], recent[:, self._end :]))
        return obs, actions

    def newest(self, window: Array) -> Array:
        return window[..., self._end - self.obs_size : self._end]

    def visible(self, params: Params, recent: Array) -> Array:
        """Without the counters' levels and the constants, of whose other values the data say nothing."""
        scales = params[STATISTICS]["history"]
        levels = jnp.where(are_counters(scales)[None], self.newest(recent), 0)
        varies = jnp.tile(scales["low"] < scales["high"], self.rows)[None]
        obs = (recent[:, : self._end] - jnp.tile(levels, (1, self.rows))) * varies
        return jnp.concatenate([obs, recent[:, self._end :]], axis=1)

    def whitened(self, params: Params, recent: Array) -> Array:
        """Neighbouring rows are nearly equal, and what matters is their difference."""
        return self.visible(params, recent) @ params[STATISTICS]["history"]["whitening"]

    def fitted(
        self, params: Params, rows: Transition, origin: Any, ignored: Sequence[int] = ()
    ) -> tuple[Params, np.ndarray, Array]:
        """The scales of a dataset's rows [N, ...], whose observations are measured from `origin` [O].

        Also the places of some of those rows, and each one as recent. The `ignored` actions are scaled to nothing.
        """
        obs, next_obs = flatten(rows.obs), flatten(rows.next_obs)
        mean = jax.lax.optimization_barrier(obs.mean(axis=0) + origin)  # one that float32 can store
        unit = Scale.fitted(rows.action, UNKNOWN_UNIT).unit
        unit = jnp.where(np.isin(np.arange(self.action_size), ignored), UNKNOWN_UNIT * unit, unit)
        params = with_scales(params, obs_mean=mean - origin, obs_unit=Scale.fitted(obs).unit)
        params = with_scales(params, action_mean=rows.action.mean(axis=0), action_unit=unit, known=jnp.ones(()))

        before, after = (scale_of(params, "obs").standardised(x) for x in (obs, next_obs))
        never_falls = (after >= before).all(axis=0) & (before[1:] >= after[:-1]).all(axis=0)
        counts = never_falls & ((after > before).mean(axis=0) > COUNTING_SHARE)
        low = jnp.where(counts, -UNBOUNDED, -_ceilings(-before, -after))
        high = jnp.where(counts, UNBOUNDED, _ceilings(before, after))
        params = with_scales(params, low=low, high=high, change_unit=Scale.fitted(after - before).unit)

        chosen = np.unique(np.linspace(0, len(obs) - 1, MOST_FITTED_ROWS).astype(int))
        windows = self.in_last_episode(windows_around(rows._replace(obs=obs), chosen, self.rows - 1, 1))
        recent = self.of(params, windows.obs, windows.action)
        seen = self.visible(params, recent)
        variances, directions = jnp.linalg.eigh(seen.T @ seen / len(seen))
        whitening = directions / jnp.sqrt(jnp.maximum(variances, 0) + FAINTEST)[None]
        return with_scales(params, whitening=whitening), chosen, recent


def scale_of(params: Params, name: str) -> Scale:
    scales = params[STATISTICS]["history"]
    return Scale(scales[f"{name}_mean"], scales[f"{name}_unit"])


def history_scales(params: Params) -> Params | None:
    """The scales and bounds of a model's parameters, if it reads `RecentRows`."""
    return params.get(STATISTICS, {}).get("history") if "members" in params else None


def with_scales(params: Params, **changed: Any) -> Params:
    return params | {STATISTICS: params[STATISTICS] | {"history": params[STATISTICS]["history"] | changed}}


def measured_from(params: Params, origin: Any) -> Params:
    return with_scales(params, obs_mean=params[STATISTICS]["history"]["obs_mean"] - origin)


def are_counters(scales: Params) -> Array:
    return scales["high"] >= UNBOUNDED


def bounds_from(params: Params, reading: Array) -> tuple[Array, Array]:
    """Of a forecast from a standardised reading [B, O]. A bound that the reading has passed was none."""
    low, high = (along(reading, params[STATISTICS]["history"][name]) for name in ("low", "high"))
    floor = jnp.where(reading < low - ROUNDING, -UNBOUNDED, low)
    ceiling = jnp.where(reading > high + ROUNDING, UNBOUNDED, high)
    return jnp.where(low < high, floor, reading), jnp.where(low < high, ceiling, reading)


def _ceilings(obs: Array, next_obs: Array) -> Array:
    """[O], of standardised rows [N, O]. Without a limit of the machine's, they only keep a forecast from exploding.

    A limit is a column's greatest value, if far more rows lie at it than just below it, and it is left again.
    """
    high = jnp.maximum(obs, next_obs).max(axis=0)
    width = high - jnp.minimum(obs, next_obs).min(axis=0)
    below = high[None] - obs
    is_at = below < 1e-5
    is_near = ~is_at & (below <= jnp.maximum(width / 100, jnp.where(is_at, jnp.inf, below).min(axis=0))[None])
    is_left = (is_at & (next_obs < obs - 1e-5)).any(axis=0)
    is_limit = (is_at.mean(axis=0) > max(SATURATED_SHARE, 10 / len(obs))) & (
        is_at.sum(axis=0) > 2 * is_near.sum(axis=0)
    )
    return high + 10 * width * ~(is_limit & is_left)
