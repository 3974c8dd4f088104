"""The ways in which a contract grows while the plug-ins written for its released form keep working."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

import jax

T = TypeVar("T")


def offering(method: Callable[..., T], **newer: Any) -> Callable[..., T]:
    """`method`, given those of the newer arguments that its signature names."""
    named = inspect.signature(method).parameters
    return partial(method, **{name: value for name, value in newer.items() if name in named})


def link_names(cls: type, released: str, current: str) -> None:
    """Make both names mean one method: the one that is defined last, under either name."""
    defined = next(vars(base) for base in cls.__mro__ if released in vars(base) or current in vars(base))
    for name, other in ((released, current), (current, released)):
        if name not in defined:
            setattr(cls, name, defined[other])


class Widened:
    """Gives a named tuple further fields. They go by name only, so it still unpacks as it did."""

    _fields: Any
    _further: ClassVar[tuple[str, ...]]  # each is an attribute of the class, which holds its default

    def __init_subclass__(cls) -> None:
        names = (*cls._fields, *cls._further)
        jax.tree_util.register_pytree_with_keys(
            cls,
            lambda self: ([(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None),
            lambda _, values: cls(**dict(zip(names, values, strict=True))),
        )

    def __new__(cls, *values: Any, **named: Any) -> Self:
        further = {name: named.pop(name) for name in cls._further if name in named}
        self = super().__new__(cls, *values, **named)
        vars(self).update(further)
        return self

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**{name: getattr(self, name) for name in (*self._fields, *self._further)} | changes)
