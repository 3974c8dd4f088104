"""Least squares on a log's last rows, in float64, and the linear model that is a forecast's baseline."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from environments import Box, Discrete
from environments.spaces.actions import Actions
from worldmodel.datasets.recording import steps_into_episode
from worldmodel.models.recent_rows import COUNTING_SHARE
from worldmodel.replay.ring import Transition

LAGS, MOST_INPUTS, MOST_ROWS = 10, 512, 50_000
RIDGES = 10.0 ** np.arange(-10, 7)
LARGEST_POLE = 1.001  # a tank or a meter has one at 1


class Lagged(NamedTuple):
    """N of a log's rows, each with the L − 1 before it. All is standardised."""

    places: np.ndarray  # [N]
    obs: np.ndarray  # [N, L, O]
    actions: np.ndarray  # [N, L, A]
    changes: np.ndarray  # [N, O], to the next observation
    means: np.ndarray  # [O + A]
    units: np.ndarray
    counts: np.ndarray  # [O]: whether a column only rises, so that its level tells nothing but the time

    @staticmethod
    def of(rows: Transition, space: Box | Discrete | None = None, most_lags: int = LAGS) -> "Lagged":
        """Rows near an episode's start count only if the others are too few."""
        obs, actions = numbers_of(rows, space)
        numbers, ages = np.hstack([obs, actions]), steps_into_episode(rows.terminated | rows.truncated)
        means, units = numbers.mean(axis=0), np.where(np.ptp(numbers, axis=0) > 0, numbers.std(axis=0), np.inf)
        lags = min(most_lags, max(MOST_INPUTS // len(means), 1))
        chosen = np.flatnonzero(ages >= lags - 1)
        chosen = chosen if len(chosen) > 3 * lags * len(means) else np.arange(len(ages))
        chosen = chosen[:: math.ceil(len(chosen) / MOST_ROWS)]
        past = ((numbers - means) / units)[places_before(chosen, ages, lags)]
        changes, size = (np.reshape(rows.next_obs, obs.shape) - obs) / units[: obs.shape[1]], obs.shape[1]
        counts = (np.diff(obs, axis=0) >= 0).all(axis=0) & ((changes > 0).mean(axis=0) > COUNTING_SHARE)
        return Lagged(chosen, past[..., :size], past[..., size:], changes[chosen], means, units, counts)

    def regressors(self, ignored: Sequence[int] = ()) -> np.ndarray:
        """[N, L · (O + A)]: the older observations' offsets from the newest, the newest, and the actions."""
        newest, is_read = self.obs[:, -1:], ~np.isin(np.arange(self.actions.shape[2]), ignored)
        return side_by_side(self.obs[:, :-1] - newest, newest * ~self.counts, self.actions * is_read)


def side_by_side(*parts: np.ndarray) -> np.ndarray:
    return np.hstack([x.reshape(len(x), math.prod(x.shape[1:])) for x in parts])


def least_squares(inputs: np.ndarray, targets: np.ndarray, ridge: float) -> np.ndarray:
    """Coefficients [inputs + 1, targets], of which the last row is the constant."""
    centre, level = inputs.mean(axis=0), targets.mean(axis=0)
    centred = inputs - centre
    gram = centred.T @ centred / len(inputs) + ridge * np.eye(len(centre))
    slopes = np.linalg.solve(gram, centred.T @ (targets - level) / len(inputs))
    return np.vstack([slopes, level - centre @ slopes])


def fit_linear(log: Lagged, ignored: Sequence[int] = (), counted: np.ndarray | None = None) -> np.ndarray:
    """Coefficients [L · (O + A) + 1, O] in the columns' own units, from the `counted` ones of the log's rows.

    It has the least ridge penalty that makes it stable. With a very large one, it would repeat the last value.
    """
    kept = slice(None) if counted is None or not counted[log.places].any() else counted[log.places]
    inputs, changes, (_, lags, size) = log.regressors(ignored)[kept], log.changes[kept], log.obs.shape
    for ridge in RIDGES:
        found = least_squares(inputs, changes, ridge)
        own = found[: lags * size].reshape(lags, size, size)
        own[-1] += np.eye(size) - own[:-1].sum(axis=0)  # now of the rows themselves, and for the next one
        companion = np.hstack([np.eye(lags * size, (lags - 1) * size, -size), found[: lags * size]])
        if np.abs(np.linalg.eigvals(companion)).max() <= LARGEST_POLE:
            break
    means, units = (np.concatenate([np.tile(x, lags) for x in np.split(y, [size])]) for y in (log.means, log.units))
    unit = np.nan_to_num(log.units[:size], posinf=0)
    slopes = found[:-1] * unit / units[:, None]
    return np.vstack([slopes, log.means[:size] + unit * found[-1] - means @ slopes])


def linear_forecast(
    coefficients: np.ndarray, rows: Transition, space: Box | Discrete, starts: np.ndarray, steps: int
) -> np.ndarray:
    """[B, T, O], from the rows `starts` [B]."""
    obs, actions = numbers_of(rows, space)
    lags = (len(coefficients) - 1) // (obs.shape[1] + actions.shape[1])
    places = places_before(starts, steps_into_episode(rows.terminated | rows.truncated), lags)
    seen, found = obs[places], []
    with np.errstate(all="ignore"):  # a stored one may be unstable
        for _ in range(steps):
            found.append(side_by_side(seen, actions[places]) @ coefficients[:-1] + coefficients[-1])
            seen = np.concatenate([seen[:, 1:], found[-1][:, None]], axis=1)
            places = np.concatenate([places[:, 1:], places[:, -1:] + 1], axis=1)
    return np.stack(found, axis=1)


def in_numbers(rows: Transition, actions: Actions) -> Transition:
    """With actions [N, A] as a table has them, where the agent's are indices."""
    numbers = actions.numbers(rows.action) if isinstance(actions.space, Discrete) else rows.action
    return rows._replace(action=np.reshape(numbers, (*rows.reward.shape, -1)))


def numbers_of(rows: Transition, space: Box | Discrete | None) -> tuple[np.ndarray, np.ndarray]:
    """Observations [N, O] and actions [N, A], which are one-hot if they have a discrete `space`."""
    action = jax.nn.one_hot(rows.action, space.n) if isinstance(space, Discrete) else rows.action
    return np.reshape(rows.obs, (len(action), -1)).astype(float), np.reshape(action, (len(action), -1)).astype(float)


def places_before(rows: np.ndarray, ages: np.ndarray, lags: int) -> np.ndarray:
    """[B, lags], up to the `rows` [B]. An episode's first row stands for any before it."""
    return rows[:, None] - np.minimum(np.arange(lags)[::-1], ages[rows, None])
