"""Keeping the run folder up to date while an experiment trains, and recording how its results were made."""

import platform
import time
import zlib
from collections.abc import Callable
from datetime import UTC, datetime
from functools import reduce
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

from environments.contract import WINDOW_STEPS
from environments.registry import default_options
from worldmodel.config.loading.plan import Plan, storable
from worldmodel.experiment.experiment import Experiment
from worldmodel.experiment.wave import Wave
from worldmodel.maths.pytrees import Params, PyTree
from worldmodel.results.folder import RunFolder
from worldmodel.results.loading import stored_params
from worldmodel.results.paper import to_paper_params, to_paper_results
from worldmodel.results.record import Record, Table, json_lines
from worldmodel.runtime.files import write_pickle, write_text, writing
from worldmodel.runtime.user_code import code_checksums

# A file that takes longer than this to write is rewritten only so often that it costs this share of the time.
CHEAP_SECONDS, WRITING_SHARE = 0.05, 0.02


class _Throttle:
    def __init__(self) -> None:
        self._not_before = 0.0

    def __call__(self, write: Callable[[], None]) -> None:
        started = time.monotonic()
        if started >= self._not_before:
            write()
            seconds = time.monotonic() - started
            self._not_before = started + (seconds / WRITING_SHARE if seconds > CHEAP_SECONDS else 0)


class Output:
    def __init__(self, folder: RunFolder, plan: Plan, record: Record) -> None:
        self.folder = folder
        self.plan = plan
        self.record = record
        self.params: list[Params] = [None] * len(record.runs)
        flat = plan.flat or {}
        self._writes_paper_params = bool(flat.get("save_params"))
        self.paper_params_every = int(flat.get("save_frequency", 10_000)) if self._writes_paper_params else None
        self._results_throttle, self._params_throttle = _Throttle(), _Throttle()

    def begin(self, waves: list[list[int]]) -> None:
        """The log of metrics is written afresh, without what a resumed run is about to repeat."""
        write_text(self.folder.metrics, "".join(json_lines(wave, self.record.table(wave)) for wave in waves))

    def evaluated(self, wave: Wave, run_ids: list[int], row: Table) -> None:
        with writing(self.folder.metrics), self.folder.metrics.open("a", encoding="utf-8") as file:
            file.write(json_lines(run_ids, row))
        if wave.program.loop.setup.config.eval.keep_params:
            for run_id, params in zip(run_ids, wave.params(), strict=True):
                write_pickle(self.folder.snapshot(run_id, int(row["steps"][0, 0])), stored_params([params]))

        def write_params() -> None:
            self.take_params(wave, run_ids)
            write_pickle(self.folder.params, stored_params(self.params))

        self._params_throttle(write_params)
        self._results_throttle(self._write_results)

    def take_params(self, wave: Wave, run_ids: list[int]) -> None:
        for run_id, params in zip(run_ids, wave.params(), strict=True):
            self.params[run_id] = params

    def write_paper_params(self) -> None:
        if self._writes_paper_params:
            write_pickle(self.folder.paper_params, to_paper_params([p for p in self.params if p is not None]))

    def finish(self) -> None:
        from worldmodel.analysis.plots import plot_progress  # slow to import, and not needed until now

        write_pickle(self.folder.params, stored_params(self.params))
        self.write_paper_params()
        try:
            plot_progress(self.record.results(), self.folder.curve)
        finally:
            self._write_results()  # last, as it is what says that the run has finished

    def _write_results(self) -> None:
        results = self.record.results()
        if self.plan.flat is not None:
            write_pickle(self.folder.paper_results, to_paper_results(results))
        write_pickle(self.folder.results, results)


def new_record(experiment: Experiment, **meta: Any) -> Record:
    return Record(experiment.plan.resolved, [run.description() for run in experiment.runs], meta_of(experiment) | meta)


def meta_of(experiment: Experiment) -> dict[str, Any]:
    packages = ("worldmodel", "jax", "jaxlib", "dm-haiku", "optax", "gymnax", "mctx", "numpy")
    return {
        "name": experiment.plan.name,
        "versions": {"python": platform.python_version()} | {package: version(package) for package in packages},
        "device": experiment.devices[0].device_kind,
        "devices": len(experiment.devices),
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "compilations": 0,
        "compile_seconds": 0.0,
        "training_seconds": 0.0,
        "finished": False,
        "shards": [list(experiment.shard)] if experiment.shard else [],
        "paper_config": experiment.plan.flat,
        "auto": storable(experiment.auto.choices),
        "findings": [],
        "tasks": _tasks(experiment),
        "datasets": _datasets(experiment),
        "init_from": _sources(experiment),
        "checkpointed": [],
        "env_failures": [],
        "warnings": [],
        "code": code_checksums(group.loop.setup.config for group in experiment.groups),
        "code_edited": [],
        "init_from_checksum": _checksum(experiment.stored_parts),
    }


def _checksum(tree: PyTree) -> int | None:
    leaves = jax.tree.leaves(tree)
    return reduce(lambda total, x: zlib.crc32(np.asarray(x).tobytes(), total), leaves, 0) if leaves else None


def _tasks(experiment: Experiment) -> list[dict[str, Any]]:
    """What only the tasks know of their options, so that results can be used without trying them."""
    found = {}
    for setup in experiment.setups:
        for options, task in ((setup.config.env, setup.task), (setup.config.eval.env, setup.eval_task)):
            if options is None or repr(section := storable(options.as_dict())) in found:
                continue
            defaults = default_options(options.name, task.env)
            defaults["episodic"] = not getattr(task.env, "continuing", False)
            # Some libraries take up the limit that was asked for, and then their own is not known.
            if (limit := getattr(task.env, "time_limit", None)) and limit != options.max_episode_steps:
                defaults["max_episode_steps"] = int(limit)
            window = getattr(task.env, "evaluation_steps", None if defaults["episodic"] else WINDOW_STEPS)
            found[repr(section)] = {
                "env": section,
                "defaults": defaults,
                "window": window and int(window),
                "spaces": task.spaces.to_json(),
            }
    return list(found.values())


def _sources(experiment: Experiment) -> dict[str, int]:
    """A checksum of the parameters in each run that `init_from` names."""
    paths = {run.point.config.init_from.run for run in experiment.runs if run.point.config.init_from}
    return {path: zlib.crc32(RunFolder.holding(path).params.read_bytes()) for path in sorted(paths)}


def _datasets(experiment: Experiment) -> dict[str, Any]:
    """For each dataset's path, enough to notice a changed file, and to play the run without it."""
    setups = (group.loop.setup for group in experiment.groups)
    return {
        str(setup.config.dataset.path): {
            "checksum": setup.dataset.checksum,
            "reference_scores": storable(setup.dataset.reference_scores),
            "spaces": setup.dataset.spaces.to_json(),
        }
        for setup in setups
        if setup.config.dataset and setup.dataset
    }
