"""Configs, results and fits of earlier releases, brought to today's form when they are opened. No file is changed.

Two releases wrote format 1. The first recorded no `edition`, or 1; the second recorded 2.
"""

import copy
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from worldmodel.errors import InputError
from worldmodel.migrations.spaces import FIRST_SPACES, FORMERLY

Tree = dict[str, Any]

# A run that is resumed takes these from its stored config, unless the user sets them. To change a default, list it.
_CHANGED_DEFAULTS = ("agent.model.terminal_mask", "agent.model.normalize_data", "eval.step_cap", "migrated")
_FIRST_DEFAULTS = {"agent.model.terminal_mask": "kl", "eval.step_cap": 100, "migrated": FIRST_SPACES}
# The environments that every release reads alike.
_OWN_TASKS = ("PanFlute", "ButtonGrid", "ProcMaze", "OpenGrid", "PointMaze", "Reacher", "Pusher")
_LIBRARIES = ("gymnax/", "brax/", "playground/", "atari/")
_FALLBACK = "max_usual_disagreement"
_SWEPT_FALLBACK = f"agent.model.{_FALLBACK}"
_REMOVED = {
    "legacy_spaces": "A stored run goes on reading its spaces as it did, and a new run reads masks, wrappers and "
    "whole actions",
    _FALLBACK: "The model is never switched off now; for a learner on real rows alone, set agent.imagine to false",
}


def migrated_config(config: Tree) -> Tree:
    """Any config that is read. The second release spelled all its options out in each one that it stored."""
    named = [option for option in _REMOVED if any(path.lower().endswith(option) for path, _ in _leaves(config))]
    if not named:
        return config
    if not {"checkpoint", "log"} <= set(config):  # so it was written by hand
        raise InputError(f"{named[0]}: is no longer an option, so leave it out. {_REMOVED[named[0]]}")
    return _with_spaces(_with_suites(_without_fallback(config)))


def _without_fallback(value: Any) -> Any:
    """Of any part of a stored run. A sweep over the option keeps its points, which then differ only by name."""
    if isinstance(value, list):
        return list(map(_without_fallback, value))
    if not isinstance(value, dict):
        return value
    kept = {key: _without_fallback(inner) for key, inner in value.items() if key != _FALLBACK}
    if _SWEPT_FALLBACK in kept:
        swept, name = kept[_SWEPT_FALLBACK], f"{FORMERLY}{_FALLBACK}={{}}".format
        kept[_SWEPT_FALLBACK] = list(map(name, swept)) if isinstance(swept, list) else name(swept)
    return {"migrated" if key == _SWEPT_FALLBACK else key: inner for key, inner in kept.items()}


def _with_suites(config: Tree) -> Tree:
    """The second release's suite `control` is today's `playground`."""
    if not any(str(name).startswith("playground/") for name in _values(config, "env.name")):
        return config
    config = copy.deepcopy(config)
    for options in (config, *config.get("variants", {}).values()):
        if (options.get("report") or {}).get("suite") == "control":
            options["report"]["suite"] = "playground"
    return config


def _with_spaces(config: Tree) -> Tree:
    def renamed(options: Tree) -> Tree:
        others = {key: value for key, value in options.items() if key != "legacy_spaces"}
        needs_wrapper = options.get("legacy_spaces") and _may_read_otherwise(config)
        return others | {"migrated": FIRST_SPACES} if needs_wrapper else others

    variants = {label: renamed(variant) for label, variant in config.get("variants", {}).items()}
    return renamed(config) | ({"variants": variants} if variants else {})


def migrated_run(stored: Tree) -> Tree:
    """The content of `results.pkl` or of `waves.json`."""
    if stored.get("format", 1) > 1 or "meta" not in stored:
        return stored
    stored = _without_fallback(stored)
    meta = stored["meta"]
    config = _of_edition(meta.pop("edition", 1), stored["config"])
    meta["datasets"] = {path: _dataset(old) for path, old in meta.get("datasets", {}).items()}
    meta["tasks"] = [{key: task[key] for key in ("env", "defaults", "window")} for task in meta.get("tasks", [])]
    return stored | {"format": 2, "config": config, "meta": meta}


def migrated_paper_config(stored: Tree, config: Tree) -> Tree:
    """The nested `config` of the `.out` file that holds `stored`. The paper's own code wrote no format."""
    return _of_edition(int(stored.get("edition", 1)), config) if stored.get("format") == 1 else config


def migrated_fit(fitted: Tree) -> Tree:
    """The content of `fitted.json`. What an earlier format did not measure widens no interval."""
    if fitted["format"] > 2:
        return fitted
    fitted = fitted | {"habit": None, "levels": None}
    if fitted["format"] > 1:
        return fitted
    zeros = [[0.0] * len(row) for row in fitted["widths"]]
    return fitted | {"format": 2, "step": None, "spreads": zeros, "changes": zeros[0], "low": None, "high": None}


def defaults_to_keep(stored: Tree) -> dict[str | None, Tree]:
    """For each variant of a migrated run: by dotted path, its values of the options whose defaults have changed."""
    if "config" not in stored:  # the first release's waves.json
        return {run["variant"]: _FIRST_DEFAULTS for run in stored["runs"]}
    kept = {}
    for label, variant in stored["config"].get("variants", {None: {}}).items():
        options = dict(_leaves(stored["config"])) | dict(_leaves(variant))
        kept[label] = {path: options[path] for path in _CHANGED_DEFAULTS if options.get(path) is not None}
    return kept


def _of_edition(edition: int, config: Tree) -> Tree:
    """With what the first release did written in, wherever the option for it has an effect."""
    is_complete = edition > 1 or _values(config, "legacy_spaces")  # as when the second release has resumed it
    if is_complete or "environment" in config:  # a flat config has no such options
        return migrated_config(config)
    config = copy.deepcopy(config)
    if "latent" in _values(config, "agent.model.kind") or _values(config, "agent.model.learn_obs_std"):  # a subclass
        config.setdefault("agent", {}).setdefault("model", {}).setdefault("terminal_mask", "kl")
    if None in (_values(config, "eval.max_steps") or [None]):
        config.setdefault("eval", {}).setdefault("step_cap", 100)
    return config | {"migrated": FIRST_SPACES} if _may_read_otherwise(config) else config


def _may_read_otherwise(config: Tree) -> bool:
    names = map(str, _values(config, "env.name"))
    are_alike = all(name in _OWN_TASKS or name.startswith(_LIBRARIES) for name in names)
    return not are_alike or bool(_values(config, "dataset.path"))


def _dataset(old: Tree) -> Tree:
    """Format 1 summed up what the agent saw. The second release added the data's `own` spaces."""
    is_discrete = isinstance(old["actions"], int)
    if "own" in old:
        spaces = json.loads(old["own"])
    else:
        observations = {"type": "Box", "shape": old["obs_shape"], "low": "-inf", "high": "inf"}
        actions = {"type": "Discrete", "n": old["actions"]} if is_discrete else _box(*old["actions"])
        spaces = {"observations": observations | {"dtype": old["obs_dtype"]}, "actions": actions, "mask": None}
    mask = spaces["mask"] and {"shape": spaces["mask"], "dtype": "bool"}
    spaces |= {"dtype": old["obs_dtype"], "discrete": is_discrete, "mask": mask, "frames": None}
    return {"checksum": old["checksum"], "reference_scores": old.get("reference_scores"), "spaces": json.dumps(spaces)}


def _box(low: Any, high: Any) -> Tree:
    return {"type": "Box", "shape": np.shape(low), "low": low, "high": high}


def _values(config: Tree, option: str) -> list[Any]:
    """All that an option takes, in any variant and at any point of a sweep."""
    return [value for path, value in _leaves(config) if f".{path}".endswith(f".{option}")]


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, path)
    else:
        yield path, value
