"""The ways in which a contract grows while the plug-ins written for its released form keep working."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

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
