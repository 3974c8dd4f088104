"""Users' own classes in a config: whether they may be imported, and the section that holds their options."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, ClassVar, cast

from pydantic import ConfigDict, create_model

from environments import EnvError
from environments.names import import_object, raised
from worldmodel.config.options.section import TRACED, PlugInOptions, Section
from worldmodel.errors import InputError, brief

# How a stored config names an environment, a class or a function that was given as a Python object.
OBJECT_PREFIX = "<object> "


def stored_name(item: Any) -> str:
    named = item if hasattr(item, "__qualname__") else type(item)
    return item if isinstance(item, str) else f"{OBJECT_PREFIX}{named.__qualname__}"


def shown_name(item: Any) -> str:
    """For messages: `module:name`, or an object's own name."""
    return stored_name(item).removeprefix(OBJECT_PREFIX)


def is_users(value: Any) -> bool:
    """Whether a value points to the user's code, and is not one of our names."""
    if isinstance(value, str):
        return ":" in value or value.startswith(OBJECT_PREFIX)
    return not isinstance(value, int | float | list | dict | None)


class Trust:
    """What may be imported: everything, or the names and objects `given` by the caller."""

    def __init__(self, everything: bool = False, given: Iterable[Any] = ()) -> None:
        self._everything = everything
        self._given = {stored_name(item): item for item in given if is_users(item)}

    def load(self, kind: Any) -> Any:
        """The class that `kind` names; None if it is not trusted, or was an object that is not given."""
        if not isinstance(kind, str):
            return kind
        if kind.startswith(OBJECT_PREFIX):
            return self._given.get(kind)
        return import_object(kind) if self._everything or kind in self._given else None

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = _trust.set(self)
        try:
            yield
        finally:
            _trust.reset(token)


# Configs are also parsed to read and plot results, so nothing is imported unless a caller says so.
NO_CODE, ANY_CODE = Trust(), Trust(everything=True)
_trust = ContextVar("trust", default=NO_CODE)


class Unloaded(PlugInOptions):
    """The options of a plug-in that was not imported, taken as they are written."""

    model_config = ConfigDict(extra="allow")


class Loaded(PlugInOptions):
    plug_in: ClassVar[Any]

    def build(self, *arguments: Any, **more: Any) -> Any:
        try:
            return self.plug_in(_without_traced(self), *arguments, **more)
        except InputError:
            raise
        except Exception as error:
            call = f"{self.plug_in.__name__}({', '.join(['options', 'task'][: 1 + len(arguments)])})"
            raise InputError(f"{call} raised {raised(error)}") from error


def options_class(kind: Any, base: type[Section]) -> type[Section]:
    """The section for a plug-in's own `Options`, beside those of `base`, which every plug-in in its place takes."""
    try:
        plug_in = _trust.get().load(kind)
    except EnvError as error:
        raise InputError(str(error)) from error
    if plug_in is not None and not isinstance(plug_in, type):
        raise InputError(f"a plug-in is a class, not {brief(plug_in)}; its options go beside `kind`")
    return _combined(plug_in, base)


def plug_ins_in(section: Section, prefix: str = "") -> Iterator[tuple[str, PlugInOptions]]:
    """Every plug-in's options in the section, with their dotted paths."""
    for name, value in section:
        if isinstance(value, PlugInOptions):
            yield prefix + name, value
        if isinstance(value, Section):
            yield from plug_ins_in(value, f"{prefix}{name}.")


def refuse_unloaded(section: Section) -> None:
    for path, options in plug_ins_in(section):
        if isinstance(options, Unloaded) and options.kind.startswith(OBJECT_PREFIX):
            raise InputError(
                f"{path}.kind: was a Python object ({shown_name(options.kind)}); "
                "pass it again (to a stored run, in plug_ins=), or name it as module:name"
            )
        if isinstance(options, Unloaded):
            raise InputError(untrusted(options.kind))


def untrusted(name: str) -> str:
    return f"this run would import {name}; pass --trust-code (trust_code=True) to allow it"


@cache
def _combined(plug_in: type | None, base: type[Section]) -> type[Section]:
    own = getattr(plug_in, "Options", Section)
    if not (isinstance(own, type) and issubclass(own, Section)):
        raise InputError("its `Options` must be a subclass of worldmodel.extend.Options")
    for name, field in own.model_fields.items():
        if name in base.__class_vars__:
            raise InputError(f"{name} is a declaration, not an option; write it without a type: {name} = ...")
        if callable(field.default):
            raise InputError(f"its option {name} could not be stored as JSON; let it choose by name, with a Literal")
    parents = [cls for cls in (own, base) if cls is not Section]
    bases = (Loaded if plug_in else Unloaded, *(parents[:1] if issubclass(own, base) else parents))
    unknown: dict[str, Any] = {} if plug_in else {"extra": "allow"}  # or `base` would forbid its own options
    combined = cast(Any, create_model("Options", __base__=bases, __cls_kwargs__=unknown, kind=(Any, None)))
    combined.plug_in, combined.derived_from = plug_in, getattr(own.model_fields.get("kind"), "default", None)
    return combined


def _without_traced(section: Section) -> Section:
    """A sweep's points share one program, in which a traced option read from the section would be the first one's."""
    values: Any = {name: _without_traced(value) if isinstance(value, Section) else value for name, value in section}
    return _refusing_traced(type(section)).model_construct(**values)


@cache
def _refusing_traced(cls: type[Section]) -> type[Section]:
    traced = {name for name, field in cls.model_fields.items() if TRACED in field.metadata}

    class Static(cls):  # type: ignore[valid-type, misc]
        def __getattribute__(self, name: str) -> Any:
            if name in traced:
                raise InputError(
                    f"a plug-in reads the option {name}, which is traced so that a sweep needs one compilation; "
                    f'read hyper["{name}"] (nested as in the config), or declare it as a plain float'
                )
            return super().__getattribute__(name)

    return Static
