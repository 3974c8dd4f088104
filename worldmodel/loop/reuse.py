"""`init_from`: finding each run's stored parameters, and refusing those that do not fit."""

import json
import warnings
from functools import cache, reduce
from typing import Any

import jax
import numpy as np

from environments.names import match_name, suggest
from worldmodel.config import trees
from worldmodel.config.loading.plan import Run
from worldmodel.config.options.plug_ins import shown_name
from worldmodel.config.options.replay import InitFromOptions, is_within
from worldmodel.config.options.schema import Config
from worldmodel.config.trees import Tree
from worldmodel.errors import InputError
from worldmodel.results.folder import RunFolder
from worldmodel.results.loading import load_beside_params, load_params
from worldmodel.results.record import Results, run_options

# These can give parameters of the same shapes another meaning.
_ARCHITECTURE = (
    *("latent", "num_latents", "num_classes", "std_act", "obs_loss", "head_input", "reward_head", "critic_head"),
    *("normalize_data", "network.activation", "network.norm", "network.norm_position"),
)


def chosen_parts(params: Tree, options: InitFromOptions, whose: str = "this agent") -> Tree:
    """The parts of `params` that are to be loaded, nested as they are there."""
    chosen = {part: _piece(params, part, "parts", whose) for part in options.parts}
    for part in options.freeze:
        _piece(params, part, "freeze", whose)
    return reduce(trees.merge, chosen.values())


def stored_parts(runs: list[Run], specs: list[Tree | None]) -> list[Tree | None]:
    """For each run, the stored arrays that have the shapes of its spec; None where it starts afresh."""

    @cache
    def read(path: str) -> tuple[Results, list[Any]]:
        folder = RunFolder.holding(path)
        if not folder.params.is_file():
            raise InputError(f"init_from.run: {path} is no run folder, as it has no params.pkl")
        if not (results := load_beside_params(folder))["meta"].get("finished"):
            warnings.warn(f"init_from.run: {path} has not finished training", stacklevel=2)
        return results, load_params(folder.params)

    found: list[Tree | None] = []
    for run, spec in zip(runs, specs, strict=True):
        config, options = run.point.config, run.point.config.init_from
        if options is None or spec is None:
            found.append(None)
            continue
        results, params = read(options.run)
        run_id = _stored_id(results["runs"], options, run.index)
        if results["runs"][run_id]["status"] == "diverged" or params[run_id] is None:
            state = "has not started" if params[run_id] is None else "diverged"
            raise InputError(f"init_from.run: run number {run.index} of {options.run} {state}")
        parts = chosen_parts(params[run_id], options, options.run)
        _check_fit(parts, spec, run_options(results["config"], results["runs"][run_id]), config, options)
        found.append(parts)
    return found


def _piece(params: Tree, part: str, option: str, whose: str) -> Tree:
    names: list[str] = []
    for typed in part.split("."):
        known = [name for name, x in params.items() if jax.tree.leaves(x)] if isinstance(params, dict) else []
        if (name := match_name(typed, known)) is None:
            hint = suggest(typed, known) if known else f"{'.'.join(names)} has no pieces"
            raise InputError(f"init_from.{option}: {whose} has no parameters called {part}; {hint}")
        names.append(name)
        params = params[name]
    return reduce(lambda inner, name: {name: inner}, reversed(names), params)


def _stored_id(stored: list[Tree], options: InitFromOptions, number: int) -> int:
    variants = list(dict.fromkeys(run["variant"] for run in stored))
    variant = variants[0] if options.variant is None else match_name(options.variant, filter(None, variants))
    if (options.variant is None and len(variants) > 1) or (options.variant is not None and variant is None):
        raise InputError(f"init_from.variant: must name one of {options.run}'s; {suggest('', filter(None, variants))}")
    points: dict[str, list[int]] = {}
    for run_id, run in enumerate(stored):
        if run["variant"] == variant:
            points.setdefault(json.dumps(run["sweep"]), []).append(run_id)
    if (options.point is None and len(points) > 1) or (options.point or 0) >= len(points):
        listed = "; ".join(f"{place} is {point}" for place, point in enumerate(list(points)[:20]))
        raise InputError(f"init_from.point: must choose a point of {options.run}'s sweep: {listed}")
    run_ids = list(points.values())[options.point or 0]
    numbered = {stored[run_id]["index"]: run_id for run_id in run_ids}
    if len(numbered) < len(run_ids):  # merged from several seeds, whose runs are taken in order
        numbered = dict(enumerate(run_ids))
    if number not in numbered:
        raise InputError(
            f"init_from.run: {options.run} has {len(numbered)} runs, and none with the number {number}; lower num_seeds"
        )
    return numbered[number]


def _check_fit(parts: Tree, spec: Tree, stored: Tree, config: Config, options: InitFromOptions) -> None:
    problems, agent = [], config.agent.as_dict()
    found, wanted = (dict(trees.leaves(jax.tree.map(lambda x: str(list(np.shape(x))), tree))) for tree in (parts, spec))
    for part in options.parts:
        paths = [path for path in wanted | found if is_within(path.lower(), [part])]
        whole = part.partition(".")[0]
        then, now = (dict(trees.leaves(trees.get(each, whole, {}))) for each in (stored["agent"], agent))
        changed = [key for key in then if is_within(key, list(_ARCHITECTURE)) and now.get(key, then[key]) != then[key]]
        networks = [shown_name(each.get("network.kind", "mlp")).rpartition(":")[2] for each in (then, now)]
        if misfits := [path for path in paths if found.get(path) != wanted.get(path)]:
            path = misfits[0]
            reason = f"{path} is {found.get(path, 'absent')} there and {wanted.get(path, 'absent')} here"
        elif networks[0] != networks[1]:
            reason = f"agent.{whole}.network is {networks[0]} there and {networks[1]} here"
        elif changed:
            reason = f"agent.{whole}.{changed[0]} is {then[changed[0]]!r} there and {now[changed[0]]!r} here"
        else:
            continue
        problems.append(f"init_from.parts: {part} of {options.run} does not fit: {reason}")
    if problems:
        raise InputError(*problems)
    if "learner" in parts and "model" not in parts and "num_latents" in stored["agent"]["model"]:
        warnings.warn("init_from: the learner read the latents of a model that is not loaded with it", stacklevel=2)
