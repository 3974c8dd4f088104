"""A machine's config: from what was asked for, over the run that it starts from, or over its own when it reopens."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from environments.spaces.spaces import Spaces, stored_observations, stored_space
from worldmodel.config import trees
from worldmodel.config.data_frames import data_frame_at
from worldmodel.config.loading.choice import EVALUATIONS, LARGEST_REPLAY
from worldmodel.config.loading.layers import inherit, is_auto, layered
from worldmodel.config.loading.presets import presets_folder
from worldmodel.config.loading.reading import plain, read_config_file
from worldmodel.config.loading.sources import ConfigLike, as_read, find
from worldmodel.config.options.parsing import without_idle
from worldmodel.config.options.plug_ins import OBJECT_PREFIX, Trust, is_users, shown_name, untrusted
from worldmodel.config.options.schema import Config, LoopOptions
from worldmodel.config.trees import Tree
from worldmodel.datasets.tables.formats import of_data_frame
from worldmodel.errors import InputError, as_input_errors, blaming_file
from worldmodel.loop.build import check_order
from worldmodel.results.fitted import policy_config, read_fitted
from worldmodel.results.folder import RunFolder
from worldmodel.results.loading import load_beside_params, load_params
from worldmodel.results.record import Results, run_options
from worldmodel.runtime.files import replacing, write_text

PREVIEW = 32  # rows, as a controller's horizon
OF_A_PLANT = ("cost", "levels", "preview")
OF_ANY_MACHINE = ("limits", "max_change")
# What may differ when a run is opened again. The spaces are compared with those of its steps.
MAY_CHANGE = (
    *("steps", "checkpoint", "log", "report", "init_from.run", "dataset.path", "dataset.cost", "dataset.limits"),
    *(f"machine.{name}" for name in (*OF_ANY_MACHINE, "lookahead", "fallback", "background", "env", "spaces")),
    *("dataset.max_change", "dataset.levels"),
)
ONLY_AT_THE_START = ("agent.effort", "agent.memory", "dataset.path", "init_from.run")


class Asked(NamedTuple):
    """A `Trainer`'s arguments."""

    options: Tree
    problem: dict[str, Any]  # those of `OF_A_PLANT` and `OF_ANY_MACHINE` that are given
    spaces: Spaces | None
    start_from: str | None
    trust_code: bool

    @property
    def at_the_start(self) -> dict[str, Any]:
        found = {path: trees.get(self.options, path) for path in ONLY_AT_THE_START} | {"start_from": self.start_from}
        return {name: value for name, value in found.items() if value is not None}


def options_of(config: ConfigLike | None, overrides: Mapping[str, Any]) -> Tree:
    """As they are written, over all that the config extends."""
    variants = layered(
        find({} if config is None else config).with_parents(), as_read(trees.from_paths(plain(overrides)))
    )
    if variants[1:] or variants[0].sweep or trees.get(variants[0].raw, "suite"):
        raise InputError("there is one machine, so its config can have no variants, sweep or suite")
    return variants[0].raw


def first_config(asked: Asked, folder: RunFolder) -> Tree:
    """The run and the tables that it begins from are copied into its folder, so that it can always be opened again."""
    base, known = _starting_point(asked) if asked.start_from else ({}, None)
    if asked.spaces and known:
        _check_same_meaning(asked.spaces, known, str(asked.start_from))
    tree = _with_problem(inherit(base, trees.without(asked.options, "env")), asked)
    tree = trees.merge({"steps": Config.model_fields["steps"].default}, tree) | {"num_seeds": 1}
    if not (asked.spaces or known or trees.get(tree, "dataset") or trees.get(tree, "machine.spaces")):
        raise InputError("a new Trainer needs observation_space and action_space, or a run to start_from")
    if (spaces := asked.spaces or known) and not _is_plant(tree):
        tree = trees.merge(tree, {"machine": {"spaces": spaces.to_json()}})
    tree = trees.merge({"report": {"task": shown_name(trees.get(tree, "machine.env.name") or "the machine")}}, tree)
    return _with_own_copies(tree, folder.origin)


def reopened_config(asked: Asked, folder: RunFolder) -> Tree:
    """The stored one, with what was asked for over it, so that the caller can see what that would change."""
    stored = as_read(read_config_file(folder.config))
    if trees.get(stored, "machine") is None:
        raise InputError(f"{folder.path} holds a run that is no machine's; choose another folder, and start_from it")
    options = trees.without(asked.options, "env", "num_seeds", "init_from", *ONLY_AT_THE_START)
    options = trees.without(options, "agent.kind") if is_auto(options) else options
    if asked.spaces and not _is_plant(stored):
        options = trees.merge(options, {"machine": {"spaces": asked.spaces.to_json()}})
    for name in OF_ANY_MACHINE:  # new limits replace all the old ones
        if name in asked.problem or trees.has(options, f"machine.{name}") or trees.has(options, f"dataset.{name}"):
            stored = trees.without(stored, f"machine.{name}", f"dataset.{name}")
    tree = _with_problem(trees.merge(stored, options), asked)
    _check_code(tree, asked)
    return _with_paths_in(tree, folder.origin.path)


def _with_paths_in(tree: Tree, origin: Path) -> Tree:
    """The folder may have been moved since its copies were made."""

    def moved(path: str) -> str:
        return str(origin / Path(path).name) if Path(path).parent.name == origin.name else path

    if paths := trees.get(tree, "dataset.path"):
        paths = moved(paths) if isinstance(paths, str) else list(map(moved, paths))
        tree = trees.merge(tree, {"dataset": {"path": paths}})
    return trees.merge(tree, {"init_from": {"run": str(origin)}}) if tree.get("init_from") else tree


def unlike(first: Spaces, second: Spaces) -> str | None:
    """Which of them differ, in words."""
    if stored_observations(first.observations) != stored_observations(second.observations):
        return "observations"
    if stored_space(first.actions.own) != stored_space(second.actions.own):
        return "actions"
    return "masks" if bool(first.masks) != bool(second.masks) else None


def _is_plant(tree: Tree) -> bool:
    return trees.get(tree, "agent.kind") == "dpc"


def _with_problem(tree: Tree, asked: Asked) -> Tree:
    """A plant's limits are part of the problem that its policy solves, and so lie under `dataset`."""
    machine = trees.get(tree, "machine") or {}
    if not _is_plant(tree):
        if given := [name for name in OF_A_PLANT if name in asked.problem]:
            raise InputError(f"{given[0]}: is for a Trainer that starts from a table's fitted model")
        return tree | {"machine": trees.merge(machine, asked.problem)}
    moved = {name: machine[name] for name in OF_ANY_MACHINE if machine.get(name) is not None}
    tree = tree | {"machine": trees.without(machine, *OF_ANY_MACHINE)}
    return trees.merge(tree, {"dataset": trees.merge(moved, asked.problem)})


def _starting_point(asked: Asked) -> tuple[Tree, Spaces | None]:
    """The options that follow from the run to start from, and the spaces that it had, if it was trained in any."""
    source = RunFolder.holding(os.path.abspath(Path(str(asked.start_from)).expanduser()))  # noqa: PTH100
    if not source.params.is_file():
        raise InputError(f"start_from: {asked.start_from} is no run folder, as it has no params.pkl")
    results, steps = load_beside_params(source), asked.options.get("steps", Config.model_fields["steps"].default)
    steps = steps if type(steps) in (int, float) else 1  # which is refused later
    online = read_config_file(presets_folder() / "auto" / "in-a-model.json")["on a machine"]
    spaces = None
    if read_fitted(source):
        tree = trees.without(policy_config(source.path), "steps", "loop.buffer_size")
        if tree["dataset"]["inputs"] and not trees.get(asked.options, "machine.env"):  # few environments look ahead
            tree["dataset"]["preview"] = PREVIEW
        tree = trees.merge(tree, online["state_space" if _is_plant(tree) else "ensemble"])
    else:
        tree, spaces = _of_a_policy(results, source)
        tree = trees.merge(tree, online["state_space"]) if _is_plant(tree) else tree
        _check_code(_with_problem(trees.merge(tree, asked.options), asked), asked)
    if is_auto(tree):
        return tree, spaces
    loop, least = tree["loop"], tree["agent"].get("window_length", 1)
    loop["learning_starts"] = min(loop["learning_starts"], max(int(steps) // 10, least))
    loop["buffer_size"] = min(max(int(steps), LoopOptions().buffer_size), LARGEST_REPLAY)
    return trees.merge(tree, {"eval": {"every": max(int(steps) // EVALUATIONS, 1)}}), spaces


def _of_a_policy(results: Results, source: RunFolder) -> tuple[Tree, Spaces | None]:
    """Its first run goes on learning as it did, with as many updates for each step, but with no random actions."""
    run, meta = results["runs"][0], results["meta"]
    options = without_idle(run_options(results["config"], run))
    if options.get("population") or options["agent"]["kind"] == "model_only":
        raise InputError(f"start_from: {source.path} holds no single policy, and no model that `fit` made")
    loop = trees.without(options["loop"], "num_envs", "devices_per_run", "bursts", "random_steps")
    loop["steps_per_iter"] *= options["loop"]["num_envs"]
    parts = [name for name, part in (load_params(source.params)[0] or {}).items() if jax.tree.leaves(part)]
    tree = {name: options[name] for name in ("agent", "precision", "dataset", "migrated") if options.get(name)}
    tree |= {"loop": loop, "init_from": {"run": str(source.path), "parts": parts}}
    machine = trees.without(options.get("machine") or {}, "env", "fallback", "background", "handover")
    stored = machine.get("spaces") or next(
        (x.get("spaces") for x in meta.get("tasks", []) if x["env"] == options["env"]), None
    )
    with blaming_file(source.results):
        return tree | {"machine": machine}, Spaces.from_json(stored) if stored else None


def _check_same_meaning(given: Spaces, known: Spaces, source: str) -> None:
    """Parameters would fit other bounds, or another order of entries, and silently mean something else."""
    check_order("start_from", given, known)
    now, then = given.actions, known.actions
    if not (np.array_equal(now.low, then.low) and np.array_equal(now.high, then.high)):
        raise InputError(f"start_from: the actions of {source} are {then.in_words()}, but these are {now.in_words()}")


def _check_code(tree: Tree, asked: Asked) -> None:
    """What a stored run names is imported only if the caller names it too, or trusts it."""
    trust = Trust(asked.trust_code, [value for _, value in trees.leaves(asked.options | asked.problem)])
    for path, value in trees.leaves(tree):
        is_code = path.startswith("agent.") or path in ("dataset.cost", "dataset.reward", "machine.fallback")
        if not (is_code and isinstance(value, str) and is_users(value)) or value == trees.get(asked.options, path):
            continue
        if value.startswith(OBJECT_PREFIX):
            raise InputError(f"{path}: was a Python object ({shown_name(value)}); pass it again")
        with as_input_errors(f"{path}: "):
            if trust.load(value) is None:
                raise InputError(untrusted(value))


def _with_own_copies(tree: Tree, origin: RunFolder) -> Tree:
    if isinstance(run := trees.get(tree, "init_from.run"), str) and (source := RunFolder.holding(run)).params.is_file():
        for name in ("config", "results", "params", "fitted"):
            if getattr(source, name).is_file():
                _copy(getattr(source, name), getattr(origin, name))
        tree = trees.merge(tree, {"init_from": {"run": str(origin.path)}})
    if not isinstance(given := trees.get(tree, "dataset.path"), str | list):
        return tree
    paths, changes = [given] if isinstance(given, str) else list(given), {}
    for number, path in enumerate(paths):
        with blaming_file(path):
            frame, file = data_frame_at(str(path)), Path(str(path)).expanduser()
        if frame is not None:
            paths[number], changes = str(origin.path / f"log-{number}.csv"), {"decimal": ".", "encoding": None}
            write_text(Path(paths[number]), of_data_frame(frame).frame.to_csv(index=False))
        elif file.is_file() and trees.get(tree, "dataset.observations"):
            paths[number] = str(origin.path / f"log-{number}{file.suffix}")
            _copy(file, Path(paths[number]))
        elif file.exists():
            paths[number] = str(file.absolute())
    return trees.merge(tree, {"dataset": changes | {"path": paths if paths[1:] else paths[0]}})


def _copy(source: Path, target: Path) -> None:
    with blaming_file(source), source.open("rb") as old, replacing(target) as new:
        shutil.copyfileobj(old, new)
