"""Users' own functions, named in a config as `module:name` or given as objects."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from environments import EnvError
from environments.names import import_object
from worldmodel.config.layers import OBJECT_PREFIX
from worldmodel.errors import InputError


def scalar_function(option: str, chosen: Any, *shapes: tuple[int, ...]) -> Callable[..., Array]:
    """The function, once it has been seen to give one number for float arrays of these shapes."""
    if isinstance(chosen, str) and chosen.startswith(OBJECT_PREFIX):
        raise InputError(f"{option}: was a Python object; pass it again, or name it as module:name")
    try:
        function = import_object(chosen) if isinstance(chosen, str) else chosen
    except EnvError as error:
        raise InputError(f"{option}: {error}") from error
    expected = f"{option}: must be a JAX function from {' and '.join(str(list(shape)) for shape in shapes)} to a float"
    try:
        result = jax.eval_shape(function, *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    except Exception as error:
        raise InputError(
            f"{expected}, but it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        ) from error
    if getattr(result, "shape", None) != () or not jnp.issubdtype(result.dtype, jnp.floating):
        found = f"{result.dtype}{list(result.shape)}" if hasattr(result, "shape") else f"a {type(result).__name__}"
        raise InputError(f"{expected}, but it gave {found}")
    return function
