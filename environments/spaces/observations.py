"""From an environment's observations to one array.

A box keeps its shape. Anything else becomes a flat vector, in its space's order, with discrete parts one-hot.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from environments.contract import GOAL_KEYS, AnySpace, Box, Discrete, EnvError, Flattened, Leaf, MultiDiscrete, Other
from environments.spaces.nesting import (
    Misfit,
    Part,
    as_box,
    count_of,
    leaves,
    name_of,
    shape_of,
    side_by_side,
    value_at,
)


class Entry(NamedTuple):
    """A named piece of the observation."""

    place: slice  # in the flat observation
    shape: tuple[int, ...]


class Observations:
    def __init__(self, space: AnySpace, dtype: Any = None) -> None:
        """`dtype` is that of the agent's observations, where it does not follow from the space."""
        space = Flattened(space.own) if isinstance(space, Other) else space  # there is nothing else to read
        self.has_goals, self.space = has_goals(space), in_agents_order(space)
        parts = side_by_side(leaves(self.space), _width)
        self.parts = [part for part in parts if part.size]
        self.left_out = {name_of(x.path): x.space.own for x in parts if isinstance(x.space, Other) and not x.size}
        if not self.parts:
            kind = type(space.own).__name__ if isinstance(space, Other) else "this one"
            raise EnvError(f"env: observations need numbers of a fixed size, and a space such as {kind} has none")
        self.size = self.parts[-1].place.stop
        self.shape = space.shape if isinstance(space, Box) else (self.size,)
        own = np.dtype(space.dtype if isinstance(space, Box) else bool if isinstance(space, Discrete) else np.float32)
        self.dtype = np.dtype(dtype or (own if own in (bool, np.uint8) else np.float32))

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """Each group, as a vector, and then what is in it. A space that is no dict or tuple has none."""
        found: dict[str, Entry] = {}
        for part in self.parts:
            for name in (name_of(part.path[:depth]) for depth in range(1, len(part.path) + 1)):
                start = found[name].place.start if name in found else part.place.start
                found[name] = Entry(slice(start, part.place.stop), (part.place.stop - start,))
            if part.path and not isinstance(part.space, Discrete | MultiDiscrete | Other):
                found[name_of(part.path)] = Entry(part.place, shape_of(part.space))
        return found

    @property
    def one_hot_places(self) -> list[slice]:
        """The parts of the flat observation that each stand for one discrete value."""
        places: list[slice] = []
        for part in filter(lambda part: isinstance(part.space, Discrete | MultiDiscrete), self.parts):
            ends = (part.place.start + np.cumsum([0, *_counts(part.space)])).tolist()
            places += map(slice, ends, ends[1:])
        return places

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest that the space declares for each number of the flat observation."""
        low, high = np.zeros(self.size), np.ones(self.size)
        for part in filter(lambda part: isinstance(part.space, Box | Other), self.parts):
            box = as_box(part.space) if isinstance(part.space, Box) else Box(-np.inf, np.inf, ())
            low[part.place], high[part.place] = np.ravel(box.low), np.ravel(box.high)
        return low, high

    @cached_property
    def whole(self) -> np.ndarray:
        """Which numbers of the flat observation belong to a box of integers, such as a grid of symbols."""
        kinds = [isinstance(x.space, Box) and np.dtype(x.space.dtype).kind in "iu" for x in self.parts]
        return np.repeat(kinds, [part.size for part in self.parts])

    def encode(self, value: Any, xp: Any = np, leading: tuple[int, ...] = ()) -> Any:
        """[*leading, *shape], for a value whose every leaf has those leading axes. A box keeps its own dtype."""
        if isinstance(self.space, Box):
            array = _array(value, xp, "")
            if array.shape[len(leading) :] != self.shape:
                raise Misfit(f"of shape {array.shape[len(leading) :]}, but its space has {self.shape}")
            return array
        rows = math.prod(leading)
        pieces = [_encoded(part, value_at(value, part.path), xp, rows).astype(self.dtype) for part in self.parts]
        return xp.concatenate(pieces, axis=1).reshape(*leading, self.size)

    def leading_axes(self, value: Any) -> tuple[int, ...]:
        """Those of a value that may be a batch."""
        part = self.parts[0]
        shape = () if isinstance(part.space, Other) else np.shape(value_at(value, part.path))
        single = not shape or (math.prod(shape) == count_of(part.space) and len(shape) <= len(shape_of(part.space)))
        return () if single else shape[:1]

    def from_numbers(self, values: np.ndarray) -> np.ndarray | None:
        """[N, size], if rows [N, ...] hold each discrete part as its number, where we hold it one-hot."""
        if not self.one_hot_places or any(isinstance(part.space, Other) for part in self.parts):
            return None
        plain, rows = side_by_side((part[:2] for part in self.parts), count_of), values.reshape(len(values), -1)
        if rows.shape[1] != plain[-1].place.stop or rows.shape[1] == self.size:
            return None
        pieces = [
            _encoded(part, rows[:, own.place], np, len(rows)) for part, own in zip(self.parts, plain, strict=True)
        ]
        return np.concatenate(pieces, axis=1, dtype=self.dtype, casting="unsafe")


def in_agents_order(space: Any) -> AnySpace:
    """A goal task's observation must end in its goal. Any other keeps its own order."""
    return {key: space[key] for key in GOAL_KEYS} if has_goals(space) else space


def has_goals(space: AnySpace) -> bool:
    return isinstance(space, dict) and set(space) == set(GOAL_KEYS) and all(isinstance(x, Box) for x in space.values())


def labels_of(observations: Observations, entries: dict[str, Entry], size: int) -> list[str]:
    """A name for each number of a flat observation, or of a stack of them, whose newest has the `entries`."""
    labels = np.array([f"observation[{index}]" for index in range(size)], object)
    for name, entry in entries.items():
        indices = [list(index) for index in np.ndindex(entry.shape)]
        labels[entry.place] = [f"{name}{index}" for index in indices] if indices[1:] else name
    newest = labels[size - observations.size :]
    for path, leaf, place in observations.parts:
        if isinstance(leaf, Discrete):
            newest[place] = [f"{name_of(path)} = {leaf.start + index}" for index in range(leaf.n)]
    ages = range(size // observations.size - 1, 0, -1) if entries else ()
    return [*(f"{label}, {age} before" for age in ages for label in newest), *newest] if ages else labels.tolist()


def _counts(leaf: Any) -> np.ndarray:
    return np.ravel(leaf.n if isinstance(leaf, Discrete) else leaf.nvec)


def _width(leaf: Leaf) -> int:
    if isinstance(leaf, Discrete | MultiDiscrete):
        return int(_counts(leaf).sum())
    if not isinstance(leaf, Other):
        return count_of(leaf)
    if not hasattr(type(leaf.own), "is_np_flattenable"):
        return 0
    from gymnasium import spaces

    try:
        usable = leaf.own.is_np_flattenable and (isinstance(leaf, Flattened) or not isinstance(leaf.own, spaces.Text))
        return int(spaces.flatdim(leaf.own)) if usable else 0
    except NotImplementedError:  # a space of the user's own
        return 0


def _array(value: Any, xp: Any, whose: str) -> Any:
    try:
        array = xp.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind in "OUS":
        raise Misfit(f"{whose or 'that '}is a {type(value).__name__}, where its space has numbers")
    return array


def _encoded(part: Part, value: Any, xp: Any, rows: int) -> Any:
    """[rows, the part's size]."""
    leaf, whose = part.space, f"whose {name_of(part.path)} " if part.path else "that "
    if isinstance(leaf, Other):
        from gymnasium import spaces

        return np.asarray(spaces.flatten(leaf.own, value)).reshape(rows, -1)
    array, is_discrete = _array(value, xp, whose), isinstance(leaf, Discrete | MultiDiscrete)
    if array.size != rows * (len(_counts(leaf)) if is_discrete else part.size):
        raise Misfit(f"{whose}has shape {array.shape}, but its space has {shape_of(leaf)}")
    array = array.reshape(rows, -1)
    if not isinstance(leaf, Discrete | MultiDiscrete):
        return array
    counts = _counts(leaf)
    owner = np.repeat(np.arange(len(counts)), counts)
    values = np.arange(part.size) + (np.ravel(leaf.start) + counts - np.cumsum(counts))[owner]
    one_hot = array[:, owner] == values[None]
    if xp is np and (wrong := one_hot.sum(axis=1) != len(counts)).any():
        box = as_box(leaf)
        low, high = (np.squeeze(bound).astype(int) for bound in (box.low, box.high))
        raise Misfit(f"{whose}is {array[wrong][0].squeeze()}, but its space goes from {low} to {high}")
    return one_hot
