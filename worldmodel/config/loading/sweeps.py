"""Sweeps and variants: from one config to the set-ups that it stands for, and back to one resolved config."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

from worldmodel.config import trees
from worldmodel.config.loading.editions import EDITION, as_of
from worldmodel.config.loading.layers import at_sweep_point, inherit
from worldmodel.config.loading.reading import is_finite
from worldmodel.config.options.parsing import Parsed, parse
from worldmodel.config.options.schema import Config
from worldmodel.config.trees import Tree
from worldmodel.errors import InputError, brief

MAX_POINTS = 10_000
_UNSWEEPABLE = ("seed", "num_seeds", "extends", "sweep", "variants", "checkpoint", "log")


@dataclass(frozen=True)
class Point:
    """One set-up of an experiment."""

    variant: str | None
    sweep: dict[str, Any]  # dotted key to this point's value
    config: Config


@dataclass
class _Variant:
    label: str | None
    raw: Tree  # everything but the sweep
    own: Tree  # what was written for this variant in particular
    sweep: dict[str, list[Any]]

    def settings(self) -> Iterator[dict[str, Any]]:
        return (dict(zip(self.sweep, values, strict=True)) for values in product(*self.sweep.values()))


def expand(parent: Tree, own: Tree, overrides: Tree, edition: int = EDITION) -> tuple[list[Point], Tree, list[str]]:
    """The points in the order of their columns, the resolved config, and the problems of either."""
    variants = _variants(parent, own, overrides)
    if sum(math.prod(map(len, variant.sweep.values())) for variant in variants) > MAX_POINTS:
        raise InputError(f"sweep: more than {MAX_POINTS} points, the limit; split it into several configs")
    drafts = []
    for variant in variants:
        for setting in variant.settings():
            raw = at_sweep_point(variant.raw, setting)
            drafts.append((variant, setting, raw, parse(raw)))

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
            points.append(Point(variant.label, sweep, as_of(edition, parsed.config)))
    return points, {} if problems else _resolved(variants, points), problems


def _variants(parent: Tree, own: Tree, overrides: Tree) -> list[_Variant]:
    """From weakest to strongest: the config's parent, a variant's, the config, the variant, and `--set`."""
    listed = trees.get(reduce(trees.merge, (parent, own, overrides)), "variants")
    parent, own, overrides = (trees.without(tree, "variants") for tree in (parent, own, overrides))
    if listed is not None and not (isinstance(listed, dict) and all(isinstance(v, dict) for v in listed.values())):
        raise InputError('variants: must map each label to an object of options, {"label": {...}}')
    variants = []
    for label, variant in (listed or {None: {}}).items():
        extended = trees.get(variant, "extends", {})
        if not isinstance(extended, dict) or trees.has(variant, "variants") or trees.has(extended, "variants"):
            raise InputError(f"variants.{label}: cannot hold variants, nor take its `extends` from --set")
        variant = trees.without(variant, "extends")
        raw = inherit(inherit(inherit(inherit(parent, extended), own), variant), overrides)
        # Setting a swept option pins it; otherwise the sweep would silently win.
        sweep = {
            key: values
            for key, values in _checked_sweep(trees.get(raw, "sweep")).items()
            if not trees.has(overrides, key)
            and not (trees.has(variant, key) and key not in _checked_sweep(trees.get(variant, "sweep")))
        }
        variants.append(_Variant(label, trees.without(raw, "sweep"), variant, sweep))
    return variants


def _checked_sweep(sweep: Any) -> dict[str, list[Any]]:
    if not isinstance(sweep, dict | None):
        raise InputError('sweep: must map dotted options to lists, {"agent.learner.lr": [0.001, 0.003]}')
    checked, problems = {}, []
    for typed, values in trees.leaves(sweep or {}):
        head, dot, rest = typed.partition(".")
        key = head.lower() + dot + (rest if head.lower() == "env" and rest.lower() != "name" else rest.lower())
        if values is None:  # takes back an inherited sweep
            continue
        if head.lower() in _UNSWEEPABLE:
            problems.append(f"sweep: {key} cannot be swept" + "; raise num_seeds" * ("seed" in key))
        elif not isinstance(values, list) or not values:
            problems.append(f"sweep: {key} needs a list of values, not {brief(values)}")
        elif len(values) <= MAX_POINTS and any(value in values[:i] for i, value in enumerate(values)):
            problems.append(f"sweep: {key} lists a value twice")
        checked[key] = values
    if problems:
        raise InputError(*problems)
    return checked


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


def _resolved(variants: list[_Variant], points: list[Point]) -> Tree:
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
