"""From a config to its task and agent, with the checks that need an environment."""

import json
import math
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from environments import Box, Discrete
from environments.checker import impurity
from environments.registry import BUILT_IN
from environments.spaces.actions import Actions
from environments.spaces.nesting import name_of
from environments.task import Task
from worldmodel.agents.building import build_agent, hyper_of
from worldmodel.agents.contract import Agent
from worldmodel.config import trees
from worldmodel.config.options.plug_ins import (
    is_users,
    refuse_unloaded,
)
from worldmodel.config.options.schema import Config
from worldmodel.datasets.spaces import described, spaces_of
from worldmodel.errors import InputError
from worldmodel.loop.data import Dataset, dataset_of, spaces_of_task, stand_in
from worldmodel.loop.reuse import chosen_parts
from worldmodel.loop.schedule import Schedule
from worldmodel.loop.tasks import Tasks
from worldmodel.runtime.cache import NO_TRACE_CACHE, TraceCache

ON_THE_HOST = ("steps", "checkpoint", "log", "eval.every", "eval.every_updates", "eval.video_every", "eval.keep_params")


@dataclass(frozen=True)
class Setup:
    """Everything that is fixed at compile time. Set-ups that differ only in traced options share one."""

    config: Config
    task: Task
    eval_task: Task
    agent: Agent
    schedule: Schedule
    dataset: Dataset | None = None
    loaded_spec: Any = None  # the shapes of the parameters that `init_from` loads
    trace_cache: TraceCache = NO_TRACE_CACHE

    @property
    def uses_host(self) -> bool:
        return self.task.on_host or self.eval_task.on_host

    @property
    def has_environment(self) -> bool:
        return self.config.env is not None

    @property
    def eval_steps(self) -> int:
        options, task = self.config.eval, self.eval_task
        return options.max_steps or task.decisions_per_episode or task.window or options.step_cap

    @property
    def may_cut_episodes(self) -> bool:
        """Whether an evaluation can end before its episodes do, other than by the task's own design."""
        task = self.eval_task
        return task.episodic and not task.window and self.eval_steps < (task.decisions_per_episode or math.inf)

    @property
    def reference_scores(self) -> Any:
        return self.config.eval.reference_scores or (self.dataset and self.dataset.reference_scores)

    @cached_property
    def member(self) -> "Setup":
        """The set-up for playing one member of a population; without a population, this set-up itself."""
        return replace(self, agent=self.agent.member) if self.agent.member else self

    def counts_successes(self, task: Task) -> bool:
        """Whether training counts successes, for the regret. A Python environment shows its flag only in play."""
        dataset = self.config.dataset
        flagged = task.on_host or getattr(task.env, "reports_success", False)
        return bool(task.goal or (dataset and (dataset.sparse_reward or flagged)))

    def rewards_success(self, task: Task) -> bool:
        """Whether a positive reward counts as success in a Python environment, which may have no flag."""
        sparse = self.config.dataset and self.config.dataset.sparse_reward
        return bool(sparse and task.on_host and not task.flags_success)

    def without_unflagged(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """The metrics, less those of success if a Python environment has never shown a flag of success."""
        unknown = []
        for task, names in ((self.task, ["regret"]), (self.eval_task, ["success_rate", "env_success"])):
            if task.on_host and not task.env.reports_success:
                unknown += names[1:] if self.rewards_success(task) else names
        return {name: value for name, value in metrics.items() if name not in unknown}


def build(config: Config, stored_dataset: dict[str, Any] | None = None, tasks: Tasks | None = None) -> Setup:
    """A stored run is played without its dataset, from what its results say of it."""
    refuse_unloaded(config)
    tasks = tasks or Tasks()
    task, dataset = tasks.take(config) if config.env else None, None
    if config.dataset and stored_dataset is None:
        dataset = dataset_of(config, task)
    if task is None:
        task = stand_in(dataset.spaces if dataset else spaces_of(stored_dataset or {}))
    elif stored_dataset:
        _keep_within(task, spaces_of(stored_dataset).actions)
        _check_against_stored(task, stored_dataset)
    eval_task = task
    if config.eval.env is not None:
        discrete = isinstance(task.action_space, Discrete)
        eval_task = tasks.make(config.eval.env, "eval.", discrete, config.legacy_spaces)
    if _interface(eval_task) != _interface(task):
        raise InputError(f"eval.env: has {_interface(eval_task)}, but the agent trains on {_interface(task)}")
    if not config.legacy_spaces:
        check_layout("eval.env", eval_task, _orders(task))
    for problem in filter(None, {impurity(each.env) for each in {task, eval_task} if config.env}):
        warnings.warn(problem, stacklevel=2)
    schedule = Schedule(config)
    if not schedule.updates_at(schedule.iterations):
        warnings.warn("nothing will be learned, as loop.learning_starts is not below steps", stacklevel=2)

    if config.population and config.population.pbt and schedule.next_selection(0) >= schedule.iterations:
        warnings.warn("the run ends before its first round of selection; lower population.pbt.every", stacklevel=2)

    agent, loaded_spec = build_agent(config, task), None
    if config.init_from:
        params = jax.eval_shape(agent.init, jax.random.key(0), hyper_of(config)).params
        loaded_spec = chosen_parts(params, config.init_from)
    return Setup(config, task, eval_task, agent, schedule, dataset, loaded_spec)


def with_trace_cache(setup: Setup) -> Setup:
    """The set-up with a cache of its traces, if nothing but our own source and the config shapes its programs."""
    config = setup.config
    names = [env.name for env in (config.env, config.eval.env) if env]
    own_tasks = all(name in BUILT_IN or str(name).startswith("gymnax/") for name in names)
    # A picture that is drawn in Python needs a callback, which cannot be stored.
    own_tasks &= not any(getattr(task.env, "calls_back", False) for task in (setup.task, setup.eval_task))
    if not own_tasks or any(is_users(value) for _, value in trees.leaves(config.as_dict())) or jax.process_count() > 1:
        return setup
    return replace(setup, trace_cache=TraceCache.of(trace_key(setup)))


def trace_key(setup: Setup) -> str:
    """A text that set-ups with the same programs share. When the host stops, evaluates or saves is no part of it."""
    data = setup.dataset and (setup.dataset.checksum, setup.dataset.reference_scores, described(setup.dataset.spaces))
    return program_key(setup.config, *ON_THE_HOST) + str(data)


def program_key(config: Config, *ignored: str) -> str:
    """A text that configs share if they differ only in traced options, seeds and the `ignored` options."""
    static = trees.without(config.as_dict(traced=False), "seed", "num_seeds", "report", *ignored)
    if returns := config.agent.dataset_returns():  # they are stored with the dataset
        static["returns"] = returns
    if config.population:  # members draw them in the order written
        static["searched"] = list(config.population.ranges(config.agent))
    return json.dumps(static, default=id, sort_keys=True)


def _interface(task: Task) -> str:
    space: Any = task.action_space
    actions = f"continuous actions {list(space.shape)}" if isinstance(space, Box) else f"{space.n} actions"
    return f"observations {list(task.obs_spec.shape)} and {actions}"


def _keep_within(task: Task, learned: Actions) -> None:
    """A policy that learned within a log's bounds keeps them, in an environment that allows more."""
    own = task.actions
    is_alike = not (own.counts or learned.counts) and own.are_plain and own.shape == learned.shape
    if is_alike and not own.are_outside(np.stack([learned.low, learned.high]).astype(np.float32)).any():
        task.action_space = own.space = learned.space
        own.switches = learned.switches


def _check_against_stored(task: Task, stored: dict[str, Any]) -> None:
    """A run that learned from a dataset alone may be played in an environment that it has never met."""
    if (actions := described(spaces_of_task(task))["actions"]) != stored["actions"]:
        raise InputError(
            f"env: its actions are {actions}, but the run learned on {stored['actions']}; "
            "train again with this env, so that the data is fitted to it"
        )
    check_layout("env", task, _orders(spaces_of(stored)))


def _orders(spaces: Any) -> dict[str, Any]:
    return {kind: [name_of(part.path) for part in getattr(spaces, kind).parts] for kind in ("observations", "actions")}


def layout_of_task(task: Task) -> dict[str, Any]:
    """In built-in types: what gives the parameters their meaning, though their shapes do not show it."""
    example = task.masks.example if task.masks and not task.masks.place else None
    mask = None if example is None else {"shape": list(example.shape), "dtype": example.dtype.name}
    return _orders(task) | {"frames": task.frames.count if task.frames else 1, "mask": mask}


def check_layout(option: str, task: Task, learned_on: dict[str, Any]) -> None:
    own = layout_of_task(task)
    if own["frames"] != learned_on.get("frames", own["frames"]):
        raise InputError(
            f"{option}: it stacks {own['frames']} frames, but the agent learned on {learned_on['frames']}; "
            f"set {option}.wrap.frame_stack to that"
        )
    for kind in ("observations", "actions"):
        found, known = own[kind], learned_on[kind]
        if found != known and set(found) == set(known):
            raise InputError(
                f"{option}: its {kind} have the order {', '.join(found)}, but the agent's have {', '.join(known)}; "
                "declare them in that order"
            )
