"""What a config asks for: its set-ups, each checked into a `Config`, and their runs."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from worldmodel.config import trees
from worldmodel.config.loading.auto import Auto, without_a_task
from worldmodel.config.loading.flat import AGENT_TYPES, clean_flat, in_flat_terms, is_flat, model_kind, to_nested
from worldmodel.config.loading.layers import Draft, Variant, check_size, expanded, flattened, layered
from worldmodel.config.loading.reading import WHAT_A_CONFIG_NEEDS, is_finite, plain
from worldmodel.config.loading.sources import ConfigLike, as_read, find
from worldmodel.config.loading.suites import on_every_task
from worldmodel.config.options.parsing import Parsed, parse
from worldmodel.config.options.plug_ins import ANY_CODE, NO_CODE, Trust, plug_ins_in, stored_name
from worldmodel.config.options.schema import Config
from worldmodel.config.trees import Tree
from worldmodel.errors import InputError, brief

MAX_RUNS = 100_000

Defaults = Mapping[str | None, Tree]  # for each variant, values by their dotted paths


@dataclass(frozen=True)
class Point:
    """One set-up of an experiment."""

    variant: str | None
    sweep: dict[str, Any]  # dotted key to this point's value
    config: Config


def checked(expanded: list[Draft]) -> tuple[list[Point], Tree, list[str]]:
    """The points in the order of their runs, the resolved config, and the problems of either."""
    drafts = [(*draft, parse(draft.raw)) for draft in expanded]
    variants = list({draft.variant.label: draft.variant for draft in expanded}.values())
    idle_somewhere = {path for *_, parsed in drafts for path in parsed.idle}
    in_use = {path for path in idle_somewhere for *_, raw, p in drafts if path not in p.idle and trees.has(raw, path)}
    known_somewhere = {
        path
        for path in {path for *_, parsed in drafts for path in parsed.unknown}
        if any(path not in parsed.unknown and trees.has(raw, path) for *_, raw, parsed in drafts)
    }
    points, problems = [], []
    for variant, setting, _, parsed in drafts:
        # An option shared by several set-ups needs to have an effect in only one of them.
        for path in in_use:
            if not trees.has(variant.own, path) and not any(f"{key}.".startswith(f"{path}.") for key in setting):
                parsed.idle.pop(path, None)
        for path in parsed.unknown & known_somewhere if setting else ():
            section = path.rpartition(".")[0]
            parsed.invalid[path] = f"belongs to only some swept kinds; sweep {section} over whole objects instead"
        where = "" if variant.label is None else f" (in variant {brief(variant.label)})"
        problems += [
            problem + where for problem in parsed.problems() + _non_finite_options(parsed) + _searched(parsed, setting)
        ]
        if parsed.config is not None:
            options = parsed.config.as_dict()
            sweep = {key: v if isinstance(v, dict) else trees.get(options, key, v) for key, v in setting.items()}
            points.append(Point(variant.label, sweep, parsed.config))
    return points, {} if problems else _resolved(variants, points), problems


def _searched(parsed: Parsed, setting: dict[str, Any]) -> list[str]:
    config = parsed.config
    names = config.population.ranges(config.agent) if config and config.population else ()
    return [
        f"sweep: agent.{name} is drawn by population.search instead" for name in names if f"agent.{name}" in setting
    ]


def _non_finite_options(parsed: Parsed) -> list[str]:
    """The schema refuses NaN in its own options, but knows nothing of an environment's."""
    envs = {"env": parsed.config.env, "eval.env": parsed.config.eval.env} if parsed.config else {}
    options = {f"{path}.{name}": x for path, env in envs.items() if env for name, x in env.model_extra.items()}
    return [f"{path}: must be a finite number" for path, value in options.items() if not is_finite(value)]


def _resolved(variants: list[Variant], points: list[Point]) -> Tree:
    """Every default is spelled out, unless it differs between points."""
    resolved = []
    for variant in variants:
        own = [point for point in points if point.variant == variant.label]
        options = [point.config.as_dict() for point in own]
        # The values as the runs name them: 1.0 for a temperature of 1, "replay" for "Replay".
        sweep = {key: list({repr(p.sweep[key]): p.sweep[key] for p in own}.values()) for key in variant.sweep}
        written = [path for path, _ in trees.leaves(variant.raw)]
        unused = [path for path in written if not any(trees.has(option, path) for option in options)]
        shared = trees.common(options)
        # Merging twice puts the schema's order and spelling first.
        tree = trees.merge(trees.merge(shared, trees.without(variant.raw, *unused)), shared)
        resolved.append(tree | ({"sweep": sweep} if sweep else {}))
    if variants[0].label is None:
        return resolved[0]
    shared = trees.common([trees.without(tree, "sweep") for tree in resolved])
    pairs = zip(variants, resolved, strict=True)
    return shared | {"variants": {variant.label: trees.difference(tree, shared) for variant, tree in pairs}}


@dataclass(frozen=True)
class Run:
    point: Point
    index: int

    def description(self) -> Tree:
        """The run's entry in `results["runs"]`."""
        point = self.point
        return {
            "seed": point.config.seed,
            "index": self.index,
            "variant": point.variant,
            "sweep": storable(point.sweep),
        }


@dataclass(frozen=True)
class Plan:
    name: str
    resolved: Tree  # plain JSON: training from it repeats the experiment
    points: list[Point]
    flat: Tree | None  # the keys of a config in the paper's format
    warnings: tuple[str, ...]  # for whoever trains it
    defaults: Defaults  # those that it was given in place of the schema's

    @property
    def trust(self) -> Trust:
        """Leave to import this plan's own plug-ins, and no others."""
        return Trust(given=[options.kind for point in self.points for _, options in plug_ins_in(point.config)])

    def runs(self, only: Iterable[int] | None = None, shard: tuple[int, int] | None = None) -> list[Run]:
        """The chosen runs, in the order of their ids: by variant, then sweep point, then number."""
        runs = [Run(point, index) for point in self.points for index in range(point.config.num_seeds)]
        if only is not None:
            numbers, count = set(only), max(point.config.num_seeds for point in self.points)
            if not numbers or not numbers <= set(range(count)):
                raise InputError(f"--only: the runs are numbered 0 to {count - 1}, not {sorted(numbers)}")
            runs = [run for run in runs if run.index in numbers]
        if shard is not None:
            if not 0 <= shard[0] < shard[1] <= len(runs):
                raise InputError(f"--shard I/N needs 0 <= I < N <= {len(runs)}, the number of runs")
            runs = runs[shard[0] :: shard[1]]  # dealt in turn, so that every shard costs about the same
        return runs


def make_plan(
    config: ConfigLike,
    overrides: Mapping[str, Any] | None = None,
    check: Callable[[list[Point]], list[str]] | None = None,
    trust: Trust = ANY_CODE,
    auto: Auto | None = None,
    defaults: Defaults | None = None,
) -> Plan:
    """Resolve a config under dotted `overrides`. What `check` finds is reported with the config's own problems.

    A config that comes from a stored run needs a narrower `trust`. A run that is resumed gives the `defaults` that
    it began with. Choosing an agent needs its environment, so only training gives an `auto`.
    """
    auto, defaults = auto or Auto(without_a_task), defaults or {}
    source = find(config)
    changes = as_read(trees.from_paths(plain(overrides or {})))
    if not source.raw and not changes:
        raise InputError(f"{'the config' if isinstance(config, dict) else config} is empty; {WHAT_A_CONFIG_NEEDS}")
    flat, problems = None, list[str]()
    if is_flat(source.raw):
        flat, problems = clean_flat(trees.merge(source.raw, changes))
        flat |= {"agent_type": AGENT_TYPES[model_kind(flat)], "seed": flat.get("seed", 0)}
    with trust.applied():
        variants = layered(to_nested(flat), {}) if flat else layered(source.with_parents(), changes)
        variants = [each for variant in variants for each in on_every_task(variant)]
        check_size(variants)
        variants = [each for variant in variants for each in auto.resolved(variant)]
        variants = [_with_defaults(variant, defaults.get(variant.label, {})) for variant in variants]
        variants = variants if flat else [auto.scaled(variant) for variant in variants]
        if len(labels := [variant.label for variant in variants]) > len(set(labels)):
            raise InputError(f"variants: two set-ups would be called {max(labels, key=labels.count)!r}; rename one")
        points, resolved, found = checked(expanded(variants))
    if sum(point.config.num_seeds for point in points) > MAX_RUNS:
        found.append(f"num_seeds: more than {MAX_RUNS} runs in all, the limit; use several configs")
    found += check(points) if check else []
    problems += [in_flat_terms(problem, flat) if flat else problem for problem in found]
    if problems:
        raise InputError(*problems)
    overruled = tuple(dict.fromkeys(_overruled_by_search(points, trees.merge(source.raw, changes))))
    return Plan(name_of(config, overrides), storable(resolved), points, storable(flat), overruled, defaults)


def _with_defaults(variant: Variant, defaults: Tree) -> Variant:
    """With each value written in, if the variant does not set that option and has a use for it."""
    for path, value in defaults.items():
        if trees.has(variant.raw, path) or path in variant.sweep:
            continue
        changed = replace(variant, raw=trees.merge(trees.nest(path, value), variant.raw))
        configs = (parse(draft.raw).config for draft in expanded([changed]))
        if any(config and trees.has(config.as_dict(), path) for config in configs):
            variant = changed
    return variant


def is_of_a_machine(config: ConfigLike, overrides: Mapping[str, Any]) -> bool:
    written = trees.merge(flattened(find(config).with_parents()), as_read(trees.from_paths(plain(overrides))))
    return trees.get(written, "machine") is not None


def name_of(config: ConfigLike, overrides: Mapping[str, Any] | None) -> str:
    """That of the default run folder: the config's, or without one, its suite's or its environment's."""
    given = trees.from_paths(overrides or {})
    subject = trees.get(given, "suite") or trees.get(given, "env.name")
    if config != {} or not isinstance(subject, str):
        return find(config).name
    return re.sub(r"[^\w.-]", "-", re.split("[/:]", subject)[-1].removesuffix(".json")).strip(".") or "run"


def _overruled_by_search(points: list[Point], written: Tree) -> Iterator[str]:
    """Warnings for options that members draw anyway. They are no errors, as a resolved config sets them all."""
    for point in points:
        agent, population = point.config.agent, point.config.population
        own = trees.merge(written, (trees.get(written, "variants") or {}).get(point.variant, {}))
        for name in population.ranges(agent) if population else ():
            if trees.has(own, f"agent.{name}") and getattr(agent, name) != type(agent).model_fields[name].default:
                yield f"agent.{name} has no effect, as each member draws its own; see population.search"


def storable(value: Any) -> Any:
    """Plain JSON. Objects given in Python are replaced by their names."""
    return json.loads(json.dumps(value, default=stored_name))


def upgraded(stored: Tree, trust: Trust = NO_CODE) -> Tree:
    """A stored config with every default spelled out; or as it is, if it cannot be resolved here."""
    try:
        return make_plan(stored, trust=trust).resolved
    except InputError:
        return stored
