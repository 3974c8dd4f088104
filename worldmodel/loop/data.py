"""The dataset of a set-up: read once, fitted to the task, and shared by every run and every CPU device."""

import contextlib
import warnings
import weakref
from pathlib import Path
from typing import Any

import jax
import numpy as np

from environments.spaces.spaces import Spaces
from environments.task import Task
from worldmodel.config.options.replay import DatasetOptions
from worldmodel.config.options.schema import Config
from worldmodel.datasets.fitting import Transitions, returns_to_go, transitions_of
from worldmodel.datasets.reading import read_recording, with_rewards
from worldmodel.datasets.recording import Recording
from worldmodel.datasets.spaces import inferred_spaces
from worldmodel.errors import InputError
from worldmodel.replay.offline import Offline, as_offline

# The options that say how a table is read.
COLUMNS = ("observations", "actions", "inputs", "immediate", "episode")
LAYOUT = (*COLUMNS, "reward", "time", "step", "missing", "decimal", "sheet", "encoding")
ALIGNMENT = 64  # bytes: XLA on the CPU uses such an array where it lies


class Dataset:
    """The transitions, and the few facts about their file that outlive it."""

    def __init__(
        self, options: DatasetOptions, recording: Recording, spaces: Spaces | None, discrete: bool | None
    ) -> None:
        path, bounds = options.name, (options.action_low, options.action_high)
        try:
            if options.holdout:
                recording = recording.split(options.holdout)[0]
            recording = with_rewards(recording, options.reward)
            self.spaces, guesses = (spaces, []) if spaces else inferred_spaces(recording, discrete, *bounds)
            self.rows = Transitions(*map(_aligned, transitions_of(recording, self.spaces, guesses)))
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        self.has_rewards, self.exact = recording.has_rewards, recording.exact
        for note in (*recording.notes, *guesses):
            warnings.warn(f"{path}: {note}", stacklevel=2)
        self.checksum, self.reference_scores = recording.checksum, recording.reference_scores
        # Enough of the recording for its returns, without its observations.
        self._rewards: Recording = recording.without_observations()

    @property
    def precise_observations(self) -> tuple[np.ndarray, np.ndarray]:
        """Those before and after each step, in float64 if float32 blurs them."""
        return (self.rows.obs, self.rows.next_obs) if self.exact is None else (self.exact[:, 0], self.exact[:, 1])

    def offline(self, config: Config, with_index: bool) -> Offline:
        agent, options, returns = config.agent, config.dataset, None
        assert options is not None
        if agent.needs_rewards and not self.has_rewards and options.cost is None:
            raise InputError(
                f"{options.name}: it has no column rewards; set dataset.reward to a table's column or to a function, "
                + ("or give a cost" if agent.solves_problems else "or learn only a model, with `worldmodel fit`")
            )
        if len(self.rows.reward) < agent.rows_per_window():
            raise InputError(f"{options.name}: has fewer rows than agent.window_length")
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
        rows = self.rows
        if origin := getattr(agent, "origin", None):
            obs, next_obs = ((x - np.float32(origin)).astype(np.float32) for x in self.precise_observations)
            rows = rows._replace(obs=obs, next_obs=next_obs)
        return jax.tree.map(_aligned, as_offline(rows, returns, agent.reads_dataset_extras, with_index))


_IN_USE: weakref.WeakValueDictionary[str, Dataset] = weakref.WeakValueDictionary()
_READ: weakref.WeakValueDictionary[str, Recording] = weakref.WeakValueDictionary()


def recording_of(options: DatasetOptions, limit: int | None, migrated: str | None = None) -> Recording:
    """All of the file, which is read once for as long as someone holds it."""
    identity = repr((_version(options), limit, migrated))
    if (recording := _READ.get(identity)) is None:
        recording = _READ[identity] = read_recording(options.path, limit, None, migrated, **layout_of(options))
    return recording


def dataset_of(config: Config, task: Task | None) -> Dataset:
    """Set-ups that need the same rows get the same object, for as long as one of them lives."""
    options = config.dataset
    assert options is not None
    spaces = task.spaces if task else None
    limit = options.max_episode_steps or (task.decisions_per_episode if task else None)
    discrete = None if task else config.agent.needs_discrete()
    source: list[Any] = [_version(options), limit, config.migrated, spaces and spaces.to_json()]
    source += [options.action_low, options.action_high, options.holdout]
    undecided = _IN_USE.get(repr((*source, None)))  # as `auto` read it
    if undecided and undecided.spaces.actions.suit(discrete):
        return undecided
    if (dataset := _IN_USE.get(identity := repr((*source, discrete)))) is None:
        recording = recording_of(options, limit, config.migrated)
        dataset = _IN_USE[identity] = Dataset(options, recording, spaces, discrete)
    return dataset


def _version(options: DatasetOptions) -> list[Any]:
    """It changes with the files, and with how they are read."""
    found: list[Any] = [layout_of(options)]
    for path in (Path(each).expanduser() for each in options.paths):
        found.append(str(path.absolute()))
        with contextlib.suppress(OSError, ValueError):  # a Minari id, or an error that reading will name
            found += path.stat().st_mtime_ns, path.stat().st_size
    return found


def layout_of(options: DatasetOptions) -> dict[str, Any]:
    return {name: getattr(options, name) for name in LAYOUT}


def _aligned(values: Any) -> Any:
    if not isinstance(values, np.ndarray) or (values.ctypes.data % ALIGNMENT == 0 and values.flags.c_contiguous):
        return values
    buffer = np.empty(values.nbytes + ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % ALIGNMENT
    aligned = buffer[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    aligned[...] = values
    return aligned
