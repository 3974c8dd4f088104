"""Rewards from a function of the user's."""

from dataclasses import replace
from typing import Any

import numpy as np

from environments.blame import raised
from environments.names import import_object
from worldmodel.config.options.plug_ins import OBJECT_PREFIX, is_users, shown_name
from worldmodel.datasets.recording import Recording
from worldmodel.errors import InputError, as_input_errors


def with_rewards(recording: Recording, reward: Any) -> Recording:
    """If `reward` is such a function, or names one, its rewards take the place of any that were stored."""
    if not is_users(reward) or (recording.table and recording.has_rewards):  # a column's name may hold a colon
        return recording
    name = shown_name(reward)
    if isinstance(reward, str) and reward.startswith(OBJECT_PREFIX):
        raise InputError(f"dataset.reward: was a Python object ({name}); pass it again, or name it as module:name")
    with as_input_errors("dataset.reward: "):
        function = import_object(reward) if isinstance(reward, str) else reward
    obs, following, rows = recording.observations, recording.next_observations, np.arange(len(recording.ends))
    following = obs[rows + ~recording.ends] if following is None else following
    obs, following = (obs, following) if recording.exact is None else recording.exact.swapaxes(0, 1)
    try:
        rewards = np.asarray(function(obs.copy(), recording.actions.copy(), following.copy()), np.float32)
    except Exception as error:
        raise InputError(
            f"dataset.reward: {name}(observations, actions, next_observations) raised {raised(error)}"
        ) from error
    if rewards.shape not in (rows.shape, (len(rows), 1)):
        raise InputError(
            f"dataset.reward: {name} must give one number for each of {len(rows):,} rows, not {list(rewards.shape)}"
        )
    if not np.isfinite(rewards).all():
        raise InputError(f"dataset.reward: {name} gave NaN or an infinity for step {np.isfinite(rewards).argmin()}")
    return replace(recording, rewards=rewards.ravel(), names=recording.names | {"rewards": name})
