"""Results as tables for other tools."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from worldmodel.analysis.sources import ResultsLike, checked_output, named_results
from worldmodel.errors import InputError
from worldmodel.results.paper import to_paper_results
from worldmodel.results.record import Results
from worldmodel.runtime.files import replacing, write_pickle

FORMATS = {".csv": "csv", ".npz": "npz", ".out": "paper"}


def to_dataframe(results: ResultsLike) -> pd.DataFrame:
    """A row per run and evaluation: who the run is, a column per swept option, and the metrics.

    Args:
        results: What `train` or `load` returns, or a run's path. With a list of either, or a dict of them by name,
            a first column `source` names each.

    Example:
        worldmodel.to_dataframe("runs/sweep").groupby("steps").score.mean()
    """
    frames = {name: _frame(each) for name, each in named_results(results).items()}
    if len(frames) == 1:
        return frames.popitem()[1]
    return pd.concat(frames, names=["source", None]).reset_index("source").reset_index(drop=True)


def export(
    results: ResultsLike, output: str | os.PathLike[str], format: str | None = None, *, overwrite: bool = False
) -> None:
    """`format` is csv, npz or paper; by default the ending of `output` decides."""
    path = Path(output).expanduser()
    format = format or FORMATS.get(path.suffix.lower())
    if format not in FORMATS.values():
        raise InputError("--format must be csv, npz, paper or onnx, unless the file ends in .csv, .npz, .out or .onnx")
    if path.name in ("results.pkl", "params.pkl", "config.json", "metrics.jsonl"):
        raise InputError(f"{path.name} is the name of a run's own file; choose another")
    checked_output(path, (), "export", overwrite, results)
    named = named_results(results)
    if format != "csv" and len(named) > 1:
        raise InputError(f"the {format} format holds one run folder; `merge` them first")
    first = next(iter(named.values()))
    if format == "paper":
        write_pickle(path, to_paper_results(first), "export")
        return
    with replacing(path, "export") as file:
        if format == "npz":
            np.savez_compressed(file, allow_pickle=False, **_arrays(first))
        else:
            inert_text(to_dataframe(named)).to_csv(file, index=False)


def _frame(results: Results) -> pd.DataFrame:
    runs = pd.DataFrame(
        {"run": run_id, **{key: run[key] for key in ("seed", "index", "variant", "status")}}
        | {f"sweep.{key}" if key in results["metrics"] else key: _cell(value) for key, value in run["sweep"].items()}
        for run_id, run in enumerate(results["runs"])
    )
    run_id, row = np.nonzero(np.isfinite(results["metrics"]["steps"]).T)
    columns: dict[str, np.ndarray] = {}
    for name, values in results["metrics"].items():  # a value for each member gets a column for each
        cells = values[row, run_id]
        columns |= {name: cells} if cells.ndim == 1 else {f"{name}_{member}": x for member, x in enumerate(cells.T)}
    metrics = pd.DataFrame(columns)
    return pd.concat([runs.iloc[run_id].reset_index(drop=True), metrics.astype({"steps": int})], axis=1)


def _cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, dict | list) else value


def inert_text(frame: pd.DataFrame) -> pd.DataFrame:
    """A spreadsheet would run text that starts like a formula; after an apostrophe it stays text."""

    def inert(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r"))
        return f"'{value}" if is_formula and not re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", value) else value

    columns = [x if pd.api.types.is_numeric_dtype(x) else x.map(inert) for _, x in frame.items()]
    return pd.concat(columns, axis=1).rename(columns=inert, index=inert if frame.index.dtype.kind == "O" else None)


def _arrays(results: Results) -> dict[str, Any]:
    """Each metric [N, R], who the runs are [R], and the config as JSON."""
    runs = results["runs"]
    return results["metrics"] | {
        "run_seed": [run["seed"] for run in runs],
        "run_index": [run["index"] for run in runs],
        "run_variant": [run["variant"] or "" for run in runs],
        "run_status": [run["status"] for run in runs],
        "run_sweep": [json.dumps(run["sweep"]) for run in runs],
        "config": json.dumps(results["config"]),
    }
