"""Putting one config over another, as `extends`, variants, sweeps and `--set` all do."""

from typing import Any

from environments.registry import BUILT_IN_OPTIONS, canonical_name
from worldmodel.config import trees
from worldmodel.config.options.parsing import parse
from worldmodel.config.options.plug_ins import OBJECT_PREFIX as OBJECT_PREFIX
from worldmodel.config.options.plug_ins import is_users
from worldmodel.config.trees import Tree

_OPTIONS_OF_ANY_TASK = ("max_episode_steps", "action_repeat", "sticky_actions")


def overlay(base: Tree, changes: Tree) -> Tree:
    """A deep merge, except that another environment inherits only the options that it is known to take."""
    for section in ("env", "eval.env"):
        old, new = trees.get(base, f"{section}.name"), trees.get(changes, f"{section}.name")
        if None in (old, new) or str(old).lower() == str(new).lower() or str(old).startswith(OBJECT_PREFIX):
            continue
        kept = (*_OPTIONS_OF_ANY_TASK, *BUILT_IN_OPTIONS.get(canonical_name(str(new)), ()))
        base = trees.without(base, *(f"{section}.{key}" for key in trees.get(base, section) if key.lower() not in kept))
    return trees.merge(base, changes)


def at_sweep_point(options: Tree, setting: dict[str, Any]) -> Tree:
    """Swept names share the `env` options written beside them, so none is dropped unseen."""
    for key, value in setting.items():
        options = (trees.merge if key.endswith("env.name") else overlay)(options, trees.nest(key, value))
    return options


def inherit(base: Tree, changes: Tree) -> Tree:
    """`overlay`, dropping what `changes` leaves without effect: a model's sizes, on a switch to replay."""
    merged = overlay(base, changes)
    parsed = parse(merged)
    replaced = tuple(  # plug-ins, whose own options mean nothing to what takes their place
        path.lower().removesuffix("kind")
        for path, kind in trees.leaves(base)
        if path.lower().endswith(".kind") and is_users(kind) and trees.get(merged, path) != kind
    )
    stale = (set(parsed.idle) - idle_paths(base)) | {path for path in parsed.unknown if path.startswith(replaced)}
    return trees.without(merged, *(path for path in stale if not trees.has(changes, path)))


def idle_paths(raw: Tree) -> set[str]:
    return set(parse(raw).idle)


def without_idle(raw: Tree) -> Tree:
    return trees.without(raw, *idle_paths(raw))
