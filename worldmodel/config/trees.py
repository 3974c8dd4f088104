"""Nested dicts, addressed by dotted paths.

Our own keys are put in lower case when a config is read. Those of an environment or a plug-in are not known by then,
so a path still matches them in any case.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

from environments.names import match_name

Tree = dict[str, Any]


def merge(base: Tree, changes: Tree) -> Tree:
    merged = dict(base)
    spellings = {key.lower(): key for key in base}
    for key, value in changes.items():
        old_key = key if key in base else spellings.get(key.lower(), key)
        if old_key != key and old_key in changes:  # two spellings in one object are for the parser to refuse
            old_key = key
        old = merged.pop(old_key, None) if old_key != key else merged.get(key)
        merged[key] = merge(old, value) if isinstance(old, dict) and isinstance(value, dict) else value
    return merged


def nest(path: str, value: Any) -> Tree:
    """{"a": {"b": value}} for "a.b". What follows `sweep` is one key, dots and all."""
    head, _, rest = path.partition(".")
    if not rest:
        return {head: value}
    return {head: {rest: value} if head.lower() == "sweep" else nest(rest, value)}


def from_paths(values: Mapping[str, Any]) -> Tree:
    """One tree of values that are given by their dotted paths."""
    return reduce(merge, (nest(path, value) for path, value in values.items()), {})


def get(tree: Any, path: str, default: Any = None) -> Any:
    for part in path.split("."):
        key = match_name(part, tree) if isinstance(tree, dict) else None
        if key is None:
            return default
        tree = tree[key]
    return tree


def has(tree: Tree, path: str) -> bool:
    return get(tree, path, ...) is not ...


def without(tree: Tree, *paths: str) -> Tree:
    for path in paths:
        head, _, rest = path.partition(".")
        key = match_name(head, tree)
        if key is not None and not rest:
            tree = {name: value for name, value in tree.items() if name != key}
        elif key is not None and isinstance(tree[key], dict):
            tree = {**tree, key: without(tree[key], rest)}
    return tree


def leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def common(trees: Sequence[Tree]) -> Tree:
    """What all the trees agree on."""
    shared = {}
    for key, value in trees[0].items():
        values = [tree.get(key, ...) for tree in trees]
        if all(isinstance(other, dict) for other in values):
            shared[key] = common(values)
        elif all(other == value for other in values):
            shared[key] = value
    return shared


def difference(tree: Tree, shared: Tree) -> Tree:
    """What `tree` adds to `shared`."""
    return {
        key: difference(value, shared[key]) if isinstance(shared.get(key), dict) else value
        for key, value in tree.items()
        if shared.get(key, ...) != value
    }


def changed_paths(old: Tree, new: Tree) -> list[str]:
    before, after = dict(leaves(old)), dict(leaves(new))
    return [path for path in before | after if before.get(path, ...) != after.get(path, ...)]
