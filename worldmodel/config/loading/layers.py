"""Layering: putting one config over another, as `extends`, variants, `--set` and the points of a sweep all do."""

import math
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

from environments.names import match_name
from environments.registry import BUILT_IN_OPTIONS, canonical_name
from worldmodel.config import trees
from worldmodel.config.options.parsing import idle_paths, parse
from worldmodel.config.options.plug_ins import OBJECT_PREFIX, is_users
from worldmodel.config.trees import Tree
from worldmodel.errors import InputError, brief

_OPTIONS_OF_ANY_TASK = ("max_episode_steps", "action_repeat", "sticky_actions", "wrap")
_UNSWEEPABLE = ("seed", "num_seeds", "extends", "sweep", "variants", "checkpoint", "log", "report", "suite", "tasks")
_SCORING = ("eval.every", "eval.episodes", "eval.max_steps", "eval.reference_scores", "eval.env")
_OF_A_SUITES_TASK = ("env", "steps", *_SCORING)
MAX_POINTS = 10_000


@dataclass
class Variant:
    label: str | None
    raw: Tree  # everything but the sweep
    own: Tree  # what was written for this variant in particular
    sweep: dict[str, list[Any]]


def layered(written: Tree, overrides: Tree) -> list[Variant]:
    """Each variant's options. From weakest to strongest: the config's parent, its own, the config, itself, `--set`."""
    parent, own = _parent_and_own(written)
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
        variants.append(Variant(label, trees.without(raw, "sweep"), variant, sweep))
    return variants


def _checked_sweep(sweep: Any) -> dict[str, list[Any]]:
    if not isinstance(sweep, dict | None):
        raise InputError('sweep: must map dotted options to lists, {"agent.learner.lr": [0.001, 0.003]}')
    checked, problems = {}, []
    for key, values in trees.leaves(sweep or {}):
        if values is None:  # takes back an inherited sweep
            continue
        if key.partition(".")[0] in _UNSWEEPABLE:
            problems.append(f"sweep: {key} cannot be swept" + "; raise num_seeds" * ("seed" in key))
        elif not isinstance(values, list) or not values:
            problems.append(f"sweep: {key} needs a list of values, not {brief(values)}")
        elif len(values) <= MAX_POINTS and any(value in values[:i] for i, value in enumerate(values)):
            problems.append(f"sweep: {key} lists a value twice")
        checked[key] = values
    if problems:
        raise InputError(*problems)
    return checked


def flattened(written: Tree) -> Tree:
    """A config over all that it extends."""
    return inherit(*_parent_and_own(written)) if written else {}


def _parent_and_own(written: Tree) -> tuple[Tree, Tree]:
    own, variants = trees.without(written, "extends"), written.get("variants")
    for label, variant in variants.items() if isinstance(variants, dict) else ():
        if parent := trees.get(variant, "extends"):
            flat = trees.without(variant, "extends") | {"extends": flattened(parent)}
            own = own | {"variants": own["variants"] | {label: flat}}
    return flattened(trees.get(written, "extends")), own


def is_auto(raw: Tree) -> bool:
    agent = raw.get("agent", {})
    return isinstance(agent, dict) and bool(match_name(agent.get("kind", "auto"), ["auto"]))


def overlay(base: Tree, changes: Tree) -> Tree:
    """A deep merge, except that another environment inherits only the options that it is known to take.

    A suite and an environment replace each other, and `auto` inherits nothing from another kind of agent.
    """
    if trees.get(changes, "suite") is not None:
        base = trees.without(base, "tasks", *(_OF_A_SUITES_TASK if trees.has(base, "env.name") else ()))
    elif trees.has(changes, "env.name"):
        base = trees.without(base, "suite", "tasks")
    if trees.has(changes, "agent.kind") and is_auto(changes) and not is_auto(base):
        base = trees.without(base, "agent")
    for section in ("env", "eval.env"):
        old, new = trees.get(base, f"{section}.name"), trees.get(changes, f"{section}.name")
        if None in (old, new) or str(old).lower() == str(new).lower() or str(old).startswith(OBJECT_PREFIX):
            continue
        kept = (*_OPTIONS_OF_ANY_TASK, *BUILT_IN_OPTIONS.get(canonical_name(str(new)), ()))
        base = trees.without(base, *(f"{section}.{key}" for key in trees.get(base, section) if key.lower() not in kept))
    return trees.merge(base, changes)


def inherit(base: Tree, changes: Tree) -> Tree:
    """`overlay`, dropping what `changes` leaves without effect: a model's sizes, on a switch to replay."""
    merged = overlay(base, changes)
    parsed = parse(merged)
    replaced = tuple(  # plug-ins, whose own options mean nothing to what takes their place
        path.removesuffix("kind")
        for path, kind in trees.leaves(base)
        if path.endswith(".kind") and is_users(kind) and trees.get(merged, path) != kind
    )
    stale = (set(parsed.idle) - idle_paths(base)) | {path for path in parsed.unknown if path.startswith(replaced)}
    if "agent.model" in stale and not is_auto(merged):
        merged = trees.merge(_real_rows(base), merged)
    return trees.without(merged, *(path for path in stale if not trees.has(changes, path)))


def _real_rows(raw: Tree) -> Tree:
    """These defaults follow the kind of model, and a control without that model must keep them."""
    agent = getattr(parse(raw).config, "agent", None)
    return {"agent": {name: getattr(agent, name) for name in ("batch_size", "window_length") if hasattr(agent, name)}}


class Draft(NamedTuple):
    """One set-up, not yet checked."""

    variant: Variant
    setting: dict[str, Any]  # each swept key's value here
    raw: Tree


def check_size(variants: list[Variant]) -> None:
    if sum(math.prod(map(len, variant.sweep.values())) for variant in variants) > MAX_POINTS:
        raise InputError(f"sweep: more than {MAX_POINTS} points, the limit; split it into several configs")


def expanded(variants: list[Variant]) -> list[Draft]:
    settings = (
        (each, dict(zip(each.sweep, x, strict=True))) for each in variants for x in product(*each.sweep.values())
    )
    return [Draft(variant, setting, at_sweep_point(variant.raw, setting)) for variant, setting in settings]


def at_sweep_point(options: Tree, setting: dict[str, Any]) -> Tree:
    """Swept names share the `env` options written beside them, so none is dropped unseen."""
    for key, value in setting.items():
        options = (trees.merge if key.endswith("env.name") else overlay)(options, trees.nest(key, value))
    return options
