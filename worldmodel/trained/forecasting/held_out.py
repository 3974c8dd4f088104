"""Rows that a stored run never learned from, and its errors on them."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from environments.spaces.spaces import Spaces
from worldmodel.config.options.plug_ins import is_users
from worldmodel.config.options.replay import DatasetOptions
from worldmodel.datasets.fitting import transitions_of
from worldmodel.datasets.reading import read_recording
from worldmodel.datasets.recording import Recording
from worldmodel.datasets.source import Step
from worldmodel.errors import InputError, blaming_file
from worldmodel.loop.data import layout_of
from worldmodel.replay.ring import Transition
from worldmodel.results.fitted import read_fitted
from worldmodel.trained.forecasting.forecaster import Forecaster
from worldmodel.trained.forecasting.scores import HORIZON, test_forecasts
from worldmodel.trained.policy import Policy
from worldmodel.trained.stored import StoredRun

WINDOW = 16  # steps
_BASE = np.uint64(0x9E3779B97F4A7C15)


class Unseen(NamedTuple):
    """A stored model, and rows [N, ...] that its weights never saw."""

    stored: StoredRun
    policy: Policy
    rows: Transition


class AllSeen(InputError):
    """A file that has nothing new to test on."""


def read_to_test(options: DatasetOptions, step: Step | None = None, migrated: str | None = None) -> Recording:
    """No code is run for it, so rewards that a function gave are zeros here."""
    layout = layout_of(options) | ({"reward": None} if is_users(options.reward) else {})
    return read_recording(options.path, options.max_episode_steps, step, migrated, **layout)


def as_rows(recording: Recording, spaces: Spaces, name: str) -> Transition:
    """[N, ...], with the observations in float64 if float32 blurs them. Actions may lie outside the spaces' bounds."""
    with blaming_file(name):
        rows = Transition(*transitions_of(recording, spaces, bounded=False)[:6])
    exact = recording.exact
    return rows if exact is None else rows._replace(obs=exact[:, 0], next_obs=exact[:, 1])


def rows_of_file(options: DatasetOptions, spaces: Spaces, step: Step | None, migrated: str | None = None) -> Transition:
    """All of another file than the fitted one, in the fitted `step`. What had to be inferred is warned of."""
    recording = read_to_test(options, step, migrated)
    for note in recording.notes:
        warnings.warn(f"{options.name}: {note}", stacklevel=2)
    return as_rows(recording, spaces, options.name)


def new_rows(rows: Transition, learned: np.ndarray, name: str) -> Transition:
    """Without those of which there are `learned` fingerprints."""
    new = without_seen(rows, learned)
    if seen := len(rows.reward) - len(new.reward):
        if len(new.reward) < WINDOW:
            raise AllSeen(f"{name}: the model learns from these same rows, so errors on them would flatter it")
        warnings.warn(f"{name}: {seen:,} of its steps are learned from, and are left out of the test", stacklevel=2)
    return new


def held_out_rows(recording: Recording, options: DatasetOptions, spaces: Spaces) -> Transition:
    """The dataset's end, without what repeats earlier rows, as in overlapping exports."""
    learned, held_out = (as_rows(part, spaces, options.name) for part in recording.split(options.holdout))
    try:
        return new_rows(held_out, fingerprints(learned), options.name)
    except AllSeen:
        if options.paths[1:]:
            raise
        return held_out  # the machine itself repeats exactly


def unseen_rows(stored: StoredRun, policy: Policy) -> Unseen:
    """For a run with no environment: the file that was named anew, or else what was held out.

    A fit's model for use has learned from its held-out rows too. For those, the model that was tested takes its place.
    """
    has_tested = stored.folder.tested.results.is_file()
    if stored.has_new_dataset or not has_tested:
        try:
            return Unseen(stored, policy, _rows_to_test(stored, policy))
        except AllSeen:
            if not has_tested:
                raise
    tested = stored.of_folder(stored.folder.tested)
    policy = tested.policy(0)
    rows = _rows_to_test(tested, policy)
    warnings.warn("the model for use has learned from these rows, so this is the one that fit tested", stacklevel=2)
    return Unseen(tested, policy, rows)


def errors_on_file(stored: StoredRun, policy: Policy) -> dict[str, Any]:
    stored, policy, rows = unseen_rows(stored, policy)
    fitted = read_fitted(stored.folder)
    return test_forecasts(Forecaster(policy, fitted), rows, fitted["horizon"] if fitted else HORIZON).summary


def _rows_to_test(stored: StoredRun, policy: Policy) -> Transition:
    config, spaces = policy.setup.config, policy.setup.task.spaces
    if config.machine and not stored.has_new_dataset:
        warnings.warn("the model has learned from these steps; for others, set dataset.path", stacklevel=2)
        return as_rows(read_recording(stored.folder.steps), spaces, str(stored.folder.steps))
    options = config.dataset
    fitted = read_fitted(stored.folder) or {}
    assert options is not None
    path = options.path if stored.has_new_dataset else fitted.get("test_path")
    if not (path or options.holdout):
        raise InputError(
            "this run learned from a dataset alone; name an environment with --set env.name=..., "
            "or a file to test its model on with --set dataset.path=..."
        )
    if path:
        options = options.model_copy(update={"path": path})
        rows = rows_of_file(options, spaces, fitted.get("step"), config.migrated)
    else:
        rows = held_out_rows(read_to_test(options, None, config.migrated), options, spaces)
    fits = [stored.folder] * bool(path) + [stored.begun_from]
    for file in (fit.fitted_steps for fit in fits if fit and fit.fitted_steps.is_file()):
        with blaming_file(file):
            learned = np.load(file)
        rows = new_rows(rows, learned, options.name)
    return rows


def fingerprints(rows: Transition) -> np.ndarray:
    """A hash of each run of 16 steps; 0 for one that mostly stands still, as new rows may do in just the same way."""
    if len(rows.reward) < WINDOW:
        return np.zeros(0, np.uint64)
    numbers = np.hstack([np.float32(x).reshape(len(rows.reward), -1) for x in (rows.obs, rows.action)])
    powers = np.cumprod(np.full(numbers.shape[1] + WINDOW, _BASE))
    steps = numbers.view(np.uint32) @ powers[WINDOW:]
    windows = sliding_window_view(steps ^ (steps >> np.uint64(29)), WINDOW)
    moves = (windows[:, 1:] != windows[:, :-1]).sum(axis=1) >= WINDOW // 2
    return np.where(moves, windows @ powers[:WINDOW], np.uint64(0))


def without_seen(rows: Transition, learned: np.ndarray) -> Transition:
    """The rows [N, ...] but for those of which the `learned` fingerprints know. Where some go, an episode ends."""
    own = fingerprints(rows)
    if not (is_known := np.isin(own, learned) & (own != 0)).any():
        return rows
    is_seen = np.convolve(is_known, np.ones(WINDOW, int)) > 0
    ended = rows._replace(truncated=rows.truncated | np.roll(is_seen, -1))
    return Transition(*(column[~is_seen] for column in ended[:6]))
