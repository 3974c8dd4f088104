"""One cluster job per unfinished shard, through submitit."""

import contextlib
import signal
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worldmodel.config import trees
from worldmodel.config.plan import Plan
from worldmodel.config.plug_ins import OBJECT_PREFIX
from worldmodel.config.sources import ConfigLike
from worldmodel.errors import InputError
from worldmodel.extras import require_extra
from worldmodel.results.files import write_json, write_text, writing
from worldmodel.results.folder import RunFolder
from worldmodel.results.loading import load
from worldmodel.run.experiment import Experiment
from worldmodel.run.resume import check_same_experiment
from worldmodel.run.signals import EXIT_STOPPED, catching_stop_signals
from worldmodel.run.slurm import Resources, jobs_in_queue
from worldmodel.run.training import Training


@dataclass(frozen=True)
class ShardJob:
    """It reaches the job as a pickle, so none of the user's text is ever part of a shell script."""

    config: dict[str, Any]
    folder: Path
    shard: tuple[int, int]
    only: list[int] | None
    devices: int | None

    def __call__(self) -> None:
        with catching_stop_signals() as stop:
            # SLURM's warning of the time limit. submitit would requeue at once; we save first.
            requeue = signal.signal(signal.SIGUSR2, lambda number, _frame: setattr(stop, "signal", number))
            experiment = Experiment(self.config, only=self.only, shard=self.shard, devices=self.devices)
            results = Training(experiment, RunFolder(self.folder), stop).run(resume=True)
        if not results["meta"]["finished"]:
            if stop.signal == signal.SIGUSR2 and callable(requeue):
                requeue(signal.SIGUSR2, None)
            sys.exit(EXIT_STOPPED)

    def checkpoint(self) -> Any:
        """What submitit runs after a requeue: the same job, which resumes."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def submit(
    config: ConfigLike,
    shards: int,
    output: str | Path | None = None,
    *,
    cluster: str = "slurm",
    resources: Resources | None = None,
    overrides: Mapping[str, Any] | None = None,
    only: Iterable[int] | None = None,
    devices: int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
) -> tuple[RunFolder, dict[int, Any]]:
    """The folder of shards, and a submitit job for each that is neither finished nor already queued."""
    require_extra("submitit", "cluster", "submit")
    resources, only = resources or Resources(), None if only is None else list(only)
    plan = Experiment(config, overrides, only, (0, shards), runs_here=False).plan  # refused now, not after the queue
    if any(str(value).startswith(OBJECT_PREFIX) for _, value in trees.leaves(plan.resolved)):
        raise InputError("a job cannot be given a Python object; name it as module:name")
    parent = RunFolder(Path(output or Path("runs") / plan.name).expanduser().absolute())
    executor = resources.executor(cluster, parent.path / "logs")
    folders = [parent.shard(number, shards) for number in range(shards)]
    parent.check_writable()
    if others := {path.name for path in parent.path.glob("shard-*-of-*")} - {folder.path.name for folder in folders}:
        raise InputError(f"{parent.path} holds {min(others)}; give the same --shards, or another --output")

    with contextlib.nullcontext() if dry_run else parent.locked():
        queued = jobs_in_queue() if cluster == "slurm" else set()
        busy = {number for number, folder in enumerate(folders) if _is_busy(folder, queued)}
        if overwrite and busy:
            raise InputError(f"cannot overwrite {parent.path}: shard {min(busy)} is queued or running")
        todo = [n for n, f in enumerate(folders) if n not in busy and (overwrite or _is_unfinished(f, plan))]
        if dry_run or not todo:
            return parent, dict.fromkeys(todo)
        for number in todo:
            if overwrite:
                folders[number].clear(plan.flat is not None)
            write_json(folders[number].config, plan.resolved)
        work = [ShardJob(plan.flat or plan.resolved, folders[n].path, (n, shards), only, devices) for n in todo]
        jobs = dict(zip(todo, _submit_array(executor, work), strict=True))
        for number, job in jobs.items():
            write_text(folders[number].path / ".job", str(job.job_id))
    return parent, jobs


def _submit_array(executor: Any, work: list[ShardJob]) -> list[Any]:
    from submitit.core.utils import FailedJobError

    try:
        with writing(executor.folder), executor.batch():
            return [executor.submit(job) for job in work]
    except FailedJobError as error:
        raise InputError(f"the scheduler refused the jobs: {str(error).strip()}") from error


def _is_busy(folder: RunFolder, queued: set[str]) -> bool:
    marker = folder.path / ".job"
    if not marker.is_file():
        return False
    with contextlib.suppress(InputError), folder.locked():
        return marker.read_text() in queued
    return True


def _is_unfinished(folder: RunFolder, plan: Plan) -> bool:
    if not folder.config.exists():
        return True
    check_same_experiment(folder, plan)
    with contextlib.suppress(InputError):
        stored = load(folder.path)
        return not stored["meta"]["finished"] or stored["config"] != plan.resolved
    return True
