"""A JSON Schema of configs, for editors. It requires nothing, as `extends` may supply anything."""

from typing import Annotated, Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from environments.registry import environment_names
from worldmodel.config.loading.presets import presets
from worldmodel.config.options.networks import NetworkOptions
from worldmodel.config.options.schema import Config, EnvOptions
from worldmodel.config.options.section import PlugIn, Section, section_classes, takes_plug_ins
from worldmodel.config.trees import Tree

_PLUG_IN = {"type": "object", "required": ["kind"], "properties": {"kind": {"type": "string", "pattern": ":"}}}
_PYDANTICS_LIMITS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def config_schema() -> Tree:
    definitions: dict[type[Section], Tree] = {}
    top = _section(Config, definitions)
    top["properties"] |= {
        "$schema": {"type": "string"},
        "extends": {"description": "A preset, or a file relative to this one.", **_text_such_as(list(presets()))},
        "sweep": {"description": "Dotted options, each with a list of values. All are crossed.", "type": "object"},
        "variants": {
            "description": "Set-ups by their labels, each with its own changes to this config.",
            "type": "object",
            "additionalProperties": {"$ref": "#"},
        },
    }
    named = {str(number): definition for number, definition in enumerate(definitions.values())}
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "worldmodel", **top, "definitions": named}


def _section(cls: type[Section], definitions: dict[type[Section], Tree]) -> Tree:
    properties = {name: _option(field, definitions) for name, field in cls.model_fields.items()}
    if cls is EnvOptions:
        properties["name"] |= _text_such_as(environment_names())
    about = {"description": cls.__doc__} if cls.__doc__ else {}
    is_open = cls.model_config.get("extra") == "allow"
    return about | {"type": "object", "properties": properties, "additionalProperties": is_open}


def _option(field: FieldInfo, definitions: dict[type[Section], Tree]) -> Tree:
    if classes := section_classes(field):
        for cls in classes:
            if cls not in definitions:
                definitions[cls] = _section(cls, definitions)
        choices: list[Tree] = [{"$ref": f"#/definitions/{list(definitions).index(cls)}"} for cls in classes]
        choices += [_PLUG_IN] if takes_plug_ins(field) or issubclass(classes[0], NetworkOptions) else []
        return {"anyOf": choices + [{"type": "null"}] * (field.default is None)}
    annotation: Any = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
    schema = _with_standard_limits(TypeAdapter(annotation).json_schema())
    for mark in field.metadata:
        schema |= _text_such_as(list(mark.built_in)) if isinstance(mark, PlugIn) else {}
    has_default = not field.is_required() and field.default_factory is None
    about = {"description": field.description} if field.description else {}
    return schema | about | ({"default": field.default} if has_default else {})


def _with_standard_limits(schema: Any) -> Any:
    """Pydantic keeps its own names for limits that follow a validator."""
    if isinstance(schema, dict):
        return {_PYDANTICS_LIMITS.get(key, key): _with_standard_limits(value) for key, value in schema.items()}
    return list(map(_with_standard_limits, schema)) if isinstance(schema, list) else schema


def _text_such_as(names: list[str]) -> Tree:
    return {"anyOf": [{"enum": names}, {"type": "string"}]}
