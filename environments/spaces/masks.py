"""Which actions are legal. A mask with nothing set says nothing, and so rules nothing out."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from environments.contract import MASK_KEY, Box, Discrete, EnvError
from environments.spaces.actions import Actions, Combinations
from environments.spaces.nesting import Misfit, value_at
from environments.spaces.observations import Observations


class Masks:
    """A mask [..., width] has a flag for each value of each whole number in turn; if `joint`, for each combination."""

    def __init__(
        self, actions: Actions, joint: bool, place: slice | None = None, two_valued: bool = True, switches: Any = None
    ) -> None:
        """`place` is where the flat observation holds the mask, if it does; `two_valued`, that it has no 2 there.

        `switches` is the dtype of a mask that the environment gives as one number for each switch.
        """
        self.actions, self.joint, self.place, self._two_valued = actions, joint, place, two_valued
        self.width = math.prod(actions.counts) if joint else sum(actions.counts)
        self.shape = actions.counts if joint else (self.width,)  # in which `find_masks` knows it again
        self.example = np.ones(self.shape, bool) if switches is None else np.ones(len(actions.counts), switches)
        counts = np.array(actions.counts)
        # [numbers, their most values]: where each value's flag lies. A shorter row repeats its last.
        self._values = np.minimum(np.arange(counts.max())[None], counts[:, None] - 1)
        self._flags = self._values + (np.cumsum(counts) - counts)[:, None]
        if joint and isinstance(actions.space, Box):
            raise EnvError(
                "env: a mask of every combination needs an agent for discrete actions; "
                "for this one, give a flag for each value of each number in turn"
            )

    def read(self, given: Any, xp: Any = np, leading: tuple[int, ...] = ()) -> Any:
        """[*leading, width], from a mask as the environment gives it."""
        rows, counts = _rows(given, self.actions, xp, leading), self.actions.counts
        if rows.shape[1] == len(counts) != self.width and set(counts) == {2}:
            # One number for each switch. Gymnasium's 0 and 1 force it, and 2 leaves it free; True lets it be set.
            may_be_off = xp.ones_like(rows) if rows.dtype == bool else rows != 1
            rows = xp.stack([may_be_off, rows != 0], axis=2).reshape(len(rows), -1)
            rows = self._combined(rows) if self.joint else rows
        if rows.shape[1] != self.width:
            raise Misfit(f"with {rows.shape[1]} flags, where {self.width} are needed")
        return (rows > 0.5).reshape(*leading, self.width)

    def in_observations(self, flat: Any) -> Any:
        """[..., width], from flat observations [..., O]. Imagined ones may hold fractions."""
        values = flat[..., self.place]
        return self.read(
            values > 0.5 if self._two_valued else values.round(), flat.__array_namespace__(), flat.shape[:-1]
        )

    def of_agent(self, mask: Any) -> Any:
        """[..., n], for each action of an agent that chooses from a list; for any other, None."""
        if not isinstance(self.actions.space, Discrete):
            return None
        if self.joint or not isinstance(self.actions.space, Combinations):
            return mask
        return self._combined(mask.reshape(-1, self.width)).reshape(*mask.shape[:-1], -1)

    def enforced(self, action: Any, mask: Any) -> Any:
        """The agent's actions, with each illegal index made the first legal one, and each such number the nearest."""
        if isinstance(self.actions.space, Discrete):
            return first_legal(action, self.of_agent(mask))
        xp, whole = action.__array_namespace__(), self.actions.whole
        rows, legal = action.reshape(-1, whole.size), or_all(mask.reshape(-1, self.width)[:, self._flags])
        values = (self._values + self.actions.low[whole, None]).astype(np.float32)
        nearest = xp.where(legal, abs(rows[:, np.flatnonzero(whole), None] - values[None]), np.inf).argmin(axis=2)
        chosen = (nearest + values[None, :, 0]).astype(np.float32)[:, np.maximum(np.cumsum(whole) - 1, 0)]
        return xp.where(whole[None], chosen, rows).reshape(action.shape)

    def _combined(self, rows: Any) -> Any:
        """[B, combinations], from a flag for each value of each number."""
        counts = self.actions.counts
        choices = np.indices(counts).reshape(len(counts), -1).T
        legal = or_all(rows[:, self._flags])[:, np.arange(len(counts))[None], choices].all(axis=2)
        return legal & rows.any(axis=1, keepdims=True)


def find_masks(actions: Actions, observations: Observations, example: Any) -> Masks | None:
    """Those in the observation, or else those like an `example` that came another way. Raises `Misfit`."""
    entry, counts = observations.entries.get(MASK_KEY), actions.counts
    if not counts or (entry is None and example is None):
        return None
    example = np.zeros(entry.shape) if entry else example
    flags = _rows(example, actions, np, ())
    size, by_combination = flags.size, getattr(example, "shape", None) == counts
    switches = len(counts) if set(counts) == {2} else None
    joint = len(counts) > 1 and size == actions.combinations and (by_combination or size != sum(counts))
    if not joint and size not in (sum(counts), switches):
        raise Misfit(f"with {size} flags, where its actions need {sum(counts)}")
    two_valued = not entry or observations.bounds[1][entry.place].max() < 2
    return Masks(actions, joint, entry.place if entry else None, two_valued, flags.dtype if size == switches else None)


def or_all(mask: Any) -> Any:
    """[..., n], with every flag set where none was."""
    return mask | ~mask.any(axis=-1, keepdims=True)


def is_legal(index: Any, mask: Any) -> Any:
    """[...], for indices [...] and masks [..., n]."""
    return mask.__array_namespace__().take_along_axis(or_all(mask), index[..., None], axis=-1)[..., 0]


def first_legal(index: Any, mask: Any) -> Any:
    """Indices [...], with each one that masks [..., n] rule out made the first that they allow."""
    if mask is None:
        return index
    return mask.__array_namespace__().where(is_legal(index, mask), index, mask.argmax(axis=-1).astype(index.dtype))


def _rows(given: Any, actions: Actions, xp: Any, leading: tuple[int, ...]) -> Any:
    """[B, flags]. Gymnasium nests a mask as its space is nested, with a tuple for a `MultiDiscrete`."""
    if isinstance(given, Mapping):
        given = tuple(value_at(given, part.path) for part in actions.parts if actions.whole[part.place].all())
    in_pieces = isinstance(given, tuple) or (isinstance(given, list) and not leading)
    if in_pieces and len(given) and not np.isscalar(given[0]):
        return xp.concatenate([_rows(x, actions, xp, leading) for x in given if x is not None], axis=1)
    rows = xp.asarray(given)
    if rows.dtype.kind not in "biuf" or rows.size % math.prod(leading):
        raise Misfit(f"that is {rows.dtype} of shape {rows.shape}, where flags are needed")
    if xp is np and not np.isfinite(rows).all():
        raise Misfit("that is not finite")
    return rows.reshape(math.prod(leading), -1)
