"""From a dict to a `Config`, gathering every problem instead of stopping at the first."""

from dataclasses import dataclass, field
from typing import Any, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from environments.names import match_name, suggest
from environments.registry import canonical_name
from worldmodel.config import trees
from worldmodel.config.options.capabilities import AgentOptions, PlugInAgentOptions
from worldmodel.config.options.learners import PlannerOptions
from worldmodel.config.options.models import ExtraLossesOptions, ExtraLossOptions
from worldmodel.config.options.networks import NetworkOptions
from worldmodel.config.options.plug_ins import Unloaded, is_users, options_class, stored_name
from worldmodel.config.options.schema import Config, EnvOptions
from worldmodel.config.options.section import (
    TRACED,
    PlugIn,
    Section,
    choices_of,
    kinds_of,
    section_classes,
    takes_plug_ins,
)
from worldmodel.errors import InputError, brief

_OF_EVERY_PLUG_IN: dict[type, type[Section]] = {PlannerOptions: PlannerOptions, AgentOptions: PlugInAgentOptions}


@dataclass
class Parsed:
    """Both dicts map a dotted path to a reason. `config` has defaults in place of whatever was refused."""

    config: Any = None
    invalid: dict[str, str] = field(default_factory=dict)
    unknown: set[str] = field(default_factory=set)  # those of the invalid paths that name no option
    idle: dict[str, str] = field(default_factory=dict)  # real options that do not apply to this set-up

    def problems(self) -> list[str]:
        return [f"{path}: {reason}" for path, reason in (self.invalid | self.idle).items()]


def parse(raw: dict[str, Any]) -> Parsed:
    parsed = Parsed()
    if all(trees.get(raw, source) is None for source in ("env", "dataset", "machine")):
        parsed.invalid["env"] = "required"
    parsed.config = _section(Config, raw, "", parsed)
    if any(path.split(".")[0] == "env" for path in parsed.invalid) and parsed.config and parsed.config.env is None:
        parsed.config = None
    return parsed


def idle_paths(raw: dict[str, Any]) -> set[str]:
    """The options that the others leave without effect."""
    return set(parse(raw).idle)


def without_idle(raw: dict[str, Any]) -> dict[str, Any]:
    return trees.without(raw, *idle_paths(raw))


def _section(cls: type[Section], raw: dict[str, Any], prefix: str, parsed: Parsed) -> Section | None:
    values: dict[str, Any] = {}
    for typed, value in raw.items():
        name = match_name(typed, cls.model_fields)
        if name is None and issubclass(cls, EnvOptions | Unloaded):
            values[typed] = value
        elif name is None:
            known = [*cls.model_fields, *(("extends", "sweep", "variants", "suite", "tasks") if cls is Config else ())]
            parsed.invalid[prefix + typed] = f"unknown option; {suggest(typed, known)}"
            parsed.unknown.add(prefix + typed)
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
        return _function(mark, value, path, parsed)
    if not classes:
        if value is None and "none" in choices_of(info.annotation):  # --set reads the word as null
            return "none"
        if isinstance(value, list) and tuple in (info.annotation, get_origin(info.annotation)):  # JSON has no tuples
            return tuple(value)
        return match_name(value, choices_of(info.annotation)) or value
    if value is None and info.default is None:
        return None
    if not isinstance(value, dict):
        example = '"name": ...' if classes == [EnvOptions] else '"kind": ...' if kinds_of(info) else "..."
        example = '"label": {"kind": "module:name"}' if classes == [ExtraLossesOptions] else example
        parsed.invalid[path] = f"must be an object, {{{example}}}, not {brief(value)}"
        return None
    if classes == [ExtraLossesOptions]:
        return _extra_losses(value, path, parsed)
    typed = trees.get(value, "kind", getattr(info.default, "kind", None))
    if is_users(typed) and issubclass(classes[0], NetworkOptions):
        return _plug_in(typed, classes[0], [], value, path, parsed)
    if is_users(typed) and takes_plug_ins(info):
        base = next((options for place, options in _OF_EVERY_PLUG_IN.items() if issubclass(classes[0], place)), Section)
        return _plug_in(typed, base, classes, value, path, parsed)
    if not (kinds := kinds_of(info)):
        return _section(classes[0], value, path + ".", parsed)

    kind = match_name(typed, kinds)
    if kind is None:
        reason = "required" if typed is None else f"unknown kind {brief(typed)}"
        or_your_own = " (or module:name)" if takes_plug_ins(info) else ""
        parsed.invalid[path + ".kind"] = f"{reason}; {suggest(typed, kinds)}{or_your_own}"
        # Where only one kind has these options, their own problems can be reported too.
        fitting = [name for name, cls in kinds.items() if set(value) <= set(cls.model_fields)]
        if len(fitting) != 1:
            return None
        return _section(kinds[fitting[0]], {**value, "kind": fitting[0]}, path + ".", parsed)
    return _of_kind(kinds[kind], kind, classes, value, path, parsed)


def _extra_losses(value: dict[str, Any], path: str, parsed: Parsed) -> Section | None:
    losses = {}
    for typed, options in value.items():
        label, kind = typed.lower(), trees.get(options, "kind")
        if options is None:  # takes back an inherited one
            continue
        if not label.isidentifier() or label[0] == "_" or hasattr(ExtraLossesOptions, label) or label in losses:
            parsed.invalid[f"{path}.{typed}"] = "needs another label: a word of its own, such as `inverse`"
        elif not is_users(kind):
            parsed.invalid[f"{path}.{typed}"] = f'must be {{"kind": "module:name", ...}}, not {brief(options)}'
        elif section := _plug_in(kind, ExtraLossOptions, [], options, f"{path}.{label}", parsed):
            losses[label] = section
    return ExtraLossesOptions(**losses) if losses else None


def _plug_in(
    kind: Any, base: type[Section], built_in: list[type[Section]], value: dict[str, Any], path: str, parsed: Parsed
) -> Section | None:
    try:
        cls = options_class(kind, base)
    except InputError as error:
        parsed.invalid[path + ".kind"] = str(error)
        return None
    traced = [name for name, info in cls.model_fields.items() if TRACED in info.metadata]
    if traced and issubclass(base, NetworkOptions):
        parsed.invalid[path + ".kind"] = f"a network's options cannot be traced; declare {traced[0]} as a plain float"
        return None
    return _of_kind(cls, stored_name(kind), [] if issubclass(cls, Unloaded) else built_in, value, path, parsed)


def _of_kind(
    cls: type[Section], kind: str, others: list[type[Section]], value: dict[str, Any], path: str, parsed: Parsed
) -> Section | None:
    of_other_kinds = {name for other in others for name in other.model_fields} - set(cls.model_fields)
    for name in of_other_kinds & set(value):
        parsed.idle[f"{path}.{name}"] = f"has no effect when {path}.kind is {kind!r}"
    own = {key: item for key, item in value.items() if key not in of_other_kinds}
    return _section(cls, own, path + ".", parsed)


def _function(mark: PlugIn, value: Any, path: str, parsed: Parsed) -> Any:
    known = value if is_users(value) else match_name(value, mark.built_in)
    if known is None:
        parsed.invalid[path] = f"unknown value {brief(value)}; {suggest(value, mark.built_in)} (or module:name)"
    return known or mark.built_in[0]


def _validate(cls: type[Section], values: dict[str, Any], prefix: str, parsed: Parsed) -> Section | None:
    try:
        return cls.model_validate(values)
    except ValidationError as error:
        details = [item for item in error.errors() if item["type"] != "default_factory_not_called"]
    for item in details:
        if not item["loc"]:  # from a plug-in's own validator of the whole section
            parsed.invalid[prefix.rstrip(".")] = item["msg"]
            return None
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
