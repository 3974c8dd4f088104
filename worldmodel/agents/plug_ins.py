"""Users' own functions, named in a config as `module:name` or given as objects."""

from collections.abc import Callable
from typing import Any

from jax import Array

from environments import EnvError
from environments.names import import_object
from worldmodel.config.options.plug_ins import OBJECT_PREFIX
from worldmodel.errors import InputError
from worldmodel.expectations import expect, floats


def scalar_function(option: str, chosen: Any, *shapes: tuple[int, ...]) -> Callable[..., Array]:
    """The function, once it has been seen to give one number for float arrays of these shapes."""
    if isinstance(chosen, str) and chosen.startswith(OBJECT_PREFIX):
        raise InputError(f"{option}: was a Python object; pass it again, or name it as module:name")
    try:
        function = import_object(chosen) if isinstance(chosen, str) else chosen
    except EnvError as error:
        raise InputError(f"{option}: {error}") from error
    inputs = " and ".join(str(list(shape)) for shape in shapes)
    arguments = tuple(floats(*shape) for shape in shapes)
    expect(f"{option}: a JAX function of {inputs}", function, arguments, floats(), "one float")
    return function
