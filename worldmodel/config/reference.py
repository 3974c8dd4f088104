"""The page of all options, written from the schema: python -m worldmodel.config.reference > docs/options.md"""

import json
from collections.abc import Iterator

from worldmodel.config.schema import Config
from worldmodel.config.section import TRACED, OnlyIf, PlugIn, Section, choices_of, section_classes

_INTRODUCTION = """# Options

Written from the schema by `python -m worldmodel.config.reference`. [Configs](configs.md) explains the format.
A sweep over options marked ◆ needs only one compilation.
"""


def options_page() -> str:
    return "\n".join([_INTRODUCTION, *_tables(Config, "", {})]).rstrip() + "\n"


def _tables(cls: type[Section], prefix: str, shown: dict[type[Section], str]) -> Iterator[str]:
    kind = cls.model_fields.get("kind")
    shown[cls] = prefix.rstrip(".")
    title = f"`{shown[cls]}`" if prefix else "Top level"
    yield f"## {title}" + (f", kind `{kind.default}`" if kind else "") + "\n"
    if cls.__doc__:
        yield f"{cls.__doc__}\n"
    rows, below = [], []
    for name, field in cls.model_fields.items():
        classes = section_classes(field)
        if name == "kind" or (classes and not any(each in shown for each in classes)):
            below += [(each, f"{prefix}{name}.") for each in classes]
            continue
        notes = [field.description or (classes and f"As `{shown[classes[0]]}`.")]
        if choices := choices_of(field.annotation):
            notes.append(f"One of {', '.join(f'`{choice}`' for choice in choices)}.")
        for mark in field.metadata:
            if isinstance(mark, PlugIn):
                notes.append(f"One of {', '.join(f'`{name}`' for name in mark.built_in)}, or `module:name`.")
            if isinstance(mark, OnlyIf):
                notes.append(f"Only if `{mark.switch}` is {' or '.join(f'`{json.dumps(v)}`' for v in mark.values)}.")
        default = (
            "required"
            if field.is_required()
            else ""
            if classes or field.default_factory
            else f"`{json.dumps(field.default)}`"
        )
        rows.append(f"|`{name}`{' ◆' * (TRACED in field.metadata)}|{default}|{' '.join(map(str, notes))}|")
    if rows:
        yield "\n".join(["|Option|Default|Meaning|", "|-|-|-|", *rows, ""])
    for each, path in below:
        yield from _tables(each, path, shown)


if __name__ == "__main__":
    print(options_page(), end="")
