"""Checking an environment's options against the parameters of whatever makes it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from environments.contract import EnvError
from environments.names import match_name, suggest

REQUIRED = inspect.Parameter.empty


class Option(NamedTuple):
    annotation: Any
    default: Any


def whole_number(value: Any) -> Any:
    """JSON reads `1e6` as a float, yet people write counts that way."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def options_of(factory: Callable[..., Any]) -> tuple[dict[str, Option], bool]:
    """The factory's named parameters, and whether it takes any other keyword too."""
    try:
        signature = inspect.signature(factory, eval_str=True)
    except NameError:  # annotations that only a type checker can resolve
        signature = inspect.signature(factory)
    parameters = signature.parameters.values()
    named = {
        p.name: Option(p.annotation, p.default)
        for p in parameters
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    }
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)


def check_options(given: Mapping[str, Any], known: Mapping[str, Option], takes_any: bool = False) -> dict[str, Any]:
    """`given` with known spellings and types, or an error that lists every problem."""
    checked: dict[str, Any] = {}
    problems = []
    for typed, value in given.items():
        name = match_name(typed, known)
        if name is None and takes_any:
            checked[typed] = value
        elif name is None:
            problems.append(f"env.{typed}: unknown option; {suggest(typed, known)}")
        elif name in checked:
            problems.append(f"env.{name}: given twice, in different letter case")
        else:
            checked[name] = value
            try:
                checked[name] = _check_value(value, known[name].annotation)
            except ValidationError as error:
                problems.append(f"env.{name}: {error.errors()[0]['msg'].lower()}, not {value!r}")
    missing = [name for name, option in known.items() if option.default is REQUIRED and name not in checked]
    problems += [f"env.{name}: required" for name in missing]
    if problems:
        unknown = [typed for typed in given if not (takes_any or match_name(typed, known))]
        raise EnvError(*problems, unknown=unknown)
    return checked


def _check_value(value: Any, annotation: Any) -> Any:
    """Scalars are checked strictly. Anything richer is the environment's own business."""
    base = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    if base not in (bool, int, float, str):
        return value
    return TypeAdapter(annotation).validate_python(whole_number(value) if base is int else value, strict=True)
