"""Defaults that have changed. A run keeps those that it began with, so it records their edition."""

from typing import Any

from worldmodel.config.options.schema import Config
from worldmodel.config.options.section import Section

EDITION = 2
FIRST_EDITION = 1  # of every run that records none

# For each edition, what its runs did before these options existed.
_FORMER_DEFAULTS: dict[int, dict[str, Any]] = {
    1: {"agent.model.terminal_mask": "kl", "eval.step_cap": 100, "legacy_spaces": True},
}


def as_of(edition: int, config: Config) -> Config:
    """The config with that edition's defaults, for the options that it does not set."""
    for path, value in _FORMER_DEFAULTS.get(edition, {}).items():
        config = _with_default(config, path.split("."), value)
    return config


def _with_default(section: Any, path: list[str], value: Any) -> Any:
    name = path[0]
    if not isinstance(section, Section) or name not in type(section).model_fields:
        return section
    if path[1:]:
        return section.model_copy(update={name: _with_default(getattr(section, name), path[1:], value)})
    return section if name in section.model_fields_set else section.model_copy(update={name: value})
