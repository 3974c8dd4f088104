"""Checking: from each set-up's options to its `Config`, and from all of them back to one resolved config."""

from dataclasses import dataclass
from typing import Any

from worldmodel.config import trees
from worldmodel.config.loading.layers import Draft, Variant
from worldmodel.config.loading.reading import is_finite
from worldmodel.config.options.parsing import Parsed, parse
from worldmodel.config.options.schema import Config
from worldmodel.config.trees import Tree
from worldmodel.errors import brief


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
