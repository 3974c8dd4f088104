"""The options that we add to any environment, under names that the environment may use itself."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from environments.contract import EnvError, Environment
from environments.names import import_object, match_name
from environments.options import Option, check_options
from environments.registry import make

OURS = {
    "frame_stack": Option(Annotated[int, Field(ge=1, le=1024)], None),
    "pixels": Option(Annotated[int, Field(ge=8, le=512)], None),
    "workers": Option(Annotated[int, Field(ge=1, le=1024)], None),
}


class Wrap(NamedTuple):
    frame_stack: int | None = None  # None: as the environment says, or else 1
    workers: int | None = None  # None: Python environments are stepped in this process
    discrete: bool | None = None  # whether the agent needs a list of actions, or reals, if it cares


def make_and_wrap(source: Any, options: Mapping[str, Any], time_limit: int | None) -> tuple[Environment, Wrap]:
    """An option of ours is offered to the environment first, unless it is given under `wrap`."""
    options, ours = dict(options), {}
    if isinstance(options.get(key := match_name("wrap", options) or ""), dict):
        ours = _checked(options.pop(key), "env.wrap.")
    while True:
        try:
            env: Any = make(source, options, time_limit)
            break
        except EnvError as error:
            refused = {key: options.pop(key) for key in list(options) if key in error.unknown and match_name(key, OURS)}
            if not refused:
                raise
        if twice := set(ours) & set(found := _checked(refused, "env.")):
            raise EnvError(f"env.{min(twice)}: given under env.wrap too; give only one")
        ours |= found
    if size := ours.pop("pixels", None):
        pixels = import_object("environments.pixels:Pixels")  # late, as it imports JAX
        env = env.as_pixels(size) if hasattr(env, "as_pixels") else pixels(env, size)
    return env, Wrap(**ours)


def _checked(options: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    try:
        return check_options({key: value for key, value in options.items() if value is not None}, OURS)
    except EnvError as error:
        raise EnvError(*(prefix + problem.removeprefix("env.") for problem in error.problems)) from None
