"""Reading: finding a config (a dict, a file or a preset), and those that it `extends`."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from environments.names import match_name, suggest
from environments.registry import environment_names
from worldmodel.config import trees
from worldmodel.config.loading.flat import clean_flat, is_flat, to_nested
from worldmodel.config.loading.presets import presets, presets_folder
from worldmodel.config.loading.reading import MAX_DEPTH, plain, read_config_file
from worldmodel.config.options.schema import Config, EnvOptions
from worldmodel.config.options.section import Section, section_classes
from worldmodel.config.trees import Tree
from worldmodel.errors import InputError, brief
from worldmodel.migrations.stored import migrated_config

ConfigLike = Tree | str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    raw: Tree
    name: str  # of the default run folder
    folder: Path  # against which a relative `extends` is read
    trail: tuple[str, ...]  # the configs that led here, to notice a cycle

    def with_parents(self) -> Tree:
        """Nested, and with every `extends`, a variant's too, replaced by the config that it names."""
        if is_flat(self.raw):
            flat, problems = clean_flat(self.raw)
            if problems:
                raise InputError(*(f"{self.trail[-1]}: {problem}" for problem in problems))
            return to_nested(flat)
        written = self._with_parent(trees.without(self.raw, "$schema"))  # which is for editors
        if isinstance(variants := trees.get(written, "variants"), dict):
            return trees.merge(written, {"variants": {label: self._with_parent(x) for label, x in variants.items()}})
        return written

    def _with_parent(self, tree: Any) -> Any:
        if not trees.has(tree, "extends"):
            return tree
        if not isinstance(reference := trees.get(tree, "extends"), str | None):
            raise InputError(f"extends: must be a preset or a file, not {brief(reference)}")
        return trees.merge(tree, {"extends": {} if reference is None else find(reference, self).with_parents()})


def find(config: ConfigLike, child: Source | None = None) -> Source:
    if isinstance(config, dict):
        return Source(as_read(plain(config)), "run", Path(), ())
    if not isinstance(config, str | os.PathLike):
        raise InputError(f"a config is a dict, a path or a preset's name, not {brief(config)}")
    trail = child.trail if child else ()
    path = (child.folder if child else Path()) / Path(config).expanduser()
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 (Path.exists raises on an overlong name)
        source = Source(as_read(read_config_file(path)), path.stem, path.parent, (*trail, str(path.resolve())))
    elif preset := match_name(str(config), presets()):
        source = Source(presets()[preset], preset, Path(__file__).parent, (*trail, preset))
    elif os.path.isdir(path):  # noqa: PTH112
        raise InputError(f"{path} is a folder; give a config file, such as {path / 'config.json'}")
    else:
        hint = suggest(config, presets(), "`worldmodel list` shows the presets")
        if not child and match_name(str(config), environment_names()):
            hint = f"to learn that environment, use --env {config}"
        elif not child and match_name(str(config), [x.stem for x in presets_folder().glob("suites/*.json")]):
            hint = f"to train on that suite, use --suite {config}"
        if os.path.isfile(f"{path}.json"):  # noqa: PTH113
            hint = f"did you mean {f'{config}.json'!r}?"
        raise InputError(f"{'extends: ' if child else ''}there is no file or preset {str(path)!r}; {hint}")
    if source.trail[-1] in trail or len(trail) >= MAX_DEPTH:
        raise InputError(f"extends: never ends: {' -> '.join(source.trail)}")
    return source


def as_read(raw: Tree) -> Tree:
    """A config, or changes to one, as all later steps take it: migrated, and with our own keys in lower case."""
    return migrated_config(raw if is_flat(raw) else _in_lower_case(raw))


def _in_lower_case(value: Any, within: str = "") -> Any:
    """Labels, and the options of an environment or a plug-in, are the user's names, and stay as they are."""
    if isinstance(value, list):  # of a suite's tasks, or of swept values
        return [_in_lower_case(each, within) for each in value]
    if not isinstance(value, dict):
        return value
    if within == "variants":
        return {label: _in_lower_case(variant) for label, variant in value.items()}
    if within == "sweep":
        return dict(_swept(path, values) for path, values in trees.leaves(value))
    ours = EnvOptions.model_fields if within == "env" else _KEYS
    counts = Counter(key.strip().lower() for key in value)
    spelled = {}
    for typed, inner in value.items():
        key = typed.strip().lower()
        is_ours = key in ours and counts[key] == 1  # two spellings are for the parser to refuse
        spelled[key if is_ours else typed] = _in_lower_case(inner, key) if is_ours else inner
    return spelled


def _swept(typed: str, values: Any) -> tuple[str, Any]:
    section, _, option = typed.partition(".")
    if section.lower() == "env" and option.lower() not in ("", *EnvOptions.model_fields):
        return f"env.{option}", values
    path = typed.lower()
    return path, _in_lower_case(values, path.rpartition(".")[2])


def _keys_of(section: type[Section]) -> set[str]:
    inner = (each for field in section.model_fields.values() for each in section_classes(field))
    return set(section.model_fields).union(*map(_keys_of, inner))


_KEYS = _keys_of(Config) | {"extends", "sweep", "variants", "suite", "tasks"}


def replacing_environment(config: ConfigLike, env: Any) -> dict[str, Any]:
    """The overrides that put `env` in the place of the config's."""
    return {"environment": env, "env_config": None} if is_flat(find(config).raw) else {"env.name": env}
