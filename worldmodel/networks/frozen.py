"""Parts of an agent's parameters, named by dotted paths such as `model.encoder`."""

from collections.abc import Callable, Iterable
from typing import Any

import jax

from worldmodel.maths.pytrees import Params


class Frozen:
    """The pieces of one part that training must leave as they are."""

    def __init__(self, part: str, paths: Iterable[str]) -> None:
        self._paths = [path.split(".")[1:] for path in paths if path.split(".")[0] == part]

    def without_gradient(self, params: Params) -> Params:
        return self.restored(params, params, jax.lax.stop_gradient)

    def restored(self, new: Params, old: Params, change: Callable[[Any], Any] = lambda x: x) -> Params:
        """`new`, with the frozen pieces of `old`. A zero gradient is not enough, as weights also decay."""

        def restore(new: Params, old: Params, path: list[str]) -> Params:
            if not path:
                return change(old)
            return new | {name: restore(new[name], old[name], path[1:]) for name in new if name.lower() == path[0]}

        for path in self._paths:
            new = restore(new, old, path)
        return new
