"""Joining the results of shards, or of several seeds of one config."""

import json
from collections import Counter
from itertools import combinations

import numpy as np

from worldmodel.config import trees
from worldmodel.config.trees import Tree
from worldmodel.errors import InputError
from worldmodel.results.diagnosis import findings
from worldmodel.results.identity import BOOKKEEPING, CHECKSUMS, Identities, changes, set_ups
from worldmodel.results.record import FORMAT, NOTES, Results, padded


def merge_results(named: list[tuple[str, Results]]) -> tuple[Results, list[tuple[int, int]]]:
    """The results in the order of an unsharded experiment, and each run's (source, id there)."""
    sources = [results for _, results in named]
    _check_one_experiment(named)
    point_number = {_point(**point): number for number, point in enumerate(set_ups(sources[0]["config"]))}
    origins: dict[tuple[int, int, int], tuple[int, int]] = {}
    for source, (name, results) in enumerate(named):
        for run_id, run in enumerate(results["runs"]):
            point = point_number.setdefault(_point(run["variant"], run["sweep"]), len(point_number))
            identity = (point, run["seed"], run["index"])
            if identity in origins:
                other = named[origins[identity][0]][0]
                raise InputError(f"{other} and {name} both hold run {run['index']} of seed {run['seed']}")
            origins[identity] = (source, run_id)
    order = [origins[identity] for identity in sorted(origins)]

    length = max(len(results["metrics"]["steps"]) for results in sources)
    metrics: dict[str, np.ndarray] = {}
    for run_id, (source, old_id) in enumerate(order):
        for name, values in sources[source]["metrics"].items():
            shape = (length, len(order), *values.shape[2:])
            metrics[name] = padded(metrics[name], shape) if name in metrics else np.full(shape, np.nan)
            metrics[name][:, run_id] = padded(values[:, old_id], metrics[name][:, run_id].shape)
    runs = [sources[source]["runs"][run_id] for source, run_id in order]
    config = max((results["config"] for results in sources), key=lambda config: config.get("num_seeds", 0))
    meta = _merged_meta(sources)
    merged = {"format": FORMAT, "config": config, "meta": meta, "runs": runs, "metrics": metrics}
    meta["findings"] = findings(merged) if meta["finished"] else []  # they name runs by their ids, which have changed
    return merged, order


def differing_between(metas: list[Tree], kind: str) -> list[str]:
    """The user's modules (`code`) or the packages (`versions`) of which these results had more than one version."""
    versions = {item for meta in metas for item in meta.get(kind, {}).items()}
    return sorted(name for name, count in Counter(name for name, _ in versions).items() if count > 1)


def _check_one_experiment(named: list[tuple[str, Results]]) -> None:
    metas = [results["meta"] for _, results in named]
    distinct: dict[str, tuple[str, Results]] = {}  # shards are many, and nearly always alike
    for name, results in named:
        known = [results["meta"].get(key) for key in ("tasks", "datasets", "init_from")]
        distinct.setdefault(repr([trees.without(results["config"], "seed"), known]), (name, results))
    if len(distinct) == 1:
        return
    identities = {name: Identities(each["config"], each["meta"], metas) for name, each in distinct.values()}
    for first, second in combinations(identities, 2):
        changed = [key for key in changes(identities[first], identities[second]) if not _is_bookkeeping(key)]
        if files := [CHECKSUMS[key] for key in changed if key in CHECKSUMS]:
            raise InputError(f"{first} and {second} have the same {files[0]}, but read different data from it")
        if changed:
            raise InputError(f"{first} and {second} have different configs: {', '.join(changed)}")


def _is_bookkeeping(path: str) -> bool:
    return path.partition(".")[0] in BOOKKEEPING


def _point(variant: str | None, sweep: Tree) -> str:
    return json.dumps([variant, sweep], sort_keys=True)


def _merged_meta(sources: list[Results]) -> Tree:
    metas = [results["meta"] for results in sources]
    meta = dict(metas[0])
    for name in ("compile_seconds", "training_seconds"):
        meta[name] = sum(other.get(name, 0.0) for other in metas)
    for name in ("datasets", "init_from"):
        meta[name] = {path: each for other in metas for path, each in other.get(name, {}).items()}
    meta["tasks"] = list({repr(task): task for other in metas for task in other.get("tasks", [])}.values())
    for name in NOTES:
        meta[name] = list(dict.fromkeys(note for other in metas for note in other.get(name, [])))
    if mixed := differing_between(metas, "versions"):
        note = f"runs were trained with more than one version of {', '.join(mixed)}"
        meta["warnings"] = list(dict.fromkeys([*meta["warnings"], note]))
    meta["checkpointed"] = []  # the checkpoints stay with the sources
    differing = differing_between(metas, "code")
    meta["code_edited"] = sorted({*differing, *(name for other in metas for name in other.get("code_edited", []))})
    # Shards can be merged a few at a time, so which are present is remembered.
    shards = sorted(tuple(shard) for other in metas for shard in other.get("shards", []))
    copies = Counter(shards)
    whole = all(copies[(index + 1) % count, count] == copies[index, count] for index, count in shards)
    finished = [other.get("finished", True) for other in metas]
    return meta | {"shards": [] if whole else [list(shard) for shard in shards], "finished": all(finished)}
