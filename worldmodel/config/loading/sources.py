"""Finding a config (a dict, a file or a preset) and following its `extends`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from environments.names import match_name, suggest
from worldmodel.config import trees
from worldmodel.config.loading.flat import clean_flat, is_flat, to_nested
from worldmodel.config.loading.layers import inherit
from worldmodel.config.loading.presets import presets
from worldmodel.config.loading.reading import MAX_DEPTH, plain, read_config_file
from worldmodel.config.trees import Tree
from worldmodel.errors import InputError, brief

ConfigLike = Tree | str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    raw: Tree
    name: str  # of the default run folder
    folder: Path  # against which a relative `extends` is read
    trail: tuple[str, ...]  # the configs that led here, to notice a cycle

    def parent(self, reference: Any) -> Tree:
        """The config that `"extends": reference` stands for here, with its own parents merged in."""
        if reference is None:
            return {}
        if not isinstance(reference, str):
            raise InputError(f"extends: must be a preset or a file, not {brief(reference)}")
        source = find(reference, self)
        if is_flat(source.raw):
            flat, problems = clean_flat(source.raw)
            if problems:
                raise InputError(*(f"{reference}: {problem}" for problem in problems))
            return to_nested(flat)
        return inherit(source.parent(trees.get(source.raw, "extends")), source.own())

    def own(self) -> Tree:
        """Without `extends`. A variant's `extends` is read now, while the folder it is relative to is known."""
        own = trees.without(self.raw, "extends", "$schema")  # the latter is for editors
        variants = trees.get(own, "variants")
        if not isinstance(variants, dict):
            return own
        read = {
            label: {"extends": self.parent(trees.get(variant, "extends"))}
            for label, variant in variants.items()
            if trees.has(variant, "extends")
        }
        return trees.merge(own, {"variants": read})


def find(config: ConfigLike, child: Source | None = None) -> Source:
    if isinstance(config, dict):
        return Source(plain(config), "run", Path(), ())
    if not isinstance(config, str | os.PathLike):
        raise InputError(f"a config is a dict, a path or a preset's name, not {brief(config)}")
    trail = child.trail if child else ()
    path = (child.folder if child else Path()) / Path(config).expanduser()
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 (Path.exists raises on an overlong name)
        source = Source(read_config_file(path), path.stem, path.parent, (*trail, str(path.resolve())))
    elif preset := match_name(str(config), presets()):
        source = Source(presets()[preset], preset, Path(__file__).parent, (*trail, preset))
    elif os.path.isdir(path):  # noqa: PTH112
        raise InputError(f"{path} is a folder; give a config file, such as {path / 'config.json'}")
    else:
        hint = suggest(config, presets(), "`worldmodel list` shows the presets")
        if os.path.isfile(f"{path}.json"):  # noqa: PTH113
            hint = f"did you mean {f'{config}.json'!r}?"
        raise InputError(f"{'extends: ' if child else ''}there is no file or preset {str(path)!r}; {hint}")
    if source.trail[-1] in trail or len(trail) >= MAX_DEPTH:
        raise InputError(f"extends: never ends: {' -> '.join(source.trail)}")
    return source
