"""Poorer observations, for `env.keep` and `env.observation_noise`: only some of their entries, and noise on those."""

from collections.abc import Callable
from typing import Any

import numpy as np

from environments.contract import MASK_KEY, AnySpace, Box, Discrete, EnvError, MultiDiscrete, Other, as_space
from environments.names import suggest
from environments.spaces.images import Images
from environments.spaces.nesting import Path, as_box, count_of, leaves, name_of, nested, value_at
from environments.spaces.observations import Observations


class Sensors:
    """`space` is what is left of the environment's. A mask of legal actions is always kept, and has no noise."""

    def __init__(self, env: Any, keep: list[int | str] | None, noise: float | None) -> None:
        self.keep, self.noise = keep, noise
        self._own: Any = as_space(env.observation_space)
        self._positions: dict[Path, np.ndarray] = {}  # of each kept part, in a flat observation
        kept = self._own
        if keep and isinstance(kept, dict | tuple):
            kept = _entries(kept, keep)
        elif keep:
            kept = self._of_flat(kept, keep, getattr(env, "observation_keys", {}))
        self.space = nested(kept, self._with_noise)
        if noise and not any(_is_measured(*leaf) for leaf in leaves(kept)):
            raise EnvError("env.observation_noise: is added to a Box, and these observations are all discrete")

    def read(self, obs: Any, normal: Callable[[tuple[int, ...]], Any], xp: Any = np) -> Any:
        """A value of `space`, from one of the environment's. `normal(shape)` gives fresh standard normal draws."""
        flat: Any = xp.asarray(obs).reshape(count_of(self._own)) if self._positions else None

        def value_of(path: Path, leaf: Any) -> Any:
            value = flat[self._positions[path]] if self._positions else value_at(obs, path)
            if not (self.noise and _is_measured(path, leaf)):
                return value
            value = xp.asarray(value) + self.noise * normal(np.shape(value))
            if np.dtype(leaf.dtype).kind != "f":
                value = xp.round(value)
            return xp.clip(value, leaf.low, leaf.high).astype(leaf.dtype)

        return nested(self.space, value_of)

    def _with_noise(self, path: Path, leaf: Any) -> Any:
        """A picture keeps its type and its range. Anything else that is measured becomes any real number."""
        if not (self.noise and _is_measured(path, leaf)):
            return leaf
        for image in Images(Observations(leaf), None).images:
            return Box(image.low, image.high, leaf.shape, Observations(leaf).dtype)
        return Box(-np.inf, np.inf, leaf.shape)

    def _of_flat(self, own: Any, keep: list[int | str], named: dict[str, slice]) -> AnySpace:
        if isinstance(own, Discrete | Other):
            raise EnvError("env.keep: this observation is a single value, with no entries to choose from")
        size, names = count_of(own), [each for each in keep if isinstance(each, str)]
        if names and not named:
            raise EnvError(f"env.keep: this observation has no names; give positions from 0 to {size - 1}")
        if names:
            _refuse_unknown(keep, list(named))
            self._positions = {(name,): np.arange(size)[place] for name, place in named.items() if name in keep}
            return {path[0]: _at(own, positions) for path, positions in self._positions.items()}
        if outside := [each for each in keep if each not in range(size)]:
            raise EnvError(f"env.keep: the observation has no position {outside[0]}; they go from 0 to {size - 1}")
        self._positions = {(): np.array(keep)}
        return _at(own, self._positions[()])


def _entries(own: AnySpace, keep: list[int | str]) -> AnySpace:
    """In the space's own order. A tuple becomes a dict by number, so that its entries keep their names."""
    wanted = [name_of((each,)) if isinstance(own, tuple) and isinstance(each, int) else each for each in keep]
    known = (name_of(path[:depth]) for path, _ in leaves(own) for depth in range(1, len(path) + 1))
    _refuse_unknown(wanted, list(dict.fromkeys(known)))

    def pruned(space: Any, path: Path) -> Any:
        if path and (name_of(path) in wanted or path[-1] == MASK_KEY):
            return space
        inner = space.items() if isinstance(space, dict) else enumerate(space) if isinstance(space, tuple) else ()
        return {key: kept for key, each in inner if (kept := pruned(each, (*path, key)))}

    return pruned(own, ())


def _refuse_unknown(keep: list[int | str], known: list[str]) -> None:
    if unknown := [each for each in keep if each not in known]:
        raise EnvError(f"env.keep: the observation has no entry {unknown[0]!r}; {suggest(unknown[0], known)}")


def _at(leaf: Any, positions: np.ndarray) -> AnySpace:
    box = as_box(leaf)
    low, high = box.low.ravel()[positions], box.high.ravel()[positions]
    if isinstance(leaf, MultiDiscrete):
        return MultiDiscrete((high - low + 1).astype(int), low.astype(int), leaf.dtype)
    return Box(low, high, positions.shape, box.dtype)


def _is_measured(path: Path, leaf: Any) -> bool:
    return isinstance(leaf, Box) and path[-1:] != (MASK_KEY,)
