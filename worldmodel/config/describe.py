"""The options and the names that a config can use, for editors and for people."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from environments.registry import environment_names
from worldmodel.config import trees
from worldmodel.config.loading.layers import flattened
from worldmodel.config.loading.presets import presets
from worldmodel.config.loading.sources import find
from worldmodel.config.loading.suites import built_in_suites
from worldmodel.config.options.agents import ModelBasedOptions
from worldmodel.config.options.networks import NetworkOptions
from worldmodel.config.options.schema import Config, EnvOptions
from worldmodel.config.options.section import PlugIn, PlugInOptions, kinds_of, section_classes
from worldmodel.config.trees import Tree

_PLUG_IN = {"type": "object", "required": ["kind"], "properties": {"kind": {"type": "string", "pattern": ":"}}}
_PYDANTICS_LIMITS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


class _ForEditors(GenerateJsonSchema):
    def field_is_required(self, field: Any, total: bool) -> bool:
        return False

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Tree:
        cls, found = schema["cls"], super().model_schema(schema)
        for name, field in cls.model_fields.items():
            if (classes := section_classes(field)) == [type(field.default)]:  # it may have defaults of its own
                found["properties"][name] = self.generate_inner(classes[0].__pydantic_core_schema__)
            for mark in field.metadata:
                found["properties"][name] |= _text_such_as(list(mark.built_in)) if isinstance(mark, PlugIn) else {}
        if cls is EnvOptions:
            found["properties"]["name"] |= _text_such_as(environment_names())
        if issubclass(cls, NetworkOptions):
            return {"anyOf": [found, _PLUG_IN]}
        return dict(_PLUG_IN) if cls is PlugInOptions else found


def config_schema() -> Tree:
    """A JSON Schema of configs, for editors. It requires nothing, as `extends` may supply anything."""
    top = _with_standard_limits(Config.model_json_schema(schema_generator=_ForEditors))
    top["properties"] |= {
        "$schema": {"type": "string"},
        "extends": {"description": "A preset, or a file relative to this one.", **_text_such_as(list(presets()))},
        "suite": {
            "description": "In place of `env`: a suite's name or file, or a list of environments and configs.",
            "anyOf": [*_text_such_as(list(built_in_suites()))["anyOf"], {"type": "array"}],
        },
        "tasks": {"description": "Only these of the suite's tasks.", "type": ["array", "string"]},
        "sweep": {"description": "Dotted options, each with a list of values. All are crossed.", "type": "object"},
        "variants": {
            "description": "Set-ups by their labels, each with its own changes to this config.",
            "type": "object",
            "additionalProperties": {"$ref": "#"},
        },
    }
    return {"$schema": "http://json-schema.org/draft-07/schema#", **top, "title": "worldmodel"}


def _with_standard_limits(schema: Any) -> Any:
    """Pydantic keeps its own names for limits that follow a validator."""
    if isinstance(schema, dict):
        return {_PYDANTICS_LIMITS.get(key, key): _with_standard_limits(value) for key, value in schema.items()}
    return list(map(_with_standard_limits, schema)) if isinstance(schema, list) else schema


def _text_such_as(names: list[str]) -> Tree:
    return {"anyOf": [{"enum": names}, {"type": "string"}]}


def list_names() -> dict[str, dict[str, str]]:
    """Presets, suites, environments, agents, models, learners and planners, most with a line about them."""
    fields = {
        "agents": Config.model_fields["agent"],
        "models": ModelBasedOptions.model_fields["model"],
        "learners": ModelBasedOptions.model_fields["learner"],
        "planners": ModelBasedOptions.model_fields["planner"],
    }
    return {
        "presets": {name: _about(name) for name in presets()},
        "suites": {name: ", ".join(suite.tasks) for name, suite in built_in_suites().items()},
        "environments": dict.fromkeys(environment_names(), "")
        | {
            "dm_control/DOMAIN-TASK": "the DeepMind Control Suite, such as walker-walk",
            "playground/NAME": "its ports to JAX, such as CartpoleSwingup",
            "gymnasium/ID": "any Gymnasium environment, Gymnasium-Robotics' too",
            "MODULE:FACTORY": "your own",
        },
        **{
            title: {kind: cls.__doc__ or "" for kind, cls in kinds_of(field).items()} for title, field in fields.items()
        },
    }


def _about(preset: str) -> str:
    options = flattened(find(preset).with_parents())
    model = trees.get(options, "agent.model.latent") or trees.get(options, "agent.model.kind")
    agent = f"{model} model" if model else trees.get(options, "agent.kind")
    subject = f"{len(options['variants'])} variants" if "variants" in options else agent
    if "env" not in options and "variants" in options and "offline_updates" not in options:
        return f"{subject}, {int(options['steps']):,} steps"
    offline = f"{int(options['offline_updates']):,} offline updates, " if "offline_updates" in options else ""
    return f"{subject} on {trees.get(options, 'env.name', 'a dataset')}, {offline}{int(options['steps']):,} steps"
