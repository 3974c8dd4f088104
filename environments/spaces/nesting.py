"""Walking through dicts and tuples of spaces, and through their values."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from environments.contract import AnySpace, Box, Discrete, Leaf, MultiBinary, MultiDiscrete, Other

Path = tuple[Any, ...]


class Misfit(ValueError):
    """A value is unlike its space. The text goes on from words such as "an observation"."""


class Part(NamedTuple):
    """A leaf of a space, and where it lies in a flat vector."""

    path: Path
    space: Leaf
    place: slice

    @property
    def size(self) -> int:
        return self.place.stop - self.place.start


def leaves(space: AnySpace, path: Path = ()) -> Iterator[tuple[Path, Leaf]]:
    if not isinstance(space, dict | tuple):
        yield path, space
        return
    for key, inner in space.items() if isinstance(space, dict) else enumerate(space):
        yield from leaves(inner, (*path, key))


def side_by_side(found: Iterable[tuple[Path, Leaf]], size_of: Callable[[Any], int]) -> list[Part]:
    parts, end = [], 0
    for path, leaf in found:
        parts.append(Part(path, leaf, slice(end, end := end + size_of(leaf))))
    return parts


def nested(space: AnySpace, value_of: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A value of the space, from a function of each leaf."""
    if isinstance(space, dict):
        return {key: nested(inner, value_of, (*path, key)) for key, inner in space.items()}
    if isinstance(space, tuple):
        return tuple(nested(inner, value_of, (*path, key)) for key, inner in enumerate(space))
    return value_of(path, space)


def name_of(path: Path) -> str:
    """`arm.angle`; a tuple's entries are numbered, as in `observation.0`."""
    return ".".join(map(str, path if path and not isinstance(path[0], int) else ("observation", *path)))


def value_at(value: Any, path: Path) -> Any:
    """gymnax lets an object's attributes stand for a dict's entries."""
    for depth, key in enumerate(path):
        try:
            value = value[key] if isinstance(value, Mapping) or not isinstance(key, str) else getattr(value, key)
        except (LookupError, AttributeError, TypeError):
            raise Misfit(f"with no entry {name_of(path[: depth + 1])}, which its space has") from None
    return value


def as_box(leaf: Leaf) -> Box:
    """The numbers that a value consists of, with bounds of their shape."""
    if isinstance(leaf, Discrete):
        leaf = MultiDiscrete(leaf.n, leaf.start)
    if isinstance(leaf, MultiDiscrete):
        leaf = Box(leaf.start, np.add(leaf.start, leaf.nvec) - 1, np.shape(leaf.nvec), leaf.dtype)
    if isinstance(leaf, MultiBinary):
        leaf = Box(0, 1, tuple(np.atleast_1d(leaf.n).tolist()), "int8")
    assert not isinstance(leaf, Other)
    low, high = (_spread(bound, leaf.shape) for bound in (leaf.low, leaf.high))
    return Box(low, high, leaf.shape, np.dtype(leaf.dtype))


def shape_of(leaf: Leaf) -> tuple[int, ...]:
    return leaf.shape if isinstance(leaf, Box) else as_box(leaf).shape


def count_of(leaf: Leaf) -> int:
    """How many numbers a value has."""
    return math.prod(shape_of(leaf))


def _spread(bound: Any, shape: tuple[int, ...]) -> np.ndarray:
    bound = np.asarray(bound, np.float64)
    return bound.reshape(shape) if bound.size == math.prod(shape) else np.broadcast_to(bound, shape)
