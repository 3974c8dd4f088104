"""The building blocks of the schema: sections, and the marks that their options carry."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from functools import reduce
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model
from pydantic.fields import FieldInfo

from environments.names import import_object
from environments.options import whole_number

INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3e38

# Marks an option that enters the compiled program as data, so that sweeping it needs no new compilation.
TRACED = "traced"
ANY_PLUG_IN = "module:name"

Whole = Annotated[int, BeforeValidator(whole_number)]
Size = Annotated[int, Field(ge=1, le=INT32_MAX), BeforeValidator(whole_number)]
Steps = Annotated[int, Field(ge=0, le=10**15), BeforeValidator(whole_number)]
Period = Annotated[int, Field(ge=1, le=10**15), BeforeValidator(whole_number)]
Weight = Annotated[float, Field(ge=0, le=FLOAT32_MAX), TRACED]
Positive = Annotated[float, Field(ge=1e-30, le=FLOAT32_MAX), TRACED]
Number = Annotated[float, Field(ge=-1e30, le=1e30), TRACED]
Probability = Annotated[float, Field(ge=0, le=1), TRACED]


@dataclass(frozen=True)
class OnlyIf:
    """Marks an option that has an effect only while `switch`, a dotted path from its section, is in `values`."""

    switch: str
    values: tuple[Any, ...]


@dataclass(frozen=True)
class PlugIn:
    """Marks an option that names one of `built_in`, or a user's function: as `module:name`, or the object."""

    built_in: tuple[str, ...]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    def idle_options(self) -> Iterator[tuple[str, OnlyIf]]:
        """This section's options that its other options leave without effect."""
        for name, field in type(self).model_fields.items():
            for mark in field.metadata:
                if isinstance(mark, OnlyIf) and self.value_at(mark.switch) not in mark.values:
                    yield name, mark

    def conflicts(self) -> Iterator[tuple[str, str]]:
        """(dotted path, reason) for options that are valid alone, but not together."""
        return iter(())

    def in_effect(self, name: str) -> Any:
        """The option, or None if it is idle: a sweep shares an option among set-ups that it does not all apply to."""
        return None if name in dict(self.idle_options()) else getattr(self, name)

    def value_at(self, path: str) -> Any:
        """The `kind` of a plug-in counts as the built-in one that it derives from, if there is one."""
        *outer, name = path.split(".")
        section = reduce(getattr, outer, self)
        if name == "kind" and isinstance(section, PlugInOptions):
            return section.derived_from or ANY_PLUG_IN
        return getattr(section, name)

    def as_dict(self, traced: bool = True) -> dict[str, Any]:
        """Every option in effect, defaults included; or only those that shape the compiled program."""
        idle, fields = dict(self.idle_options()), type(self).model_fields
        return {
            name: value.as_dict(traced) if isinstance(value, Section) else value
            for name, value in self
            if name not in idle and (traced or name not in fields or TRACED not in fields[name].metadata)
        }

    def traced(self) -> dict[str, Any]:
        """The traced options, nested as in the config."""
        fields = type(self).model_fields
        return {
            name: value.traced() if isinstance(value, Section) else value
            for name, value in self
            if isinstance(value, Section) or (name in fields and TRACED in fields[name].metadata)
        }


class Component(Section):
    """The options of one `kind` of agent, model or learner. Naming its class as text keeps JAX unimported."""

    implementation: ClassVar[str]

    def build(self, task: Any, **more: Any) -> Any:
        return import_object(self.implementation)(self, task, **more)


class PlugInOptions(Section):
    """In a field's union, it says that `kind` may be a user's class, whose own options then stand beside it."""

    derived_from: ClassVar[str | None] = None
    kind: Any = None

    def build(self, *arguments: Any, **more: Any) -> Any:
        raise NotImplementedError


def with_defaults(section: type[Section], **defaults: Any) -> Any:
    """A subclass of `section` whose options differ only in these defaults."""
    fields: dict[str, Any] = {}
    for name, default in defaults.items():
        field = copy(section.model_fields[name])
        field.default, field.default_factory = default, None
        fields[name] = (field.annotation, field)
    return create_model(section.__name__, __base__=section, **fields)


def section_classes(field: FieldInfo) -> list[type[Section]]:
    """The sections that a field may hold: none for a plain option, several where a `kind` chooses."""
    candidates = get_args(field.annotation) or (field.annotation,)
    if len(candidates) == 1 and isinstance(field.default, Section):
        candidates = (type(field.default),)  # it may have defaults of its own
    return [
        cls for cls in candidates if isinstance(cls, type) and issubclass(cls, Section) and cls is not PlugInOptions
    ]


def takes_plug_ins(field: FieldInfo) -> bool:
    return PlugInOptions in get_args(field.annotation)


def kinds_of(field: FieldInfo) -> dict[str, type[Section]]:
    classes = [cls for cls in section_classes(field) if issubclass(cls, Component)]
    return {cls.model_fields["kind"].default: cls for cls in classes}


def choices_of(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for argument in get_args(annotation) for choice in choices_of(argument)]
