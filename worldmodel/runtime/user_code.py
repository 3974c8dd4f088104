"""Users' code: trying it on shapes, so that a broken contract gets a sentence; and noticing that it was edited."""

import ast
import inspect
import sys
import textwrap
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from environments import EnvError
from environments.names import USERS_ENVIRONMENTS, import_object, raised
from worldmodel.config import trees
from worldmodel.config.options.plug_ins import OBJECT_PREFIX, is_users, shown_name
from worldmodel.config.options.schema import Config
from worldmodel.errors import InputError

ANY = object()  # in an expected result: whatever the plug-in likes
METRICS = object()  # a dict of scalars


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


@contextmanager
def blaming(promise: str) -> Iterator[None]:
    """Whatever is raised becomes the end of the sentence `promise`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{promise}, but it raised {raised(error)}") from error


def expect(who: str, function: Callable[..., Any], arguments: tuple[Any, ...], wanted: Any, meaning: str) -> Any:
    """The shapes of `function(*arguments)`, if they are those of `wanted`, which `meaning` puts in words."""
    promise = f"{who} must give {meaning}"
    with blaming(promise):
        result = jax.eval_shape(lambda *arguments: function(*arguments), *arguments)
    if not _fits(result, wanted):
        raise InputError(f"{promise}, here {shapes_in_words(wanted)}, but it gave {shapes_in_words(result)}")
    return result


def shapes_in_words(tree: Any) -> str:
    if tree is ANY or tree is METRICS:
        return "anything" if tree is ANY else "{name: float32[], ...}"
    if hasattr(tree, "shape") and hasattr(tree, "dtype"):
        return f"{tree.dtype}{list(tree.shape)}"
    if isinstance(tree, dict):
        text = "{" + ", ".join(f"{name}: {shapes_in_words(part)}" for name, part in tree.items()) + "}"
    elif isinstance(tree, tuple | list):
        text = f"({', '.join(map(shapes_in_words, tree))})"
    else:
        text = f"{type(tree).__name__}({', '.join(map(shapes_in_words, jax.tree.leaves(tree)))})"
    return "None" if tree is None else text if len(text) < 200 else text[:197] + "..."


def _fits(found: Any, wanted: Any) -> bool:
    if wanted is ANY:
        return True
    if wanted is METRICS:
        return isinstance(found, dict) and all(getattr(x, "shape", None) == () for x in found.values())
    if type(wanted) is tuple and isinstance(found, tuple):
        return len(found) == len(wanted) and all(map(_fits, found, wanted))
    structure: Any = jax.tree.structure(wanted)
    if structure != jax.tree.structure(found):
        return False
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True)
    return all((x.shape, x.dtype) == (y.shape, y.dtype) for x, y in pairs)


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


def code_checksums(configs: Iterable[Config]) -> dict[str, int]:
    """A checksum of each piece of user's code, without comments and layout, if its source can be found."""
    values = (value for config in configs for _, value in trees.leaves(config.as_dict()))
    named = {shown_name(value): value for value in values if is_users(value)}
    return {name: zlib.crc32(source.encode()) for name, value in named.items() if (source := _source_of(value))}


def edited_code(stored_meta: dict[str, Any], checksums: dict[str, int]) -> list[str]:
    before = stored_meta.get("code", {})
    return [name for name, checksum in checksums.items() if before.get(name, checksum) != checksum]


def _source_of(value: Any) -> str | None:
    """All of a named module; but only the class or function of an object, as its script may also hold the config."""
    code: Any
    if isinstance(value, str):
        module = value.partition(":")[0].rpartition("/")[2]
        code = sys.modules.get(USERS_ENVIRONMENTS if module == "environments" else module)
    else:
        code = getattr(value, "func", value)  # of a partial
        code = code if inspect.isclass(code) or inspect.isfunction(code) else type(code)
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
    except (OSError, TypeError, SyntaxError):
        return None
