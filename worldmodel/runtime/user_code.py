"""Noticing that a user's environment or plug-in was edited after a run began."""

import ast
import inspect
import sys
import textwrap
import zlib
from collections.abc import Iterable
from typing import Any

from environments.names import USERS_ENVIRONMENTS
from worldmodel.config import trees
from worldmodel.config.options.plug_ins import is_users, shown_name
from worldmodel.config.options.schema import Config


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
