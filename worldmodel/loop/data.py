"""The dataset of a set-up: read once, fitted to the task, and shared by every run and every CPU device."""

import warnings
import weakref
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments import Box, Discrete, Step
from environments.task import Task
from worldmodel.config.options.schema import Config
from worldmodel.datasets.fitting import Spaces, Transitions, inferred_spaces, returns_to_go, transitions_of
from worldmodel.datasets.reading import read_recording
from worldmodel.datasets.recording import Recording
from worldmodel.errors import InputError
from worldmodel.replay.offline import Offline, as_offline

ALIGNMENT = 64  # bytes: XLA on the CPU uses such an array where it lies


class NoEnvironment:
    """Stands in where there is only a dataset. It gives the agent its shapes, and is never played."""

    def __init__(self, spaces: Spaces) -> None:
        self.observation_space = Box(-np.inf, np.inf, spaces.obs_shape, spaces.obs_dtype)
        self.action_space = spaces.actions

    def reset(self, key: Array) -> tuple[Any, Array]:
        return (), jnp.zeros(self.observation_space.shape, self.observation_space.dtype)

    def step(self, key: Array, state: Any, action: Array) -> Step:
        return Step(*self.reset(key), 0.0, False)


class Dataset:
    """The transitions, and the few facts about their file that outlive it."""

    def __init__(self, path: str, limit: int | None, spaces: Spaces | None) -> None:
        recording = read_recording(path, limit)
        self.spaces, guesses = (spaces, []) if spaces else inferred_spaces(recording)
        try:
            self.rows = Transitions(*map(_aligned, transitions_of(recording, self.spaces)))
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        for note in (*recording.notes, *guesses):
            warnings.warn(f"{path}: {note}", stacklevel=2)
        self.checksum, self.reference_scores = recording.checksum, recording.reference_scores
        # Enough of the recording for its returns, without its observations.
        self._rewards: Recording = recording.without_observations()

    def offline(self, config: Config, with_index: bool) -> Offline:
        agent, options, returns = config.agent, config.dataset, None
        assert options is not None
        if len(self.rows.reward) < agent.rows_per_window():
            raise InputError(f"{options.path}: has fewer rows than agent.window_length")
        if wanted := agent.dataset_returns():
            gamma, scale, shift = wanted["gamma"], wanted["reward_scale"], wanted["reward_shift"]
            failure = options.failure_reward if options.sparse_reward else None
            returns = _aligned(returns_to_go(self._rewards, gamma, scale, shift, failure)[self.rows.kept])
            if (scale * self.rows.reward + shift < 0).any() and self.rows.truncated.any() and not options.sparse_reward:
                warnings.warn(
                    "agent.use_calibration needs a lower bound on returns, but these episodes were cut short and "
                    "their rewards are negative. Turn it off, or shift the rewards.",
                    stacklevel=2,
                )
        return jax.tree.map(_aligned, as_offline(self.rows, returns, agent.reads_dataset_extras, with_index))


_IN_USE: weakref.WeakValueDictionary[str, Dataset] = weakref.WeakValueDictionary()


def dataset_of(config: Config, task: Task | None) -> Dataset:
    """Set-ups that need the same rows get the same object, for as long as one of them lives."""
    assert config.dataset is not None
    spaces = spaces_of_task(task) if task else None
    limit = config.dataset.max_episode_steps or (task.decisions_per_episode if task else None)
    path = Path(config.dataset.path).expanduser()
    try:
        version = path.stat().st_mtime_ns, path.stat().st_size
    except (OSError, ValueError):  # a Minari id, or an error that reading will name
        version = (0, 0)
    identity = repr((str(path.absolute()), version, limit, spaces))
    if (dataset := _IN_USE.get(identity)) is None:
        dataset = _IN_USE[identity] = Dataset(config.dataset.path, limit, spaces)
    return dataset


def spaces_of_task(task: Task) -> Spaces:
    return Spaces(task.obs_spec.shape, task.obs_spec.dtype.name, task.action_space)


def described(spaces: Spaces) -> dict[str, Any]:
    """The spaces in built-in types, for the results. `spaces_of` is its inverse."""
    space = spaces.actions
    if isinstance(space, Discrete):
        actions: Any = space.n
    else:
        actions = [
            np.broadcast_to(np.asarray(bound, np.float32), space.shape).tolist() for bound in (space.low, space.high)
        ]
    return {"obs_shape": list(spaces.obs_shape), "obs_dtype": spaces.obs_dtype, "actions": actions}


def spaces_of(description: dict[str, Any]) -> Spaces:
    actions = description["actions"]
    bounds = np.array(actions, np.float32)
    space = Discrete(actions) if isinstance(actions, int) else Box(bounds[0], bounds[1], bounds.shape[1:])
    return Spaces(tuple(description["obs_shape"]), description["obs_dtype"], space)


def _aligned(values: Any) -> Any:
    if not isinstance(values, np.ndarray) or (values.ctypes.data % ALIGNMENT == 0 and values.flags.c_contiguous):
        return values
    buffer = np.empty(values.nbytes + ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % ALIGNMENT
    aligned = buffer[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    aligned[...] = values
    return aligned
