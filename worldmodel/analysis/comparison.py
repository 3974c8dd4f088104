"""Methods against tasks: the numbers of a report."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from worldmodel.analysis import statistics
from worldmodel.analysis.curves import (
    Choice,
    Curve,
    by_task,
    choose_best,
    describe,
    group_by_options,
    score_ranges,
    show,
    varying_labels,
)
from worldmodel.analysis.statistics import Extremes, Scores
from worldmodel.config import trees
from worldmodel.config.options.parsing import without_idle
from worldmodel.config.tasks import SCORING_LIMITS, env_choices, scored_task
from worldmodel.config.trees import Tree
from worldmodel.results.identity import BOOKKEEPING

_OF_THE_TASK = ("task", "env.", "eval.env.", *SCORING_LIMITS)
_UNTUNED = ("env.", "eval.", "steps", "offline_updates", "dataset.holdout")


@dataclass(frozen=True)
class Cell:
    """One method on one task, at its best setting."""

    method: str
    task: str
    setting: str
    choice: Choice
    tried: list[Curve]
    finals: np.ndarray  # [scored runs]
    areas: np.ndarray
    score_range: tuple[float, float]

    @property
    def extremes(self) -> Extremes:
        return self.choice.curves[0].extremes or self.score_range

    @property
    def normalised(self) -> np.ndarray:
        return self.normalise(self.finals)

    def normalise(self, scores: np.ndarray) -> np.ndarray:
        low, high = self.score_range
        return (scores - low) / (high - low) if high > low else np.zeros_like(scores)

    @property
    def length(self) -> tuple[int, int]:
        """The offline updates and the steps of its longest run."""
        steps = max((curve.steps for curve in self.choice.curves), key=lambda steps: steps[-1])
        offline = self.choice.curves[0].options.get("offline_updates") or 0
        return int(offline + min(steps[-1], 0)), int(max(steps[-1], 0))

    def config(self) -> Tree:
        """A config that trains this setting alone."""
        return without_idle(self.choice.curves[0].options)


class Comparison:
    def __init__(self, curves: list[Curve], tuned: Sequence[str] | None, final: float) -> None:
        """By default, swept numbers are tuned; a swept name or flag tells methods apart, and `env` tasks.

        How long a run trains and how it is scored are never tuned unless asked: more of either is no better method.
        """
        self.curves = curves
        self.final = final
        varying = [key for key in varying_labels(curves) if self._of_the_method(key)]
        self.tuned = list(tuned or [key for key in varying if not key.startswith(_UNTUNED) and self._is_numeric(key)])
        task_names = _task_names(curves)
        given = {task: {curve.reference_scores for curve in runs} - {None} for task, runs in by_task(curves).items()}
        self.referenced = [task_names[task] for task, scores in given.items() if len(scores) == 1]
        self.disputed = [task_names[task] for task, scores in given.items() if len(scores) > 1]
        ranges: dict[str, Any] = score_ranges(curves)
        ranges |= {task: scores.pop() for task, scores in given.items() if len(scores) == 1}
        self.cells = [
            self._cell(method, task_names[task], members, ranges[task])
            for method, runs in self._methods([key for key in varying if key not in self.tuned]).items()
            for task, members in by_task(runs).items()
        ]
        self.tasks = list(task_names.values())
        self.methods = list(dict.fromkeys(cell.method for cell in self.cells))

    def on_task(self, task: str) -> list[Cell]:
        """The best first."""
        return sorted((cell for cell in self.cells if cell.task == task), key=lambda cell: -cell.finals.mean())

    def on_all_tasks(self) -> dict[str, Scores]:
        """Final scores of the methods that ran on every task, the best first; normalised if there are several."""
        scores: dict[str, list[np.ndarray]] = {}
        for task in self.tasks:
            for cell in self.on_task(task):
                scores.setdefault(cell.method, []).append(cell.normalised if len(self.tasks) > 1 else cell.finals)
        complete = {method: tasks for method, tasks in scores.items() if len(tasks) == len(self.tasks)}
        return dict(sorted(complete.items(), key=lambda item: -statistics.interquartile_mean(item[1])))

    def normalised_extremes(self) -> list[Extremes]:
        """Of each task."""
        cells = [self.on_task(task)[0] for task in self.tasks]
        return [tuple(cell.normalise(np.array(cell.extremes))) for cell in cells]

    def differing_options(self) -> dict[str, dict[str, str]]:
        """The options, other than swept ones, in which the methods on a task differ: {option: {method: value}}."""
        options = {id(cell): dict(trees.leaves(cell.tried[0].full_options)) for cell in self.cells}
        differing: dict[str, None] = {}
        for task in self.tasks:
            values: dict[str, set[str]] = {}
            compared = [options[id(cell)] for cell in self.on_task(task)]
            of_env = {key: "–" for each in compared for key in each if key.startswith("env.")}  # absent unless given
            for each in compared:
                for key, value in (of_env | each).items():
                    values.setdefault(key, set()).add(show(value))
            unused = tuple(f"{key}." for key, seen in values.items() if "null" in seen)  # sections, such as `dataset`
            differing |= dict.fromkeys(key for key, seen in values.items() if len(seen) > 1 or key.startswith(unused))

        def shown(key: str, method: str) -> str:
            values = [
                "swept" if key in self.tuned and key in cell.tried[0].labels else show(options[id(cell)].get(key, "–"))
                for cell in self.cells
                if cell.method == method
            ]
            return " / ".join(dict.fromkeys(values))

        keys = [key for key in differing if key.partition(".")[0] not in BOOKKEEPING]
        keys = [key for key in keys if any(key not in cell.tried[0].labels for cell in self.cells)]
        return {key: {method: shown(key, method) for method in self.methods} for key in keys}

    def _is_numeric(self, key: str) -> bool:
        return all(type(curve.value_of(key)) in (int, float, type(None)) for curve in self.curves)

    def _of_the_method(self, key: str) -> bool:
        """An option of `env` is so if it varies while the task that is scored does not."""
        if not key.startswith(_OF_THE_TASK) or key == "env.action_repeat":
            return True
        return any(key in varying_labels(runs) for runs in by_task(self.curves).values())

    def _methods(self, keys: list[str]) -> dict[str, list[Curve]]:
        """Runs from several folders or variants are one method if they differ only in their tasks."""
        joined: list[list[Curve]] = []
        for runs in group_by_options(self.curves, keys):
            tasks = {curve.task for curve in runs}
            elsewhere = (method for method in joined if not tasks & {curve.task for curve in method})
            if method := next((each for each in elsewhere if self._alike(each[0], runs[0], keys)), None):
                method.extend(runs)
            else:
                joined.append(runs)
        shared = [_shared_name(runs, keys) for runs in joined]
        methods: dict[str, list[Curve]] = {}
        for common, runs in zip(shared, joined, strict=True):
            names = dict.fromkeys(describe(curve, keys) or curve.labels["source"] for curve in runs)
            name = common if common and len(names) > 1 and shared.count(common) == 1 else " + ".join(names)
            methods[f"{name} ({len(methods) + 1})" if name in methods else name] = runs
        return methods

    def _alike(self, first: Curve, second: Curve, keys: list[str]) -> bool:
        """Whether two runs differ only in their tasks, and in what a suite and `auto` chose for those."""
        pair = first, second
        if env_choices(first.full_options, first.options) != env_choices(second.full_options, second.options):
            return False
        options = [trees.without(curve.options, "env", "eval", *BOOKKEEPING, *self.tuned) for curve in pair]
        if not all(trees.get(curve.options, "report.suite") for curve in pair):
            return options[0] == options[1]
        if any(first.value_of(key) != second.value_of(key) for key in keys if key != "source"):
            return False
        return all(_follows_from_the_tasks(path, pair) for path in trees.changed_paths(*options))

    def _cell(self, method: str, task: str, curves: list[Curve], score_range: tuple[float, float]) -> Cell:
        choice = choose_best(curves, self.tuned, self.final)
        finals = np.array([curve.final(self.final) for curve in choice.curves])
        areas = np.array([statistics.area_under_curve(curve.steps, curve.values) for curve in choice.curves])
        return Cell(method, task, describe(choice.curves[0], self.tuned), choice, curves, finals, areas, score_range)


def _follows_from_the_tasks(path: str, pair: tuple[Curve, Curve]) -> bool:
    """Whether only one of the runs has this option; or it was chosen for the task of either, and not overruled."""
    if not all(trees.has(curve.options, path) for curve in pair):
        return True
    choosers = [curve for curve in pair if trees.has(curve.chosen, path)]
    return bool(choosers) and all(_is_as_chosen(curve, path) for curve in choosers)


def _is_as_chosen(curve: Curve, path: str) -> bool:
    chosen, value = trees.get(curve.chosen, path), trees.get(curve.options, path)
    return isinstance(value, dict) if isinstance(chosen, dict) else value == chosen


def _shared_name(runs: list[Curve], keys: list[str]) -> str | None:
    """What these runs are called in every one of their folders, if they have such a name."""
    own = ["variant", *(key for key in keys if key not in ("source", "variant"))]
    names = {describe(curve, own) if curve.labels["variant"] else None for curve in runs}
    return names.pop() if len(names) == 1 else None


def _task_names(curves: list[Curve]) -> dict[str, str]:
    """A name for each task, with the options that were written for it or that tell it from another."""
    envs: dict[str, Tree] = {curve.task: json.loads(curve.task) for curve in curves}
    names = {}
    for task, runs in by_task(curves).items():
        env, written = envs[task], {id(curve.options): curve.options for curve in runs}.values()
        namesakes = [other for other in envs.values() if other.get("name") == env.get("name")]
        shown = {key for options in written for key in scored_task(options)} - {"episodic", *SCORING_LIMITS}
        shown |= {key for key in env if any(other.get(key) != env[key] for other in namesakes)}
        parts = [f"{key}={show(value)}" for key, value in env.items() if key in shown - {"name"}]
        names[task] = " ".join([str(env.get("name")), *parts])
    labelled = dict.fromkeys((curve.task, curve.labels["task"]) for curve in curves if "task" in curve.labels)
    labels_of = Counter(task for task, _ in labelled)
    given = {task: label for task, label in labelled if labels_of[task] == 1}
    counts = Counter((names | given).values())
    return names | {task: name for task, name in given.items() if counts[name] == 1}
