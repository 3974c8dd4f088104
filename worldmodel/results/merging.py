"""Joining the results of shards, or of several seeds of one config."""

import json
from collections import Counter
from itertools import product

import numpy as np

from worldmodel.config import trees
from worldmodel.config.plan import upgraded
from worldmodel.config.trees import Tree
from worldmodel.errors import InputError
from worldmodel.results.record import FORMAT, Results, padded, variant_options


def merge_results(named: list[tuple[str, Results]]) -> tuple[Results, list[tuple[int, int]]]:
    """The results in the order of an unsharded experiment, and each column's (source, column there)."""
    (first_name, first), sources = named[0], [results for _, results in named]
    for name, results in named[1:]:
        if _comparable(first["config"]) == _comparable(results["config"]):
            continue
        if changed := trees.changed_paths(*(_comparable(upgraded(each["config"])) for each in (first, results))):
            raise InputError(f"{first_name} and {name} have different configs: {', '.join(changed)}")
    point_number = {point: number for number, point in enumerate(_points(first["config"]))}
    origins: dict[tuple[int, int, int], tuple[int, int]] = {}
    for source, (name, results) in enumerate(named):
        for column, run in enumerate(results["runs"]):
            point = point_number.setdefault(_point(run["variant"], run["sweep"]), len(point_number))
            identity = (point, run["seed"], run["index"])
            if identity in origins:
                other = named[origins[identity][0]][0]
                raise InputError(f"{other} and {name} both hold run {run['index']} of seed {run['seed']}")
            origins[identity] = (source, column)
    order = [origins[identity] for identity in sorted(origins)]

    length = max(len(results["metrics"]["steps"]) for results in sources)
    metrics: dict[str, np.ndarray] = {}
    for column, (source, old_column) in enumerate(order):
        for name, values in sources[source]["metrics"].items():
            shape = (length, len(order), *values.shape[2:])
            metrics[name] = padded(metrics[name], shape) if name in metrics else np.full(shape, np.nan)
            metrics[name][:, column] = padded(values[:, old_column], metrics[name][:, column].shape)
    runs = [sources[source]["runs"][column] for source, column in order]
    config = max(sources, key=lambda results: results["config"].get("num_seeds", 0))["config"]
    return {"format": FORMAT, "config": config, "meta": _merged_meta(sources), "runs": runs, "metrics": metrics}, order


def _comparable(config: Tree) -> Tree:
    """Without what only says which runs there are, or how they are stored."""
    variants = {label: _comparable(own) for label, own in config.get("variants", {}).items()}
    return trees.without(config, "seed", "num_seeds", "checkpoint", "log") | (
        {"variants": variants} if variants else {}
    )


def _points(config: Tree) -> list[str]:
    points = []
    for variant in config.get("variants", [None]):
        sweep = variant_options(config, variant).get("sweep", {})
        points += [_point(variant, dict(zip(sweep, values, strict=True))) for values in product(*sweep.values())]
    return points


def _point(variant: str | None, sweep: Tree) -> str:
    return json.dumps([variant, sweep], sort_keys=True)


def _merged_meta(sources: list[Results]) -> Tree:
    metas = [results["meta"] for results in sources]
    meta = dict(metas[0])
    for name in ("compile_seconds", "training_seconds"):
        meta[name] = sum(other.get(name, 0.0) for other in metas)
    meta["datasets"] = {path: each for other in metas for path, each in other.get("datasets", {}).items()}
    versions = {(name, checksum) for other in metas for name, checksum in other.get("code", {}).items()}
    differing = [name for name, count in Counter(name for name, _ in versions).items() if count > 1]
    meta["code_edited"] = sorted({*differing, *(name for other in metas for name in other.get("code_edited", []))})
    # Shards can be merged a few at a time, so which are present is remembered.
    shards = sorted(tuple(shard) for other in metas for shard in other.get("shards", []))
    counts = Counter(count for _, count in shards)
    whole = all(present % count == 0 for count, present in counts.items())
    finished = [other.get("finished", True) for other in metas]
    return meta | {"shards": [] if whole else [list(shard) for shard in shards], "finished": all(finished)}
