"""Every run of some results as a curve that knows its options, ready to be grouped, compared and chosen."""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from environments.names import match_name, suggest
from environments.options import whole_number
from worldmodel.analysis.statistics import Extremes
from worldmodel.config import trees
from worldmodel.config.loading.suites import alters_its_task, suites_settings
from worldmodel.config.tasks import scored_task
from worldmodel.config.trees import Tree
from worldmodel.errors import InputError
from worldmodel.results.identity import BOOKKEEPING, Identities
from worldmodel.results.record import Results, run_options

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
ROUNDING = 0.01  # lengths count as equal within this share, as steps are rounded up to whole iterations


@dataclass(frozen=True)
class Curve:
    labels: dict[str, Any]  # what tells its set-up from the others: `source`, `variant`, `task`, and swept options
    options: Tree
    task: str  # equal for runs that were scored on the same task
    identity: tuple[int, int]  # seed and number
    diverged: bool
    steps: np.ndarray  # before 0 lies the offline phase, counted in updates
    values: np.ndarray  # [N], or [N, P] for a metric of members
    full_options: Tree = field(default_factory=dict)  # with the task's defaults and the data's checksum
    reference_scores: tuple[float, float] | None = None  # that its `score` can be normalised by
    chosen: Tree = field(default_factory=dict)  # what `auto` and a suite chose for its task, even if overruled
    extremes: Extremes | None = None  # of this metric on its task; without them its mean gets no interval
    run_id: int = 0  # in its source

    def value_of(self, key: str) -> Any:
        """A label or any option; None where this run has no such option."""
        value = self.labels[key] if key in self.labels else trees.get(self.options, key)
        if key.startswith(("env.", "eval.env.")):
            return trees.get(self.full_options, key) if value is None else whole_number(value)
        return value

    def final(self, share: float) -> float:
        """The mean over the last `share` of its steps, or of its offline updates if it has taken no step."""
        span = self.steps[-1] if self.steps[-1] > 0 else self.steps[-1] - self.steps[0]
        late = self.values[self.steps >= self.steps[-1] - share * span - 1e-6]
        return float(np.nanmean(late)) if np.isfinite(late).any() else np.nan


def curves_of(named: Mapping[str, Results], metric: str = "score") -> list[Curve]:
    """Runs with no evaluation yet are left out.

    From its divergence on, a run's score is the lowest that any run ever had on its task. Dropping it
    instead would reward a method for being unstable.
    """
    known = {name: None for results in named.values() for name in results["metrics"]}
    name = "score" if metric == "reward_rates" else match_name(metric, known)
    if name is None:
        raise InputError(f"there is no metric {metric!r}; {suggest(metric, known)}")
    metas = [results["meta"] for results in named.values()]
    curves = [curve for source, results in named.items() for curve in _started(source, results, name, metas)]
    if not curves:
        raise InputError("there is no evaluation to show yet")
    curves = _told_apart(curves)
    ranges = score_ranges(curves)
    if name == "score":
        curves = [_floored(curve, ranges[curve.task][0]) if curve.diverged else curve for curve in curves]
        for curve in curves:
            known_scores = [*ranges[curve.task], *(curve.reference_scores or ())]
            ranges[curve.task] = min(known_scores), max(known_scores)
    return [replace(curve, extremes=ranges[curve.task]) for curve in curves]


def score_ranges(curves: Iterable[Curve]) -> dict[str, Extremes]:
    """The lowest and highest score on each task, at any evaluation of any run."""
    ranges = {}
    for task, runs in by_task(curves).items():
        values = np.concatenate([curve.values.ravel() for curve in runs])
        ranges[task] = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    return ranges


def furthest(runs: Sequence[Curve]) -> list[Curve]:
    """Of one set-up's runs, those that have come furthest, and those that diverged.

    While it trains, the final scores of the others are of an earlier time, and do not belong in the same mean.
    """
    end = max((curve.steps[-1] for curve in runs if not curve.diverged), default=0)
    return [curve for curve in runs if curve.diverged or curve.steps[-1] >= end - ROUNDING * abs(end)]


def differing_options(curves: Iterable[Curve]) -> list[str]:
    """Those in which any two of these runs differ, other than their seeds and how they are stored."""
    distinct = {id(curve.full_options): curve.full_options for curve in curves}.values()
    first, *others = (trees.without(options, *BOOKKEEPING) for options in distinct)
    return list(dict.fromkeys(path for other in others for path in trees.changed_paths(first, other)))


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def by_task(curves: Iterable[Curve]) -> dict[str, list[Curve]]:
    return group_by(curves, lambda curve: curve.task)


def group_by_options(curves: Iterable[Curve], keys: Sequence[str]) -> list[list[Curve]]:
    return list(group_by(curves, lambda curve: json.dumps([curve.value_of(key) for key in keys])).values())


def varying_labels(curves: Sequence[Curve]) -> list[str]:
    keys = dict.fromkeys(key for curve in curves for key in curve.labels)
    return [key for key in keys if len({repr(curve.value_of(key)) for curve in curves}) > 1]


def resolve_keys(typed: str | Sequence[str] | None, curves: Sequence[Curve]) -> list[str]:
    """Full keys for comma-separated ones. The end of a key is enough, where only one ends so."""
    labels = dict.fromkeys(key for curve in curves for key in curve.labels)
    distinct = {id(curve.options): curve.options for curve in curves}.values()
    options = dict.fromkeys(path for each in distinct for path, _ in trees.leaves(each))
    keys = []
    for key in filter(None, map(str.strip, typed.split(",") if isinstance(typed, str) else typed or [])):
        ending = [known for known in labels | options if known.lower().endswith("." + key.lower())]
        matches = [known for known in ending if known in labels] or ending
        if exact := match_name(key, labels | options):
            matches = [exact]
        if len(matches) != 1:
            hint = f"it could be {' or '.join(matches)}" if matches else suggest(key, labels)
            raise InputError(f"these runs have no single option {key!r}; {hint}")
        keys += matches
    return keys


def describe(curve: Curve, keys: Sequence[str]) -> str:
    """A label such as `latent, lr=0.001`."""
    endings = Counter(key.rpartition(".")[2] for key in keys)
    parts = []
    for key in keys:
        value, ending = curve.value_of(key), key.rpartition(".")[2]
        if value is not None:
            name = ending if endings[ending] == 1 else key.removeprefix("agent.")
            is_a_name = ending in ("source", "variant", "task", "kind", "name")
            parts.append(str(value) if is_a_name else f"{name}={show(value)}")
    return ", ".join(parts)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


def show(value: Any) -> str:
    """Briefly, but so that different values never look alike."""
    if isinstance(value, float) and float(f"{value:g}") == value:
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value)


def _told_apart(curves: list[Curve]) -> list[Curve]:
    """Variants can be given one name. What they differ in then becomes a label; where nothing does, one is kept."""
    labelled: dict[Hashable, Curve] = {}
    for namesakes in group_by(curves, lambda curve: repr(curve.labels)).values():
        keys = differing_options(namesakes)
        for curve in namesakes:
            labels = curve.labels | {key: trees.get(curve.full_options, key) for key in keys}
            labelled.setdefault((repr(labels), curve.identity), replace(curve, labels=labels))
    return list(labelled.values())


def _started(source: str, results: Results, metric: str, metas: list[Tree]) -> list[Curve]:
    """Where they are all of one set-up, with others yet to start, their source's name says which."""
    curves = list(_curves(source, results, metric, metas))
    if not curves or len(curves) == len(results["runs"]):
        return curves
    labels = [{"variant": run["variant"], **run["sweep"]} for run in results["runs"]]
    first, shown = curves[0].labels, varying_labels(curves)
    unshown = [key for key in first if key not in shown and any(x.get(key, first[key]) != first[key] for x in labels)]
    name = ", ".join(filter(None, [source, describe(curves[0], unshown)]))
    return [replace(curve, labels=curve.labels | {"source": name}) for curve in curves]


def _curves(source: str, results: Results, metric: str, metas: list[Tree]) -> Iterable[Curve]:
    all_steps = results["metrics"]["steps"]
    all_values = results["metrics"].get(metric, np.full(all_steps.shape, np.nan))
    identities, setups = Identities(results["config"], results["meta"], metas), dict[str, dict[str, Any]]()
    for run_id, run in enumerate(results["runs"]):
        point = json.dumps([run["variant"], run["sweep"]])
        if point not in setups:
            full = identities.of(run)
            setups[point] = {
                "options": run_options(identities.config, run),
                "full_options": full,
                "task": json.dumps(scored_task(full), sort_keys=True),
                "chosen": _chosen(results["meta"], run, full),
                "reference_scores": _reference_scores(results, run_id, full),
            }
        evaluated = np.isfinite(all_steps[:, run_id])
        if metric == "score" and setups[point]["options"].get("machine"):  # it has none until steps have shown one
            evaluated[: np.isfinite(all_values[:, run_id]).argmax()] = False
        if evaluated.any():
            labels = {"source": source, **_names(run, setups[point]["options"]), **run["sweep"]}
            steps, values = all_steps[evaluated, run_id], all_values[evaluated, run_id].astype(float)
            if offline := setups[point]["options"].get("offline_updates"):
                steps = steps + np.minimum(results["metrics"]["updates"][evaluated, run_id] - offline, 0)
            own = {"identity": (run["seed"], run["index"]), "diverged": run["status"] == "diverged", "run_id": run_id}
            yield Curve(labels, steps=steps, values=values, **own, **setups[point])


def _names(run: Tree, options: Tree) -> dict[str, Any]:
    """A suite's variant is a method on a task, and is labelled as both."""
    if not isinstance(report := options.get("report"), dict):
        return {"variant": run["variant"]}
    return {"variant": report.get("method")} | ({"task": report["task"]} if report.get("task") else {})


def _chosen(meta: Tree, run: Tree, options: Tree) -> Tree:
    chosen: Tree = {}
    for asked, choice in meta.get("auto", {}).items():
        if asked.startswith(f"[{json.dumps(run['variant'])},"):  # it begins with the variant that it was made for
            chosen = trees.merge(chosen, choice.get("options", {}))
    return trees.merge(chosen, suites_settings(options))


def _reference_scores(results: Results, run_id: int, options: Tree) -> tuple[float, float] | None:
    """The run's reference returns; None if its score is a rate of success or a reward per step.

    A suite's are of the score itself, whatever that is.
    """
    distances = results["metrics"].get("final_distance")
    has_goals = distances is not None and np.isfinite(distances[0, run_id])
    is_rate = has_goals or scored_task(options).get("episodic") is False
    if is_rate and not trees.get(options, "report.task"):
        return None
    written = run_options(results["config"], results["runs"][run_id])
    suites_own = trees.get(suites_settings(written), "eval.reference_scores")
    if alters_its_task(written) and trees.get(written, "eval.reference_scores") == suites_own:
        return None
    dataset = results["meta"].get("datasets", {}).get(str(trees.get(options, "dataset.path")), {})
    scores = trees.get(options, "eval.reference_scores") or dataset.get("reference_scores")
    return (scores[0], scores[1]) if isinstance(scores, list) and len(scores) == 2 else None


def _floored(curve: Curve, floor: float) -> Curve:
    steps, values = curve.steps, np.where(np.isfinite(curve.values), curve.values, floor)
    if curve.options.get("steps", 0) > steps[-1]:  # it was stopped early, with nothing left to learn
        steps, values = np.append(steps, curve.options["steps"]), np.append(values, floor)
    return replace(curve, steps=steps, values=values)


@dataclass(frozen=True)
class Choice:
    curves: list[Curve]  # of the best setting, to be scored
    settings: int
    chosen_on: int  # other seeds that made the choice; 0 if it has only one, or there was nothing to choose

    def method(self) -> str:
        if self.settings == 1:
            return "one setting, so no choice"
        best = f"best of {self.settings} settings"
        if not self.chosen_on:
            return f"{best}, by its only run; a fair score needs a second seed"
        return f"{best}, chosen on {plural(self.chosen_on, 'seed')} and scored on {plural(len(self.curves), 'other')}"


def choose_best(curves: Sequence[Curve], keys: Sequence[str], final: float) -> Choice:
    """The setting of `keys` with the best mean final score.

    The best of several noisy means is partly luck. So every other seed chooses, and the rest are scored.
    """
    settings = [furthest(setting) for setting in group_by_options(curves, keys)]
    if len(settings) == 1:
        return Choice(settings[0], 1, 0)

    def merit(setting: list[Curve]) -> float:
        score = np.mean([curve.final(final) for curve in setting[::2]])
        return float(np.nan_to_num(score, nan=-np.inf))

    best = max((sorted(setting, key=lambda curve: curve.identity) for setting in settings), key=merit)
    scored = best[1::2] or best
    return Choice(scored, len(settings), len(best) - len(scored))
