"""A stored model's forecasts, and their 90% intervals."""

import json
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from environments.spaces.observations import labels_of
from worldmodel.datasets.recording import steps_into_episode
from worldmodel.errors import InputError
from worldmodel.maths.pytrees import Params
from worldmodel.models.contract import TrainedModel
from worldmodel.models.forecasts import context_of, forecast, member_forecasts, members_of, outcomes
from worldmodel.replay.folds import left_out, windows_around
from worldmodel.replay.ring import Transition
from worldmodel.results.folder import RunFolder
from worldmodel.trained.policy import Policy

FORMAT = 1
LEVEL, DEVIATIONS = 0.9, 1.645  # a normal value is within so many of its mean that often
CALIBRATED_STEPS, CALIBRATED_STARTS, FEWEST_ERRORS = 200, 1024, 20
NUMBERS_AT_ONCE = 20_000_000


class Forecaster:
    """An interval's half-width is √(w² + (1.645 s)²), where s is the deviation among the members' forecasts.

    `widths` [steps, O] holds w: the least with which intervals cover nine in ten of the errors that members made that
    far ahead, on rows that they did not learn from. Further ahead, the last is kept.
    """

    def __init__(self, policy: Policy, fitted: dict[str, Any] | None = None) -> None:
        self.setup, self.model, self.task = policy.setup, policy.setup.agent.model, policy.setup.task
        if not isinstance(self.model, TrainedModel):
            raise InputError("this run has no learned model; `worldmodel fit` makes one")
        self.columns = labels_of(self.task.observations, self.task.obs_entries, math.prod(self.task.obs_spec.shape))
        self.widths, self.linear = (np.array(fitted[x], float) if fitted else None for x in ("widths", "linear"))
        self._forecasts = partial(jax.jit(self._mean_and_members), policy.params["model"])

    def __call__(self, rows: Transition, starts: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """The forecasts [B, T, O] from the rows `starts` [B], and their intervals' half-widths, or NaN."""
        mean, members = self._of(rows, starts, steps)
        if self.widths is None:
            return mean, np.full(mean.shape, np.nan)
        widths = self.widths[np.minimum(np.arange(steps), len(self.widths) - 1)]
        return mean, np.hypot(widths[None], DEVIATIONS * members.std(axis=1))

    def calibrate(self, rows: Transition, horizon: int) -> None:
        """On the rows that the model was fitted on."""
        count, longest = len(rows.reward), steps_into_episode(rows.terminated | rows.truncated).max() + 1
        steps = int(min(max(horizon, CALIBRATED_STEPS), longest))
        size = min(CALIBRATED_STARTS, NUMBERS_AT_ONCE // (steps * len(self.columns) * members_of(self.model)) + 1)
        starts = np.unique(np.random.default_rng(0).permutation(count)[:size])
        real, running = map(
            np.asarray, outcomes(self.model, windows_around(rows, starts, context_of(self.model), steps))
        )
        members = self._of(rows, starts, steps)[1]
        unexplained = np.square(members - real[:, None]) - DEVIATIONS**2 * members.var(axis=1, keepdims=True)
        errors = np.sqrt(unexplained.clip(0))
        unseen = left_out(members_of(self.model), count)[:, (starts[:, None] + np.arange(steps)) % count].swapaxes(0, 1)
        each = (errors[:, :, step][unseen[:, :, step] & running[:, None, step]] for step in range(steps))
        widths = [np.quantile(x, LEVEL, axis=0) for step, x in enumerate(each) if len(x) >= FEWEST_ERRORS or not step]
        self.widths = np.maximum.accumulate(widths)

    def _of(self, rows: Transition, starts: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        size = max(NUMBERS_AT_ONCE // (steps * (len(self.columns) + 8) * 10 * members_of(self.model)), 1)
        pieces = np.array_split(starts, -(-len(starts) // size))
        found = (self._forecasts(windows_around(rows, x, context_of(self.model), steps)) for x in pieces)
        mean, members = (np.concatenate(x) for x in zip(*found, strict=True))
        return mean, members

    def _mean_and_members(self, params: Params, windows: Transition) -> tuple[Any, Any]:
        """[B, T, O] and [B, M, T, O]."""
        for_each = jax.tree.map(lambda x: jnp.stack([x] * members_of(self.model)), windows)
        return forecast(self.model, params, windows), member_forecasts(self.model, params, for_each).swapaxes(0, 1)


def read_fitted(folder: RunFolder) -> dict[str, Any] | None:
    """What `fit` added to the run, if it made it."""
    if not folder.fitted.is_file():
        return None
    try:
        fitted = json.loads(folder.fitted.read_bytes())
        if fitted["format"] > FORMAT:
            raise InputError(f"{folder.fitted} was written by a later release; upgrade worldmodel")
        return {name: fitted[name] for name in ("widths", "linear", "test_path", "horizon")}
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder.fitted} is damaged ({type(error).__name__}: {error}); fit again") from error
