"""Opening stored results and parameters."""

import json
import os
import shlex
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, PositiveInt, Strict, ValidationError

from worldmodel.config import trees
from worldmodel.errors import InputError
from worldmodel.migrations.stored import migrated_run
from worldmodel.results.folder import RunFolder
from worldmodel.results.merging import merge_results
from worldmodel.results.paper import from_paper_results
from worldmodel.results.record import FORMAT, Results, run_options, variant_options
from worldmodel.results.safe_pickle import read_pickle

_RUN_KINDS: dict[str, Any] = {
    "seed": int | np.integer,
    "index": int | np.integer,
    "variant": str | None,
    "sweep": dict,
    "status": str,
}


class _Task(BaseModel, strict=True):
    env: dict[str, Any]
    defaults: dict[str, Any]
    window: int | None
    spaces: str | None = None


class _Meta(BaseModel, strict=True, arbitrary_types_allowed=True):
    """What we read of `meta`. Any of it may be absent."""

    name: str = ""
    finished: bool | np.bool_ = True
    versions: dict[str, str] = {}
    compile_seconds: float = 0
    training_seconds: float = 0
    shards: list[Annotated[tuple[int, PositiveInt], Strict(False)]] = []
    paper_config: dict[str, Any] | None = None
    datasets: dict[str, dict] = {}
    code: dict[str, int] = {}
    code_edited: list[str] = []
    tasks: list[_Task] = []
    init_from: dict[str, int] = {}
    checkpointed: list[int] = []
    env_failures: list[str] = []
    warnings: list[str] = []
    findings: list[str] = []
    auto: dict[str, dict] = {}


def load(path: str | os.PathLike[str]) -> Results:
    """Open stored results, without loading JAX or running any stored code.

    Args:
        path: A run folder, a folder of shards, a `results.pkl`, or a `.out` file of the paper.

    Returns:
        A dict of the `config`, `meta`, the `runs`, and the `metrics`, each [evaluations, runs].
    """
    folder = RunFolder(path)
    if not os.path.isdir(folder.path):  # noqa: PTH112 (never raises)
        return _load_file(folder.path)
    if not folder.results.exists():
        if folder.shards():
            return _of_shards(folder)
        if folder.is_half_replaced:
            return _load_file(folder.replacement.results)
        raise InputError(f"{folder.path} holds no results.pkl; is it a run folder, and has the run started?")
    stored, newer = _with_newer_shards(folder)
    return newer or stored


def load_beside_params(folder: RunFolder) -> Results:
    """The results that belong with the folder's own parameters, even if its shards have moved on."""
    if folder.is_half_replaced:
        with folder.locked():  # which completes the move
            pass
    return _with_newer_shards(folder)[0] if os.path.isfile(folder.results) else load(folder.path)  # noqa: PTH113


def _with_newer_shards(folder: RunFolder) -> tuple[Results, Results | None]:
    """A folder's own results; and its shards', if those are the same runs and have changed since they were merged."""
    stored = _load_file(folder.results)
    if folder.replacement.config.exists():
        warnings.warn(f"{folder.path} is being replaced; until the new run finishes, this is the old one", stacklevel=3)
    if not folder.shards():
        return stored, None
    try:
        sharded = _of_shards(folder)
    except InputError as error:
        warnings.warn(f"{folder.results} is read, and not the shards beside it: {error}", stacklevel=3)
        return stored, None
    merged, now = _curves_by_run(stored), _curves_by_run(sharded)
    if now.items() <= merged.items():
        return stored, None
    if folder.checkpoints.exists() or not merged.keys() <= now.keys():
        warnings.warn(f"{folder.results} is read, and the shards beside it hold other results", stacklevel=3)
        return stored, None
    again = f"worldmodel merge {shlex.quote(str(folder.path))} -o {shlex.quote(str(folder.path))} --overwrite"
    warnings.warn(f"the shards of {folder.path} have changed since they were merged; run: {again}", stacklevel=3)
    return stored, sharded


def _of_shards(folder: RunFolder) -> Results:
    return merge_results([(str(shard.path), load(shard.path)) for shard in folder.shards()])[0]


def _curves_by_run(results: Results) -> dict[str, bytes]:
    table = np.stack([results["metrics"][name] for name in ("steps", "seconds", "score") if name in results["metrics"]])
    return {
        json.dumps(trees.without(run, "status"), default=int): curve[np.isfinite(curve)].tobytes()
        for run, curve in zip(results["runs"], table.T, strict=True)
    }


def _load_file(file: Path) -> Results:
    stored = _read_versioned(file)
    try:
        is_papers = isinstance(stored.get("config"), SimpleNamespace)
        results = from_paper_results(stored) if is_papers else migrated_run(stored)
        _check_layout(results)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{file} is not a results file: {cause}") from error
    return results


def load_params(file: Path) -> list[Any]:
    """One tree of NumPy arrays per run; None for a run that has not started."""
    params = _read_versioned(file).get("params")
    if not isinstance(params, list):
        raise InputError(f"{file} holds no parameters")
    return params


def stored_params(params: list[Any]) -> dict[str, Any]:
    return {"format": FORMAT, "params": params}


def _read_versioned(file: Path) -> dict[str, Any]:
    stored = read_pickle(file)
    if not isinstance(stored, dict):
        raise InputError(f"{file} holds a {type(stored).__name__}, not a run's data")
    version = stored.get("format", FORMAT)
    if type(version) is not int or version > FORMAT:
        raise InputError(f"{file} has format {version!r}, newer than this release's {FORMAT}; upgrade worldmodel")
    return stored


def _check_layout(results: Results) -> None:
    runs, metrics = results["runs"], results["metrics"]
    if not (isinstance(results["config"], dict) and isinstance(results["meta"], dict) and len(runs)):
        raise TypeError("config and meta must be dicts, and there must be runs")
    try:
        _Meta.model_validate(results["meta"])
    except ValidationError as error:
        raise TypeError(f"its meta's {error.errors()[0]['loc'][0]} has the wrong type") from None
    for run in runs:
        if wrong := [key for key, kind in _RUN_KINDS.items() if not isinstance(run[key], kind)]:
            raise TypeError(f"a run's {wrong[0]} has the wrong type")
    config = results["config"]
    recorded = [results["meta"].get(name) for name in ("tasks", "datasets")]
    json.dumps([config, recorded, [run["sweep"] for run in runs]])  # raises unless every option is plain JSON
    for variant in config.get("variants", [None]):
        sweep = variant_options(config, variant).get("sweep", {})
        if not (isinstance(sweep, dict) and all(isinstance(values, list) for values in sweep.values())):
            raise TypeError("its config's sweep has the wrong type")
    for run in {repr((run["variant"], run["sweep"])): run for run in runs}.values():
        _check_options(run_options(config, run))
    shape = (len(metrics["steps"]), len(runs))
    for name, values in (("score", metrics["score"]), *metrics.items()):
        is_numbers = isinstance(values, np.ndarray) and values.dtype.kind in "fiu"
        if not is_numbers or values.shape[:2] != shape or (name in ("steps", "score") and values.ndim > 2):
            raise ValueError(f"metric {name} is not an array of {shape[0]} evaluations by {shape[1]} runs")


def _check_options(options: dict[str, Any]) -> None:
    """No more than analysis relies on."""
    kinds: dict[str, Any] = dict.fromkeys(("env", "eval", "eval.env", "agent"), dict) | {"offline_updates": int}
    if wrong := [key for key, kind in kinds.items() if not isinstance(trees.get(options, key), kind | None)]:
        raise TypeError(f"its config's {wrong[0]} has the wrong type")
