"""What a log can tell of causes: which inputs act, which act at once, and how far its actions were only feedback."""

from typing import Any, NamedTuple

import numpy as np

from worldmodel.replay.offline import FOLDS, left_out
from worldmodel.trained.forecasting.linear import Lagged, least_squares, side_by_side

RIDGE = 1e-6
WORTH_READING = 1.005  # an input is read if some column's error is this much larger without it
MOST_MULTIPLIED = 12  # columns, of which all pairs' products are regressors
SUSPICIOUS = 0.7  # of a column's error: what is left once the next row's action or input is known
POOR_SHARE = 0.5  # an action with less of its moves unexplained was set mostly by feedback
HABIT_LAGS = 4
PATIENCE = 50  # steps over which departures from a habit add up
LEAST_DEPARTURE = 0.7  # deviations of an action, times steps


def idle_inputs(log: Lagged, actions: int) -> list[int]:
    """The places, after so many `actions`, of the inputs that do not help to predict the very next row.

    A set point or a price tells what the controller will do, so a model that reads it credits it with the action's
    effect. The test is of one step, as over several it would foretell the observations through the feedback.
    """
    if actions == log.actions.shape[2]:
        return []
    present = np.hstack([log.obs[:, -1] * ~log.counts, log.actions[:, -1, :actions]])[:, :MOST_MULTIPLIED]
    first, second = np.triu_indices(present.shape[1])
    own = log.regressors()[:, : log.obs[0].size]
    curved = (
        np.square(log.obs * ~log.counts),
        np.square(log.actions[..., :actions]),
        present[:, first] * present[:, second],
    )
    always = side_by_side(own, log.actions[..., :actions], *curved)
    summaries = np.stack([log.actions[:, -1], log.actions[:, -3:].mean(axis=1), log.actions.mean(axis=1)], axis=1)
    read, size = list(range(actions, log.actions.shape[2])), log.changes.shape[1]
    # What `always` explains is taken out once, which leaves each test a small regression (Frisch and Waugh, 1933).
    folds, both = left_out(FOLDS, len(always)), side_by_side(log.changes, summaries)
    unexplained = [both - _predicted(always, both, ~fold) for fold in folds]

    def errors(inputs: list[int]) -> np.ndarray:
        missed = []
        for fold, rest in zip(folds, unexplained, strict=True):
            changes, candidates = rest[:, :size], side_by_side(rest[:, size:].reshape(summaries.shape)[..., inputs])
            missed.append((changes - _predicted(candidates, changes, ~fold))[fold])
        return _root_mean_square(missed)

    with_all = errors(read)
    for candidate in reversed(read.copy()):
        without = errors([x for x in read if x != candidate])
        if (without <= WORTH_READING * with_all).all():
            read.remove(candidate)
    return [x for x in range(actions, log.actions.shape[2]) if x not in read]


def seeming_immediate(log: Lagged) -> list[int]:
    """The actions and inputs whose next value explains much of what the rows so far do not."""
    has_next = np.flatnonzero(np.diff(log.places) == 1)
    if len(has_next) < 2 * FOLDS:
        return []
    regressors, following = log.regressors()[has_next], log.actions[has_next + 1, -1]
    missed, new = (x - _predicted(regressors, x) for x in (log.changes[has_next], following))
    sizes = np.outer(np.square(new).sum(axis=0), np.square(missed).sum(axis=0))
    explained = np.square(new.T @ missed) / np.maximum(sizes, 1e-12)
    return np.flatnonzero((1 - explained < SUSPICIOUS**2).any(axis=1)).tolist()


def unexplained_shares(log: Lagged, actions: int) -> np.ndarray:
    """[actions]: of the moves that an action's own past does not foretell, the share that nothing else does either.

    It is 1 in an experiment, and near 0 where a controller alone set the action (Granger, 1969).
    """
    present, past = log.actions[:, -1, :actions], log.actions[:, :-1]
    with_all = _left_out_errors(_known_before(log, actions), present)
    alone = np.array([_left_out_errors(past[..., action], present[:, [action]])[0] for action in range(actions)])
    return np.divide(with_all, alone, out=np.zeros(actions), where=alone > 0).clip(max=1)


class Habit(NamedTuple):
    """How the log's actions followed from the rows before them: a linear controller, in the columns' own units."""

    weights: np.ndarray  # [L, O + A, actions], which give the departure from it, in an action's deviations
    offset: np.ndarray  # [actions]
    usual: np.ndarray  # [actions]: the summed departure that nine in ten of the log's own forecasts stay within

    @staticmethod
    def of(log: Lagged, actions: int) -> "Habit":
        log = log._replace(obs=log.obs[:, -HABIT_LAGS:], actions=log.actions[:, -HABIT_LAGS:])
        found, size = least_squares(_known_before(log, actions), log.actions[:, -1, :actions], RIDGE), log.obs.shape[2]
        weights = -found[:-1].reshape(log.obs.shape[1], -1, actions)
        weights[-1, size : size + actions] = np.eye(actions)
        weights /= log.units[None, :, None]
        return Habit(weights, -found[-1] - log.means @ weights.sum(axis=0), np.full(actions, LEAST_DEPARTURE))

    @staticmethod
    def stored(fields: dict[str, Any]) -> "Habit":
        return Habit(**{name: np.array(value, float) for name, value in fields.items()})

    def departures(self, rows: np.ndarray) -> np.ndarray:
        """[B, T, actions], in multiples of the usual, for observations and actions [B, L − 1 + T, O + A]."""
        from scipy.signal import lfilter  # slow to import

        steps = rows.shape[1] - len(self.weights) + 1
        each = self.offset + sum(rows[:, lag : lag + steps] @ weights for lag, weights in enumerate(self.weights))
        return np.abs(lfilter([1], [1, 1 / PATIENCE - 1], each, axis=1)) / self.usual


def _known_before(log: Lagged, actions: int) -> np.ndarray:
    """[N, L · (O + A)], with zeros for the actions of the newest row."""
    rows = np.concatenate([log.obs * ~log.counts, log.actions], axis=2)
    rows[:, -1, log.obs.shape[2] :][:, :actions] = 0
    return side_by_side(rows)


def _predicted(inputs: np.ndarray, targets: np.ndarray, fitted_on: Any = slice(None)) -> np.ndarray:
    found = least_squares(inputs[fitted_on], targets[fitted_on], RIDGE)
    return inputs @ found[:-1] + found[-1]


def _left_out_errors(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """[targets], where each fold is predicted from the others."""
    folds = left_out(FOLDS, len(inputs))
    return _root_mean_square([(targets - _predicted(inputs, targets, ~fold))[fold] for fold in folds])


def _root_mean_square(errors: list[np.ndarray]) -> np.ndarray:
    return np.sqrt(np.square(np.concatenate(errors)).mean(axis=0))
