"""Putting one config over another, as `extends`, variants, sweeps and `--set` all do."""

from worldmodel.config import trees
from worldmodel.config.parsing import parse
from worldmodel.config.trees import Tree


def overlay(base: Tree, changes: Tree) -> Tree:
    """A deep merge, except that another environment does not inherit the old one's options."""
    for section in ("env", "eval.env"):
        old, new = trees.get(base, f"{section}.name"), trees.get(changes, f"{section}.name")
        if old is not None and new is not None and str(old).lower() != str(new).lower():
            base = trees.without(base, section)
    return trees.merge(base, changes)


def inherit(base: Tree, changes: Tree) -> Tree:
    """`overlay`, dropping what `changes` leaves without effect: a model's sizes, on a switch to replay."""
    merged = overlay(base, changes)
    stale = idle_paths(merged) - idle_paths(base)
    return trees.without(merged, *(path for path in stale if not trees.has(changes, path)))


def idle_paths(raw: Tree) -> set[str]:
    return set(parse(raw).idle)
