"""Write docs/options.md from the schema."""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from worldmodel.config import trees
from worldmodel.config.options.agents import AutoOptions, ModelBasedOptions
from worldmodel.config.options.schema import Config
from worldmodel.config.options.section import TRACED, OnlyIf, PlugIn, Section, choices_of, section_classes

_INTRODUCTION = """# Options

Written from the schema by `python scripts/write_options.py`. [Configs](configs.md) explains the format.
A sweep over options marked ◆ needs only one compilation.
"""

Shown = dict[type[Section], str]  # each section that has a table, and its title


def options_page() -> str:
    return "\n".join([_INTRODUCTION, *_tables(Config, "", {})]).rstrip() + "\n"


def _tables(cls: type[Section], prefix: str, shown: Shown) -> Iterator[str]:
    kind = cls.model_fields.get("kind")
    title = (f"`{prefix.rstrip('.')}`" if prefix else "Top level") + (f", kind `{kind.default}`" if kind else "")
    yield f"## {title}\n"
    if cls.__doc__:
        yield f"{inspect.cleandoc(cls.__doc__)}\n"
    if len(cls.model_fields) > 1 and (reference := _as_an_earlier_table(cls, shown)):
        yield f"{reference}\n"
        return
    shown[cls] = title
    rows, below = [], []
    for name, field in cls.model_fields.items():
        if cls is AutoOptions and name in ModelBasedOptions.model_fields:  # whose defaults it does not use
            continue
        classes = section_classes(field)
        reference = _as_an_earlier_table(classes[0], shown) if len(classes) == 1 else None
        if classes and not reference:
            below += [(each, f"{prefix}{name}.") for each in classes]
        elif name != "kind":
            notes = " ".join([field.description or reference or "", *_notes(field)])
            rows.append(f"|`{name}`{' ◆' * (TRACED in field.metadata)}|{'' if classes else _default(field)}|{notes}|")
    if rows:
        yield "\n".join(["|Option|Default|Meaning|", "|-|-|-|", *rows, ""])
    for each, path in below:
        yield from _tables(each, path, shown)


def _as_an_earlier_table(cls: type[Section], shown: Shown) -> str | None:
    """A sentence, if a section with the same options has been shown."""
    twin = next((each for each in shown if set(each.model_fields) == set(cls.model_fields)), None)
    if twin is None:
        return None
    if twin is cls:
        return f"As {shown[twin]}."
    usual, own = (dict(trees.leaves(each.model_construct().as_dict())) for each in (twin, cls))
    changed = [f"`{path}` {_code(value)}" for path, value in own.items() if path != "kind" and usual.get(path) != value]
    return f"As {shown[twin]}" + (f", with the defaults {', '.join(changed)}." if changed else ".")


def _notes(field: FieldInfo) -> Iterator[str]:
    if choices := choices_of(field.annotation):
        yield f"One of {', '.join(f'`{choice}`' for choice in choices)}."
    for mark in field.metadata:
        if isinstance(mark, PlugIn):
            yield f"One of {', '.join(f'`{name}`' for name in mark.built_in)}, or `module:name`."
        if isinstance(mark, OnlyIf):
            yield f"Only if `{mark.switch}` is {' or '.join(map(_code, mark.values))}."


def _default(field: FieldInfo) -> str:
    return "required" if field.is_required() else "" if field.default_factory else _code(field.default)


def _code(value: Any) -> str:
    return f"`{json.dumps(value)}`"


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs" / "options.md").write_text(options_page(), encoding="utf-8")
