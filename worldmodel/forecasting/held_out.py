"""Rows that a stored run never learned from, and its errors on them."""

import warnings
from typing import Any

from worldmodel.config.options.plug_ins import is_users
from worldmodel.config.options.replay import DatasetOptions
from worldmodel.datasets.fitting import transitions_of
from worldmodel.datasets.reading import blaming_file, read_recording
from worldmodel.datasets.spaces import Spaces
from worldmodel.errors import InputError
from worldmodel.forecasting.forecaster import Forecaster, read_fitted
from worldmodel.forecasting.scores import HORIZON, test_forecasts
from worldmodel.loop.data import layout_of, spaces_of_task
from worldmodel.replay.ring import Transition
from worldmodel.trained.policy import Policy
from worldmodel.trained.stored import StoredRun


def held_out_rows(options: DatasetOptions, spaces: Spaces, path: str | None) -> Transition:
    """[N, ...]: all of the file at `path`, which is laid out as the dataset is; or else the dataset's held-out end.

    No code is run for them, so rewards that a function gave are zeros here.
    """
    layout = layout_of(options) | ({"reward": None} if is_users(options.reward) else {})
    recording = read_recording(path or options.path, options.max_episode_steps, spaces.legacy, **layout)
    with blaming_file(path or options.path):
        rows = transitions_of(recording if path else recording.split(options.holdout)[1], spaces, bounded=False)
    for note in recording.notes if path else ():
        warnings.warn(f"{path}: {note}", stacklevel=2)
    warn_of_new_actions(rows.action, spaces, path or options.path)
    return Transition(*rows[:6])


def warn_of_new_actions(actions: Any, spaces: Spaces, path: str) -> None:
    if not spaces.actions.counts and (outside := spaces.actions.are_outside(actions, 0.1).any(axis=1)).any():
        warnings.warn(
            f"{path}: {outside.sum():,} actions lie well outside the range that the model learned from, "
            "so its forecasts there are guesses",
            stacklevel=2,
        )


def rows_to_test(stored: StoredRun, policy: Policy) -> Transition:
    """For a run with no environment: the file that was named anew, or else what was held out of its fit."""
    options, fitted = policy.setup.config.dataset, read_fitted(stored.folder)
    assert options is not None
    path = options.path if stored.has_new_dataset else fitted and fitted["test_path"]
    if not (path or options.holdout):
        raise InputError(
            "this run learned from a dataset alone; name an environment with --set env.name=..., "
            "or a file to test its model on with --set dataset.path=..."
        )
    return held_out_rows(options, spaces_of_task(policy.setup.task), path or None)


def errors_on_file(stored: StoredRun, policy: Policy) -> dict[str, Any]:
    rows, fitted = rows_to_test(stored, policy), read_fitted(stored.folder)
    return test_forecasts(Forecaster(policy, fitted), rows, fitted["horizon"] if fitted else HORIZON).summary
