"""Between an environment's actions and an agent's, which are one index from 0, or one array of reals.

Whole numbers can be either. *Listed*, each combination of them has an index. *Rounded*, each is a real
that counts as the nearest whole number.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from environments.contract import AnySpace, Box, BoxWithSwitches, Discrete, EnvError, Other, Space
from environments.spaces.nesting import Path, as_box, count_of, leaves, name_of, nested, side_by_side

FEW_COMBINATIONS = 128  # which are listed, unless the agent needs reals
FEW_AMOUNTS = 16  # the same for an integer box, whose values are amounts, and so learned better as reals
MOST_COMBINATIONS = 4096
LARGEST_WHOLE = 2**22  # float32 still tells its halves apart


@dataclass(frozen=True)
class Combinations(Discrete):
    """The indices of all combinations of several choices. The last choice varies fastest."""

    counts: tuple[int, ...] = ()

    def choices(self, index: Any) -> Any:
        """[...] to [..., len(counts)], each counted from 0."""
        choices = index.reshape(-1, 1) // _strides(self.counts)[None] % np.array([self.counts], np.int32)
        return choices.reshape(*index.shape, len(self.counts))


def _strides(counts: tuple[int, ...]) -> np.ndarray:
    """How far one step of each choice moves the index of a combination."""
    return math.prod(counts) // np.cumprod(counts, dtype=np.int32)


class Actions:
    """`space` is the agent's. An action's *numbers* are in the environment's units, as one array of `shape`."""

    def __init__(self, own: AnySpace, discrete: bool | None = None) -> None:
        """`discrete` is what the agent needs, if it cares."""
        self.own = own
        for path, leaf in leaves(own):
            if isinstance(leaf, Other):
                raise EnvError(
                    "env: actions must be Discrete, MultiDiscrete, MultiBinary or Box, or a dict or tuple of those, "
                    f"but {name_of(path) if path else 'their space'} is of type {type(leaf.own).__name__}"
                )
        self.parts = side_by_side(leaves(own), count_of)
        self._boxes = {part.path: as_box(part.space) for part in self.parts}
        boxes = self._boxes.values()
        self.low, self.high = (
            np.concatenate([[], *(getattr(x, end).ravel() for x in boxes)]) for end in ("low", "high")
        )
        self.whole = np.repeat([box.dtype.kind in "biu" for box in boxes], [part.size for part in self.parts])
        self.switches = np.array(own.switches) if isinstance(own, BoxWithSwitches) else np.zeros_like(self.whole)
        self._check_bounds()
        self.shape = self._boxes[()].shape if () in self._boxes else self.low.shape
        self.counts = tuple((self.high - self.low + 1)[self.whole].astype(int).tolist())  # of each whole number
        self.space = self._listed() if self._lists(discrete) else self._rounded()

    @property
    def combinations(self) -> float:
        return math.prod(self.counts) if self.whole.all() else math.inf

    @property
    def are_few(self) -> bool:
        """Whether they are best learned as a list."""
        few = FEW_AMOUNTS if isinstance(self.own, Box) else FEW_COMBINATIONS
        return isinstance(self.own, Discrete) or self.combinations <= few

    @property
    def are_plain(self) -> bool:
        """Whether the agent's actions are the environment's."""
        if isinstance(self.own, Discrete):
            return not self.own.start
        return isinstance(self.own, Box) and not (self.counts or self.switches.any())

    def suit(self, discrete: bool | None) -> bool:
        """Whether they are what an agent with that need would get. Only whole numbers can be either kind."""
        return discrete is None or self._lists(discrete) == isinstance(self.space, Discrete)

    @cached_property
    def resting(self) -> np.ndarray:
        """The agent's last action at an episode's start: 0, or the nearest to it that its space allows."""
        if isinstance(space := self.space, Discrete):
            return np.zeros((), np.int32)
        return np.clip(np.zeros(space.shape), np.asarray(space.low), np.asarray(space.high)).astype(np.float32)

    def numbers(self, action: Any) -> Any:
        """[..., *shape] for the agent's actions [...]: int32 if all are whole, and else float32."""
        if self.are_plain:
            return action
        low, high, xp = self.low[None], self.high[None], action.__array_namespace__()
        if isinstance(self.space, Discrete):
            leading = action.shape
            choices = self.space.choices(action) if isinstance(self.space, Combinations) else action
            rows = choices.reshape(-1, low.size) + low.astype(np.int32)
        else:
            leading, rows = action.shape[: action.ndim - len(self.shape)], action.reshape(-1, low.size)
            rows = xp.clip(xp.where((self.whole | self.switches)[None], xp.round(rows), rows), low, high)
        return rows.astype(np.int32 if self.whole.all() else np.float32).reshape(leading + self.shape)

    def switched(self, action: Any) -> Any:
        """The agent's actions [...], with each switch as it would really be set."""
        return self.numbers(action) if self.switches.any() else action

    def from_numbers(self, numbers: Any) -> Any:
        """The agent's actions [N, ...], for numbers [N, *shape] that are within the bounds."""
        if isinstance(self.space, Box):
            return numbers.astype(np.float32, copy=False)
        choices = numbers.reshape(len(numbers), -1).astype(np.int32) - self.low[None].astype(np.int32)
        return (choices * _strides(self.counts)[None]).sum(axis=1).astype(np.int32)

    def are_outside(self, numbers: np.ndarray, slack: float = 0.0) -> np.ndarray:
        """[N, entries] for numbers [N, *shape]. Reals may be beyond their bounds by `slack` times their range."""
        rows, low, high = numbers.reshape(len(numbers), -1), self.low.astype(np.float32), self.high.astype(np.float32)
        margin = np.where(self.whole, 0, slack * (high - low))
        return ~((low - margin <= rows) & (rows <= high + margin)) | (self.whole & (rows % 1 != 0))

    def to_env(self, action: Any) -> Any:
        """As the environment takes it, with any leading axes. NumPy's arrays get the dtypes of the space."""
        numbers = self.numbers(action)
        in_numpy = isinstance(numbers, np.ndarray | np.generic)
        if self.are_plain and not in_numpy:
            return numbers
        leading, places = numbers.shape[: numbers.ndim - len(self.shape)], {x.path: x.place for x in self.parts}

        def value_of(path: Path, leaf: Any) -> Any:
            box, whole = self._boxes[path], self.whole[places[path]].all()
            value = numbers.reshape(*leading, -1)[..., places[path]].reshape(leading + box.shape)
            if not in_numpy:
                return value.astype((bool if box.dtype == bool else np.int32) if whole else np.float32)
            # A bound that float32 rounds outwards would put the action just outside a space of float64.
            value = np.asarray(np.clip(value, box.low, box.high), box.dtype)
            return value[()] if isinstance(leaf, Discrete) else value

        return nested(self.own, value_of)

    def in_words(self) -> str:
        if isinstance(self.own, Discrete):
            return f"{self.own.n} discrete" + f", from {self.own.start}" * bool(self.own.start)
        kind = "whole numbers" if self.whole.all() else "whole and real numbers" if self.counts else "continuous"
        words = f"{kind} {list(self.shape)}, from {self.low.min():g} to {self.high.max():g}"
        return words + f"; {self.combinations:,.0f} combinations" * (self.combinations < 1e9)

    def _check_bounds(self) -> None:
        if not self.low.size or (self.whole & (self.high < self.low)).any():
            raise EnvError("env: the action space is empty")
        with np.errstate(over="ignore", invalid="ignore"):
            bounded = np.isfinite((self.high - self.low).astype(np.float32))
        bounded &= ~self.whole | (np.maximum(-self.low, self.high) <= LARGEST_WHOLE)
        if not bounded.all():
            first = np.argmin(bounded)
            needs = "continuous actions need finite bounds"
            needs = f"whole actions need bounds within ±{LARGEST_WHOLE:,}" if self.whole[first] else needs
            raise EnvError(
                f"env: {needs}, but these go from {self.low[first]:g} to {self.high[first]:g}; "
                f"set action_space to the range that the task really uses, such as Box(-1, 1, {self.low.shape})"
            )

    def _lists(self, discrete: bool | None) -> bool:
        if isinstance(self.own, Discrete) or not self.whole.all():
            return isinstance(self.own, Discrete)
        if discrete and self.combinations > MOST_COMBINATIONS:
            raise EnvError(
                f"env: its actions have more than {MOST_COMBINATIONS:,} combinations, too many for an agent that "
                "weighs each; use one for continuous actions, such as sac, whose choices are then rounded"
            )
        return self.are_few and not isinstance(self.own, Box) if discrete is None else discrete

    def _listed(self) -> Space:
        return Combinations(math.prod(self.counts), 0, self.counts) if self.counts[1:] else Discrete(self.counts[0])

    def _rounded(self) -> Space:
        if isinstance(self.own, Box) and self.are_plain:
            return Box(self.own.low, self.own.high, self.shape)
        half = 0.5 * self.whole  # so that every whole number has the same share of the range
        low, high = (x.astype(np.float32).reshape(self.shape) for x in (self.low - half, self.high + half))
        return Box(low, high, self.shape)
