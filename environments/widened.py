"""Named tuples that gain fields, while programs that unpack them keep working."""

import sys
from typing import Any, ClassVar, Self

_registered: set[type] = set()


class Widened:
    """Gives a named tuple further fields. They go by name only, so it still unpacks as it did."""

    _fields: Any
    _further: ClassVar[tuple[str, ...]]  # each is an attribute of the class, which holds its default

    def __new__(cls, *values: Any, **named: Any) -> Self:
        if "jax" in sys.modules:  # not at import, so that reading a config needs no JAX
            _register(cls)
        further = {name: named.pop(name) for name in cls._further if name in named}
        self = super().__new__(cls, *values, **named)
        vars(self).update(further)
        return self

    def __init_subclass__(cls) -> None:
        if "jax" in sys.modules:  # a stored program may name it before any is made
            _register(cls)

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**{name: getattr(self, name) for name in (*self._fields, *self._further)} | changes)


def _register(cls: Any) -> None:
    if cls in _registered:
        return
    _registered.add(cls)
    trees, names = sys.modules["jax"].tree_util, (*cls._fields, *cls._further)
    trees.register_pytree_with_keys(
        cls,
        lambda self: ([(trees.GetAttrKey(name), getattr(self, name)) for name in names], None),
        lambda _, values: cls(**dict(zip(names, values, strict=True))),
    )
