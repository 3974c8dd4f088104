"""Which forecast each column gets: the networks', a linear model's, the last reading, or a blend of them."""

import numpy as np

from worldmodel.maths.pytrees import Params
from worldmodel.models.recent_rows import history_scales
from worldmodel.models.state_space import StateSpace, with_blend
from worldmodel.replay.offline import FOLDS, left_out
from worldmodel.replay.ring import Transition
from worldmodel.trained.forecasting.forecaster import Forecaster
from worldmodel.trained.forecasting.linear import Lagged, fit_linear, in_numbers

PARTS = "the networks", "the linear model", "the last value"
# Shares of those. The simple forecasts come first.
BLENDS = np.array([[0, 0, 2], [0, 2, 0], [2, 0, 0], [1, 1, 0], [1, 0, 1], [0, 1, 1]]) / 2
FLATTERY = 2.0  # under feedback, the networks' errors count so many times, unless the linear model has an equal share


def blended(forecaster: Forecaster, params: Params, rows: Transition, horizon: int, is_feedback: bool) -> Params:
    """The parameters, with the linear models and the shares that forecast the members' left-out rows best."""
    model = forecaster.model
    assert isinstance(model, StateSpace)
    log, folds = (
        Lagged.of(in_numbers(rows, model.task.actions), most_lags=model.lags),
        left_out(FOLDS, len(rows.reward)),
    )
    fits = [fit_linear(log, model.options.ignored, counted) for counted in (None, *~folds)]
    whole, *each = (_standardised(x, params, model.lags) for x in fits)
    params = with_blend(params, linear=whole, member_linear=np.stack(each)[np.arange(model.num_members) % FOLDS])

    errors = []
    for shares in np.eye(len(PARTS), dtype=np.float32):
        forecaster.use(with_blend(params, shares=np.repeat(shares[:, None], model.obs_size, axis=1)))
        found = forecaster.left_out_forecasts(rows, horizon)
        errors.append(found.members - found.real[:, None])
    in_fold = np.arange(model.num_members) % FOLDS == np.arange(min(FOLDS, model.num_members))[:, None]
    errors_by_fold = [np.stack([x[:, own].mean(axis=1) for x in errors]) for own in in_fold]
    counted = [found.unseen[:, own.argmax()] for own in in_fold]
    shares = best_shares([x[:, kept] for x, kept in zip(errors_by_fold, counted, strict=True)], is_feedback)

    first = np.concatenate([x[:, kept[:, 0], 0] for x, kept in zip(errors_by_fold, counted, strict=True)], axis=1)
    noise = np.sqrt(np.square((shares[:, None] * first).sum(axis=0)).mean(axis=0))
    return with_blend(
        params, shares=np.asarray(shares, np.float32), noise=np.asarray(noise / _units(params)[0], np.float32)
    )


def best_shares(errors: list[np.ndarray], is_feedback: bool) -> np.ndarray:
    """[3, O], from each fold's errors [3, N, O] of the three parts.

    A column keeps the better of the simple forecasts, unless the best blend beats that in all folds but one.
    Under feedback the coming actions tell of the coming readings. Networks that learn over many steps use that, so
    their errors flatter them, while least squares over one step is not misled (Forssell and Ljung, 1999).
    """
    squares = np.stack([np.square(np.tensordot(BLENDS, x, 1)).sum(axis=1) for x in errors if x.size])
    totals, columns = np.nan_to_num(squares.sum(axis=0), nan=np.inf), np.arange(squares.shape[2])
    totals[BLENDS[:, 1] < BLENDS[:, 0]] *= FLATTERY**2 if is_feedback else 1
    simple, best = totals[:2].argmin(axis=0), totals.argmin(axis=0)
    losses = (squares[:, best, columns] > squares[:, simple, columns]).sum(axis=0)
    return BLENDS[np.where(losses <= 1, best, simple)].T


def _standardised(coefficients: np.ndarray, params: Params, lags: int) -> np.ndarray:
    """From `fit_linear`'s to the model's, whose offsets from the newest row lose nothing in float32."""
    scales, (obs_unit, action_unit) = history_scales(params) or {}, _units(params)
    own_lags = (len(coefficients) - 1) // (len(obs_unit) + len(action_unit))
    own, driven = (
        x.reshape(own_lags, -1, len(obs_unit)) for x in np.split(coefficients[:-1], [own_lags * len(obs_unit)])
    )
    own = np.concatenate([own[:-1], [own.sum(axis=0) - np.eye(len(obs_unit))]])
    constant = coefficients[-1] + scales["obs_mean"] @ own[-1] + scales["action_mean"] @ driven.sum(axis=0)
    parts = [
        np.pad(x * unit[:, None], [(lags - own_lags, 0), (0, 0), (0, 0)])
        for x, unit in ((own, obs_unit), (driven, action_unit))
    ]
    return np.asarray(np.vstack([*(x.reshape(-1, len(obs_unit)) for x in parts), constant]) / obs_unit, np.float32)


def _units(params: Params) -> tuple[np.ndarray, np.ndarray]:
    scales = history_scales(params) or {}
    return np.asarray(scales["obs_unit"], float), np.asarray(scales["action_unit"], float)
