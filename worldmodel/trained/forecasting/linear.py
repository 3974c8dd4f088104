"""The baseline: least squares on the last ten observations and actions, fed its own predictions."""

import jax
import numpy as np

from environments import Box, Discrete
from worldmodel.datasets.recording import steps_into_episode
from worldmodel.replay.ring import Transition

LAGS, MOST_INPUTS, MOST_ROWS = 10, 2048, 50_000


def fit_linear(rows: Transition, space: Box | Discrete) -> np.ndarray:
    """Coefficients [inputs + 1, O]. Rows near an episode's start count only if the others are too few."""
    obs, actions = _numbers(rows, space)
    width = obs.shape[1] + actions.shape[1]
    lags, ages = min(LAGS, max(MOST_INPUTS // width, 1)), steps_into_episode(rows.terminated | rows.truncated)
    chosen = np.flatnonzero(ages >= lags - 1)
    chosen = chosen if len(chosen) > 3 * lags * width else np.arange(len(ages))
    chosen = chosen[:: -(-len(chosen) // MOST_ROWS)]
    places = _places(chosen, ages, lags)
    inputs, targets = _inputs(obs[places], actions[places])[:, :-1], rows.next_obs[chosen].reshape(len(chosen), -1)
    centre, level = inputs.mean(axis=0), targets.mean(axis=0, dtype=float)
    slopes = np.linalg.lstsq(inputs - centre, targets - level, rcond=1e-10)[0]
    return np.vstack([slopes, level - centre @ slopes])


def linear_forecast(
    coefficients: np.ndarray, rows: Transition, space: Box | Discrete, starts: np.ndarray, steps: int
) -> np.ndarray:
    """[B, T, O], from the rows `starts` [B]."""
    obs, actions = _numbers(rows, space)
    lags = (len(coefficients) - 1) // (obs.shape[1] + actions.shape[1])
    places = _places(starts, steps_into_episode(rows.terminated | rows.truncated), lags)
    seen, found = obs[places], []
    with np.errstate(all="ignore"):  # it may be unstable
        for _ in range(steps):
            found.append(_inputs(seen, actions[places]) @ coefficients)
            seen = np.concatenate([seen[:, 1:], found[-1][:, None]], axis=1)
            places = np.concatenate([places[:, 1:], places[:, -1:] + 1], axis=1)
    return np.stack(found, axis=1)


def _numbers(rows: Transition, space: Box | Discrete) -> tuple[np.ndarray, np.ndarray]:
    action = jax.nn.one_hot(rows.action, space.n) if isinstance(space, Discrete) else rows.action
    return np.reshape(rows.obs, (len(action), -1)).astype(float), np.reshape(action, (len(action), -1)).astype(float)


def _places(rows: np.ndarray, ages: np.ndarray, lags: int) -> np.ndarray:
    return rows[:, None] - np.minimum(np.arange(lags)[::-1], ages[rows, None])


def _inputs(obs: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return np.column_stack([obs.reshape(len(obs), -1), actions.reshape(len(obs), -1), np.ones(len(obs))])
