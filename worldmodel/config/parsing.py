"""From a dict to a `Config`, gathering every problem instead of stopping at the first."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from environments.names import match_name, suggest
from environments.registry import canonical_name
from worldmodel.config import trees
from worldmodel.config.schema import Config, EnvOptions
from worldmodel.config.section import PlugIn, Section, choices_of, kinds_of, section_classes
from worldmodel.errors import brief

# How a stored config names an environment or a function that was given as a Python object.
OBJECT_PREFIX = "<object> "


@dataclass
class Parsed:
    """Both dicts map a dotted path to a reason. `config` has defaults in place of whatever was refused."""

    config: Any = None
    invalid: dict[str, str] = field(default_factory=dict)
    idle: dict[str, str] = field(default_factory=dict)  # real options that do not apply to this set-up

    def problems(self) -> list[str]:
        return [f"{path}: {reason}" for path, reason in (self.invalid | self.idle).items()]


def parse(raw: dict[str, Any]) -> Parsed:
    parsed = Parsed()
    if trees.get(raw, "env") is None and trees.get(raw, "dataset") is None:
        parsed.invalid["env"] = "required"
    parsed.config = _section(Config, raw, "", parsed)
    if any(path.split(".")[0] == "env" for path in parsed.invalid) and parsed.config and parsed.config.env is None:
        parsed.config = None
    return parsed


def _section(cls: type[Section], raw: dict[str, Any], prefix: str, parsed: Parsed) -> Section | None:
    values: dict[str, Any] = {}
    for typed, value in raw.items():
        name = match_name(typed, cls.model_fields)
        if name is None and cls is EnvOptions:
            values[typed] = value
        elif name is None:
            known = [*cls.model_fields, *(("extends", "sweep", "variants") if cls is Config else ())]
            parsed.invalid[prefix + typed] = f"unknown option; {suggest(typed, known)}"
        elif name in values:
            parsed.invalid[prefix + name] = "given twice, in different letter case"
        else:
            values[name] = _value(cls.model_fields[name], value, prefix + name, parsed)
    if cls is EnvOptions and isinstance(values.get("name"), str):
        values["name"] = canonical_name(values["name"])
    elif cls is EnvOptions and isinstance(values.get("name", ""), int | float | list | dict | None):
        parsed.invalid[prefix + "name"] = f"must be an environment's name, not {brief(values['name'])}"

    section = _validate(cls, values, prefix, parsed)
    for name, mark in section.idle_options() if section else ():
        if section and name in values and prefix + mark.switch not in parsed.invalid:
            parsed.idle[prefix + name] = (
                f"has no effect when {prefix}{mark.switch} is {section.value_at(mark.switch)!r}"
            )
    # A refused option stands at its default, which may conflict where the user's value would not.
    if section and not any(path.startswith(prefix) for path in parsed.invalid):
        parsed.invalid |= {prefix + path: reason for path, reason in section.conflicts()}
    return section


def _value(info: FieldInfo, value: Any, path: str, parsed: Parsed) -> Any:
    classes = section_classes(info)
    if mark := next((mark for mark in info.metadata if isinstance(mark, PlugIn)), None):
        return _plug_in(mark, value, path, parsed)
    if not classes:
        return match_name(value, choices_of(info.annotation)) or value
    if value is None and info.default is None:
        return None
    if not isinstance(value, dict):
        example = '"name": ...' if classes == [EnvOptions] else '"kind": ...' if kinds_of(info) else "..."
        parsed.invalid[path] = f"must be an object, {{{example}}}, not {brief(value)}"
        return None
    if not (kinds := kinds_of(info)):
        return _section(classes[0], value, path + ".", parsed)

    typed = value.get(match_name("kind", value) or "kind", getattr(info.default, "kind", None))
    kind = match_name(typed, kinds)
    if kind is None:
        reason = "required" if typed is None else f"unknown kind {brief(typed)}"
        parsed.invalid[path + ".kind"] = f"{reason}; {suggest(typed, kinds)}"
        # Where only one kind has these options, their own problems can be reported too.
        fitting = [name for name, cls in kinds.items() if {key.lower() for key in value} <= set(cls.model_fields)]
        return (
            _section(kinds[fitting[0]], {**value, "kind": fitting[0]}, path + ".", parsed)
            if len(fitting) == 1
            else None
        )
    of_other_kinds = {name for cls in classes for name in cls.model_fields} - set(kinds[kind].model_fields)
    for name in of_other_kinds & {key.lower() for key in value}:
        parsed.idle[f"{path}.{name}"] = f"has no effect when {path}.kind is {kind!r}"
    own = {key: item for key, item in value.items() if key.lower() not in of_other_kinds}
    return _section(kinds[kind], own, path + ".", parsed)


def _plug_in(mark: PlugIn, value: Any, path: str, parsed: Parsed) -> Any:
    is_users = callable(value) or (isinstance(value, str) and (":" in value or value.startswith(OBJECT_PREFIX)))
    known = value if is_users else match_name(value, mark.built_in)
    if known is None:
        parsed.invalid[path] = f"unknown value {brief(value)}; {suggest(value, mark.built_in)} (or module:name)"
    return known or mark.built_in[0]


def _validate(cls: type[Section], values: dict[str, Any], prefix: str, parsed: Parsed) -> Section | None:
    try:
        return cls.model_validate(values)
    except ValidationError as error:
        details = [item for item in error.errors() if item["type"] != "default_factory_not_called"]
    for item in details:
        name = str(item["loc"][0])
        path = prefix + name
        if not any(f"{known}.".startswith(f"{path}.") for known in parsed.invalid):
            parsed.invalid[path] = _reason(item, cls.model_fields[name])
    refused = {str(item["loc"][0]) for item in details}
    if any(cls.model_fields[name].is_required() for name in refused):
        return None
    return cls.model_validate({name: value for name, value in values.items() if name not in refused})


def _reason(item: Any, info: FieldInfo) -> str:
    if item["type"] == "missing":
        return "required"
    if item["type"] == "literal_error":
        return f"unknown value {brief(item['input'])}; {suggest(item['input'], choices_of(info.annotation))}"
    expectation = item["msg"].replace("Input should be", "must be").replace("a valid", "a").replace("a int", "an int")
    return f"{expectation}, not {brief(item['input'])}"
