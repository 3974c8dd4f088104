"""Making a config's tasks, and telling `auto` about them, with as few steps of a Python environment as can be."""

import json
import warnings
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from environments import Discrete
from environments.checker import check_structure
from environments.contract import Other
from environments.goal import Goal
from environments.host.task import HostEnvironment, HostTask
from environments.registry import make_and_wrap
from environments.spaces.actions import Actions
from environments.spaces.masks import find_masks
from environments.spaces.nesting import Part, as_box
from environments.spaces.spaces import Spaces
from environments.task import SpacesTask, Task
from worldmodel.config import trees
from worldmodel.config.loading.choice import TaskFacts
from worldmodel.config.options.machine import GoalOptions
from worldmodel.config.options.plug_ins import OBJECT_PREFIX, shown_name, stored_name
from worldmodel.config.options.schema import Config, EnvOptions
from worldmodel.errors import InputError, as_input_errors, blaming_file
from worldmodel.loop.acting import record_windows
from worldmodel.loop.data import Dataset, dataset_of
from worldmodel.migrations.spaces import migrated_environment
from worldmodel.replay.samplers import as_rows
from worldmodel.results.folder import RunFolder
from worldmodel.results.loading import load_beside_params
from worldmodel.runtime.signals import guarded

MOST_CELLS, MOST_ENTRIES = 1024, 16_384  # beyond which the grid model is too slow to be chosen unasked
COPIES, STEPS = 8, 32
MANY_FLAGS, FLAGS_SHARE = 256, 0.9


class Tasks:
    """Tells `auto` about tasks, and keeps what that took for `build`: making an environment may be slow, or dear.

    A Python environment may be a machine. While this is `holding_back`, none is reset or stepped, and its task is
    as its spaces describe it. That ends with `try_out`.
    """

    def __init__(self, holding_back: bool = False, known_mask: Any = None) -> None:
        """`known_mask` is an example of the masks that a stored run was given."""
        self.holding_back = holding_back
        self.has_guessed = False  # something that only an observation would have shown
        self.guesses_otherwise = False
        self._known_mask = known_mask
        self._made: dict[str, Task] = {}
        self._untried: list[tuple[str, str, Task]] = []  # with their keys, and their prefixes for messages
        self._spare: dict[str, list[Task]] = {}  # whose environments serve again
        self._datasets: list[Dataset] = []  # which are shared only while something holds them

    def facts_of(self, config: Config) -> TaskFacts:
        task = self._task_of(config)
        if config.machine and config.machine.spaces:
            steps, (is_grid, symbols) = config.machine.episode_steps, _declared_looks(task)
        elif config.env is None:
            rows, steps = self._datasets[-1].rows, config.dataset.max_episode_steps if config.dataset else None
            is_grid = is_small_grid(task) and is_binary(rows.next_obs)
            symbols = not (is_grid or task.images) and has_symbols(task, rows.obs)
        else:
            steps = task.decisions_per_episode or task.window
            is_grid, symbols = self._guessed_looks(task) if task.is_untried else _looks_of(task, None)
        is_open = config.agent.needs_discrete() is None
        discrete = task.actions.are_few if is_open else isinstance(task.action_space, Discrete)
        return TaskFacts(discrete, steps, is_grid, symbols, bool(task.images))

    def needs_scaling(self, config: Config) -> bool:
        """Whether the observations have units of their own, as flags have not. A loaded model stays as it was."""
        if config.init_from and any(part.split(".")[0] == "model" for part in config.init_from.parts):
            options = trees.leaves(load_beside_params(RunFolder.holding(config.init_from.run))["config"])
            return any(path.endswith("model.normalize_data") and value for path, value in options)
        return self._task_of(config).obs_spec.dtype != bool

    def take(self, config: Config) -> Task:
        assert config.env is not None
        discrete = config.agent.needs_discrete()
        if (task := self._made.pop(_key(config.env, config.migrated), None)) is None:
            return self.make(config.env, "", discrete, config.migrated)
        with as_input_errors():
            return task.for_agent(discrete)

    def make(self, options: EnvOptions, prefix: str, discrete: bool | None, migrated: str | None) -> Task:
        key = _key(options, migrated)
        if self._spare.get(key):
            with as_input_errors(prefix):
                task = self._spare[key].pop().anew(discrete)
        else:
            task = build_task(options, prefix, discrete, migrated, not self.holding_back, self._known_mask)
        if task.is_untried:
            self._untried.append((key, prefix, task))
        for note in (*getattr(task.env, "notes", ()), *task.notes):
            warnings.warn(f"{task.name}: {note}", stacklevel=2)
        return task

    def try_out(self) -> bool:
        """Try each Python environment. True if that showed something new, so that set-ups must be built again."""
        self.holding_back, is_news = False, self.has_guessed
        for _, prefix, task in self._untried:
            with as_input_errors(prefix):
                task.env.try_out()
            is_news |= task.env.reports_success or task.env.offered_mask is not None
        self.start_again()
        self.has_guessed = False
        return is_news

    def start_again(self) -> None:
        """The tasks that are made next take the Python environments of the earlier ones."""
        for key, _, task in self._untried:
            self._spare.setdefault(key, []).append(task)
        self._untried.clear()
        self._made = {key: task for key, task in self._made.items() if not task.on_host}

    def _task_of(self, config: Config) -> Task:
        if task := machine_task(config):
            return task
        if config.env is None:
            self._datasets.append(data := dataset_of(config, None))
            return SpacesTask(data.spaces)
        made = self._made[_key(config.env, config.migrated)] = self.take(config)
        return made

    def _guessed_looks(self, task: Task) -> tuple[bool, bool]:
        """By its bounds: between 0 and 1, an observation most likely holds nothing else."""
        binary, real = (_looks_of(task, np.full((1, task.observations.size), value)) for value in (1.0, 0.5))
        self.has_guessed |= binary != real
        return binary if declares_0_to_1(task) != self.guesses_otherwise else real


def _key(options: EnvOptions, migrated: str | None) -> str:
    return json.dumps([options.as_dict(), migrated], default=id, sort_keys=True)


def _looks_of(task: Task, seen: np.ndarray | None) -> tuple[bool, bool]:
    """Whether it shows a grid, and whether symbols: by observations that were `seen` [N, ...], or else by play."""
    is_grid = is_small_grid(task) and shows_binary(task, seen)
    return is_grid, not (is_grid or task.images) and has_symbols(task, seen)


def _declared_looks(task: Task) -> tuple[bool, bool]:
    """A machine's, by its spaces alone. Reals between 0 and 1 are taken for measurements."""
    is_flags = declares_0_to_1(task) and all(as_box(x.space).dtype.kind != "f" for x in _numeric_parts(task))
    return _looks_of(task, np.full((1, task.observations.size), 1.0 if is_flags else 0.5))


def _numeric_parts(task: Task) -> list[Part]:
    return [part for part in task.observations.parts if not isinstance(part.space, Other)]


def machine_task(config: Config) -> Task | None:
    """Of the spaces that a config holds for its machine. A plant that was fitted has its dataset's instead."""
    if not ((machine := config.machine) and machine.spaces):
        return None
    with blaming_file("machine.spaces"), as_input_errors():
        stored = Spaces.from_json(machine.spaces)
        spaces = Spaces(stored.observations, Actions(stored.actions.own, config.agent.needs_discrete()))
        example = np.ones(sum(spaces.actions.counts), bool) if machine.masks else None
        task = SpacesTask(replace(spaces, masks=find_masks(spaces.actions, spaces.observations, example)))
    if machine.masks and not task.masks:
        raise InputError("machine.masks: has no effect, as the actions are continuous")
    task.name, task.goal = "the machine", _goal_of(machine.goal, task) if machine.goal else None
    return task


def _goal_of(options: GoalOptions, task: Task) -> Goal:
    if options.indices is None and not task.observations.has_goals:
        raise InputError("machine.goal.indices: required, as the observations have no achieved_goal and desired_goal")
    indices = options.indices or range(task.observations.size)[task.observations.parts[1].place]
    goal = Goal(task.observations.size - len(indices), indices, **trees.without(options.as_dict(), "indices"))
    if problems := [f"machine.{problem}" for problem in goal.problems(task.obs_spec.shape)]:
        raise InputError(*problems)
    return goal


def build_task(
    options: EnvOptions,
    prefix: str = "",
    discrete: bool | None = None,
    migrated: str | None = None,
    tries: bool = True,
    known_mask: Any = None,
) -> Task:
    """Unless it `tries` a Python environment, that is taken to give masks like the `known_mask`, or none."""
    if isinstance(options.name, str) and options.name.startswith(OBJECT_PREFIX):
        raise InputError(
            f"{prefix}env.name: the environment was a Python object ({shown_name(options.name)}); "
            "pass it again as env=, or name it with --set env.name=module:factory"
        )
    with as_input_errors(prefix):
        env, wrap = make_and_wrap(options.name, options.model_extra or {}, options.max_episode_steps)
        env = migrated_environment(env, migrated)
        if not isinstance(env, HostEnvironment):
            check_structure(env)
        elif tries:
            env.try_out()
        else:
            env.offered_mask = known_mask
        timing = options.max_episode_steps, options.action_repeat, options.sticky_actions, options.episodic
        task = (HostTask if isinstance(env, HostEnvironment) else Task)(env, *timing, wrap._replace(discrete=discrete))
    if options.episodic is not None and options.episodic == bool(getattr(env, "continuing", False)):
        own, asked = ("continuing", "episodic") if options.episodic else ("episodic", "continuing")
        option = "env.episodic; in a flat config, episodic_env"
        warnings.warn(f"{options.name} is {own}, but the config treats it as {asked} ({option})", stacklevel=2)
    task.name = shown_name(stored_name(options.name))
    return task


def is_small_grid(task: Task) -> bool:
    rows, columns, channels = task.grid_shape or (0, 0, 0)
    return min(rows, columns) > 1 and rows * columns <= MOST_CELLS and rows * columns * channels <= MOST_ENTRIES


def is_binary(obs: Any) -> bool:
    return bool(((obs == 0) | (obs == 1)).all())


def declares_0_to_1(task: Task) -> bool:
    low, high = task.observations.bounds
    return bool(np.all(low == 0) and np.all(high == 1))


def shows_binary(task: Task, seen: np.ndarray | None = None) -> bool:
    """By a little random play. A Python environment's steps may be dear, so it must declare bounds of 0 and 1."""
    if task.obs_spec.dtype == bool:
        return True
    if task.on_host and not declares_0_to_1(task):
        return False
    seen = _observations(task, 0 if task.on_host else STEPS) if seen is None else seen
    return is_binary(seen) and bool(seen.any())


def has_symbols(task: Task, seen: np.ndarray | None = None) -> bool:
    """Whether most of an observation is a grid of integers, or hundreds of flags, as one-hot symbols are.

    That is told from observations that were `seen` [N, ...], or else from the first ones of episodes.
    """
    observations = task.observations
    grids = [x for x in observations.parts if observations.whole[x.place].any() and len(as_box(x.space).shape) > 1]
    if sum(part.size for part in grids) > observations.size / 2:
        return True
    if observations.size < MANY_FLAGS:
        return False
    seen = _observations(task, 0) if seen is None else seen[: COPIES * STEPS]
    return bool(((seen == 0) | (seen == 1)).all(axis=0).mean() >= FLAGS_SHARE and (seen == 1).any())


def _observations(task: Task, steps: int) -> np.ndarray:
    """[N, ...], of random play."""
    envs, key = task.batch(1 if task.on_host else COPIES), jax.random.key(0)
    if steps:
        windows = record_windows(None, None, envs, key, steps)
        return np.concatenate([windows.obs[:, 0], as_rows(windows).next_obs])
    with guarded(task):
        state, obs = envs.whole(envs.reset)(key)
        envs.release(state)
    return np.asarray(obs)
