"""Suites: a config's variants, each on every task of a list, with that task's own steps and settings."""

import os
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from environments.names import match_name, suggest
from worldmodel.config import trees
from worldmodel.config.loading.layers import Variant, inherit
from worldmodel.config.loading.presets import presets_folder
from worldmodel.config.loading.reading import read_config_file
from worldmodel.config.loading.sources import as_read
from worldmodel.config.options.plug_ins import shown_name, stored_name
from worldmodel.config.tasks import scored_task
from worldmodel.config.trees import Tree
from worldmodel.errors import InputError, brief

_FORM = "a built-in suite's name, a file with {\"suite\": [...]}, or a list of environments' names and of configs"


@dataclass(frozen=True)
class Suite:
    tasks: dict[str, Tree]  # each one's options, by its name
    name: str | None = None  # only a built-in one has what follows
    floors: dict[str, float] = field(default_factory=dict)  # the least that a good agent scores
    tuned_on: list[str] = field(default_factory=list)  # the tasks on which `auto` was tuned
    needs_memory: list[str] = field(default_factory=list)  # the tasks whose observations are not their state
    published: dict[str, Tree] = field(default_factory=dict)  # by method: `source`, `scores` by task, and their budget
    has_mean: bool = False  # whether the plain mean over its tasks is a usual figure
    about: str = ""


@cache
def built_in_suites() -> dict[str, Suite]:
    files = {path.stem: read_config_file(path) for path in sorted((presets_folder() / "suites").glob("*.json"))}
    return {
        name: Suite(
            {task: trees.merge(file["shared"], options) for task, options in file["tasks"].items()},
            name,
            **trees.without(file, "shared", "tasks"),
        )
        for name, file in files.items()
    }


def suites_settings(options: Tree) -> Tree:
    """What its built-in suite sets for a run's task; nothing, for any other run."""
    suite = built_in_suites().get(str(trees.get(options, "report.suite")))
    return suite.tasks.get(str(trees.get(options, "report.task")), {}) if suite else {}


def alters_its_task(options: Tree) -> bool:
    """Whether a config changed its suite's task, so that the suite's floor and scores are of another one."""
    if not (settings := suites_settings(options)):
        return False
    own, suites = (
        {key: value for key, value in scored_task(each).items() if key not in ("action_repeat", "eval.step_cap")}
        for each in (options, settings)
    )
    return own != suites


def on_every_task(variant: Variant) -> list[Variant]:
    """The variant itself, unless it names a suite. What it sets overrules a task's settings."""
    named, chosen = trees.get(variant.raw, "suite"), trees.get(variant.raw, "tasks")
    raw = trees.without(variant.raw, "suite", "tasks")
    if named is None:
        if chosen is not None:
            raise InputError("tasks: chooses among a suite's tasks, and there is no suite; see --suite")
        return [replace(variant, raw=raw)]
    if trees.has(raw, "env.name") or "env.name" in variant.sweep:
        raise InputError("suite: stands in for env.name; give only one of them")
    suite = _suite(named)
    return [
        replace(
            variant,
            label=task if variant.label is None else f"{variant.label} on {task}",
            raw=trees.merge(
                {"report": {"method": variant.label, "task": task, "suite": suite.name}},
                inherit(suite.tasks[task], raw),
            ),
        )
        for task in _chosen(suite, chosen)
    ]


def _suite(named: Any) -> Suite:
    if isinstance(named, str | os.PathLike):
        if name := match_name(named, built_in_suites()):
            return built_in_suites()[name]
        if not os.path.isfile(path := Path(named).expanduser()):  # noqa: PTH113 (never raises)
            raise InputError(
                f"suite: there is no file or suite {brief(str(named))}; {suggest(named, built_in_suites())}"
            )
        file = as_read(read_config_file(path))
        if others := ", ".join(trees.without(file, "suite", "$schema")) * trees.has(file, "suite"):
            raise InputError(f"suite: {path} also sets {others}, so it is a config: `worldmodel train {path}`")
        named = trees.get(file, "suite")
    if not isinstance(named, list) or not named:
        raise InputError(f"suite: must be {_FORM}, not {brief(named)}")
    tasks: dict[str, Tree] = {}
    for entry in named:
        options = entry if isinstance(entry, dict) else {"env": {"name": entry}}
        if trees.get(options, "env.name") is None:
            raise InputError(f'suite: each task needs {{"env": {{"name": ...}}}}, and {brief(entry)} has none')
        for key in ("extends", "sweep", "variants", "suite", "tasks"):
            if trees.has(options, key):
                raise InputError(f"suite: a task cannot have its own `{key}`; put it in the config")
        name = str(trees.get(options, "report.task") or shown_name(stored_name(trees.get(options, "env.name"))))
        if name in tasks:
            raise InputError(f'suite: two tasks are called {name}; give each a name, as "report": {{"task": ...}}')
        tasks[name] = options
    return Suite(tasks)


def _chosen(suite: Suite, chosen: Any) -> list[str]:
    """In the suite's order. A task answers to its own name, and to its environment's, with or without the library."""
    if chosen is None:
        return list(suite.tasks)
    typed = chosen.split(",") if isinstance(chosen, str) else chosen
    if not isinstance(typed, list) or not typed:
        raise InputError(f"tasks: must list some of the suite's tasks, not {brief(chosen)}")
    wanted = set()
    for name in typed:
        found = {
            task
            for task, options in suite.tasks.items()
            for own in (task, str(trees.get(options, "env.name")))
            if match_name(name, [own, own.rpartition("/")[2]])
        }
        if not found:
            raise InputError(f"tasks: the suite has no task {brief(name)}; {suggest(name, suite.tasks)}")
        wanted |= found
    return [task for task in suite.tasks if task in wanted]
