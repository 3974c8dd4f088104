"""`export`, which loads JAX only for ONNX."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from worldmodel.analysis.export import export as export_metrics
from worldmodel.analysis.sources import ResultsLike
from worldmodel.errors import InputError


def export(
    results: ResultsLike,
    output: str | os.PathLike[str],
    format: str | None = None,
    *,
    overwrite: bool = False,
    part: str | None = None,
    run: int | None = None,
    member: int | None = None,
    env: Any = None,
    plug_ins: Iterable[Any] = (),
    trust_code: bool = False,
) -> None:
    """Write metrics as a table, or one run's policy or model as an ONNX file.

    Args:
        results: Run folders, or loaded results. ONNX takes one run folder.
        output: The file to write.
        format: "csv", "npz" or "paper" for the metrics, or "onnx". By default, the ending of `output` decides.
        overwrite: Whether `output` may replace a file that `export` did not write.
        part: For ONNX, "policy" or "model". By default, the policy if there is one.
        run: For ONNX, the run's id. By default, 0.
        member: For ONNX, which of a population. By default, the one with the best last score.
        env: For ONNX, the environment again, if the run was given it as a Python object.
        plug_ins: For ONNX, the classes again, if the run was given them as Python objects.
        trust_code: Whether to import the modules that the stored config names.
    """
    path = Path(output).expanduser()
    if (format or path.suffix.lower().removeprefix(".")) != "onnx":
        if (part, run, member) != (None, None, None):
            raise InputError("--part, --run and --member are for ONNX files; a table holds all runs' metrics")
        if env is not None or list(plug_ins):
            raise InputError("env and plug_ins are for ONNX files; they have no effect on a table of metrics")
        return export_metrics(results, path, format, overwrite=overwrite)
    folders: Any = results if isinstance(results, list | tuple) else [results]
    if len(folders) != 1 or not isinstance(folders[0], str | os.PathLike):
        raise InputError("an ONNX file is made from one run folder")
    from worldmodel.trained.exporting.onnx_files import export_onnx
    from worldmodel.trained.stored import StoredRun

    changes = {} if env is None else {"env.name": env}
    stored = StoredRun(folders[0], changes, trust_code, None, plug_ins, own_changes={"precision": "float32"})
    export_onnx(stored, path, part, run or 0, member, overwrite)
