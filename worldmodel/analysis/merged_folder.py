"""Writing shards, or several seeds of one config, as one run folder."""

import os
import shutil
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from worldmodel.analysis.plots import plot_progress
from worldmodel.errors import InputError
from worldmodel.results.folder import RunFolder
from worldmodel.results.loading import load_beside_params, load_params, stored_params
from worldmodel.results.merging import merge_results
from worldmodel.results.outputs import replacing_run
from worldmodel.results.record import Results, json_lines
from worldmodel.runtime.files import write_json, write_pickle, write_text, writing


def merge(
    runs: Sequence[str | os.PathLike[str]], output: str | os.PathLike[str] | None = None, *, overwrite: bool = False
) -> Results:
    """Join shards, or several seeds of one config, and return their results. Checkpoints stay with the shards.

    Args:
        runs: Run folders. A folder of shards stands for all of them.
        output: The run folder to write, if any.
        overwrite: Replace the run that is there.
    """
    folders = [shard for run in map(RunFolder.holding, runs) for shard in run.shards() or [run]]
    if not folders:
        raise InputError("there is nothing to merge")
    results, origins = merge_results([(str(folder.path), load_beside_params(folder)) for folder in folders])
    if shards := results["meta"]["shards"]:
        warnings.warn(f"only {len(shards)} of {shards[0][1]} shards are here", stacklevel=2)
    if not results["meta"]["finished"]:
        warnings.warn("some of these runs have not finished", stacklevel=2)
    if edited := results["meta"]["code_edited"]:
        warnings.warn(f"these runs were trained with more than one version of {', '.join(edited)}", stacklevel=2)
    if output is None:
        return results

    target = RunFolder(output)
    if target.path.resolve() in {folder.path.resolve() for folder in folders}:
        raise InputError(f"{target.path} is one of the runs to merge; choose another --output")
    params: list[Any] = [load_params(folder.params) if folder.params.is_file() else None for folder in folders]
    target.check_writable()
    with target.locked():
        if not overwrite and (found := target.contents() + target.replacement.contents()):
            raise InputError(f"{found[0]} exists; choose another --output, or pass --overwrite")
        with replacing_run(target) as new:
            write_text(new.metrics, _metric_lines(results))
            write_pickle(new.params, stored_params([params[i] and params[i][run_id] for i, run_id in origins]))
            for run_id, (source, old_id) in enumerate(origins):
                _copy_run_files(folders[source], old_id, new, run_id)
            plot_progress(results, new.curve)
            write_pickle(new.results, results)
            write_json(new.config, results["config"])
    return results


def _metric_lines(results: Results) -> str:
    """Runs that were evaluated at the same steps share their lines."""
    metrics, together = results["metrics"], dict[bytes, list[int]]()
    for run_id, steps in enumerate(metrics["steps"].T):
        together.setdefault(steps[np.isfinite(steps)].tobytes(), []).append(run_id)
    lines = []
    for run_ids in together.values():
        evaluated: Any = np.isfinite(metrics["steps"][:, run_ids[0]])
        lines.append(json_lines(run_ids, {name: values[evaluated][:, run_ids] for name, values in metrics.items()}))
    return "".join(lines)


def _copy_run_files(source: RunFolder, old_id: int, target: RunFolder, run_id: int) -> None:
    for file_of in (RunFolder.snapshot, RunFolder.video):
        old, new = file_of(source, old_id, 0), file_of(target, run_id, 0).parent
        for file in old.parent.glob(f"*{old.suffix}"):
            if file.stem.isdecimal():  # any other is the user's
                with writing(new):
                    new.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(file, new)
