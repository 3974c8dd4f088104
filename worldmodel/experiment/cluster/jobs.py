"""One cluster job per unfinished shard, through submitit."""

import contextlib
import signal
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worldmodel.config import trees
from worldmodel.config.loading.plan import Plan, name_of
from worldmodel.config.loading.sources import ConfigLike
from worldmodel.config.options.plug_ins import OBJECT_PREFIX
from worldmodel.config.trees import Tree
from worldmodel.errors import InputError, require_extra
from worldmodel.experiment.cluster.slurm import Resources, jobs_in_queue
from worldmodel.experiment.experiment import Experiment
from worldmodel.experiment.output import meta_of
from worldmodel.experiment.resume import Begun, as_begun, check_same_experiment, folder_to_resume, stored_results
from worldmodel.experiment.training import Training
from worldmodel.results.folder import RunFolder
from worldmodel.runtime.files import write_json, write_text, writing
from worldmodel.runtime.signals import EXIT_STOPPED, catching_stop_signals, impatiently


@dataclass(frozen=True)
class ShardJob:
    """It reaches the job as a pickle, so none of the user's text is ever part of a shell script."""

    config: dict[str, Any]
    folder: Path
    shard: tuple[int, int]
    only: list[int] | None
    devices: int | None
    begun: Begun | None

    def __call__(self) -> None:
        with catching_stop_signals() as stop:
            # SLURM's warning of the time limit. submitit would requeue at once; we save first.
            requeue = signal.signal(signal.SIGUSR2, lambda number, _frame: setattr(stop, "signal", number))
            with impatiently():
                experiment = Experiment(self.config, None, self.only, self.shard, self.devices, begun=self.begun)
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
    """Queue a job for each shard of an experiment that is neither finished nor already queued.

    Args:
        config: A dict, a path or a preset's name.
        shards: Into how many shares the runs are dealt.
        output: The folder of the shards. By default it lies in `runs`, and is named after the config.
        cluster: "slurm", or "local" for processes on this machine.
        resources: What each job asks of the scheduler.
        overrides: Options to change, by dotted path.
        only: Train only the runs with these numbers.
        devices: How many devices each job uses. By default, all that it has.
        overwrite: Train every shard again. Its old run stays until the new one has finished.
        dry_run: Check everything, but queue and write nothing.

    Returns:
        The folder, and submitit's job for each of those shards, by its number.
    """
    require_extra("submitit", "cluster", "submit")
    resources, only = resources or Resources(), None if only is None else list(only)
    parent = RunFolder(Path(output or Path("runs") / name_of(config, overrides)).expanduser().absolute())
    # Shards that have yet to start follow those that have.
    started = [] if overwrite else parent.shards()
    begun = as_begun(started[0], config, overrides) if started else None
    # It is refused now, not after the queue.
    experiment = Experiment(config, overrides, only, (0, shards), runs_here=False, begun=begun)
    plan, meta = experiment.plan, meta_of(experiment)
    if any(str(value).startswith(OBJECT_PREFIX) for _, value in trees.leaves(plan.resolved)):
        raise InputError("a job cannot be given a Python object; name it as module:name")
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
        todo = [n for n, f in enumerate(folders) if n not in busy and (overwrite or _is_unfinished(f, plan, meta))]
        if dry_run or not todo:
            return parent, dict.fromkeys(todo)
        if experiment.try_environments():
            plan = experiment.plan
        work = [ShardJob(plan.flat or plan.resolved, folders[n].path, (n, shards), only, devices, begun) for n in todo]
        with contextlib.ExitStack() as undo:
            for number in todo:
                _prepare(folders[number], plan, overwrite, undo)
            jobs = dict(zip(todo, _submit_array(executor, work), strict=True))
            undo.pop_all()
        for number, job in jobs.items():
            write_text(folders[number].path / ".job", str(job.job_id))
    return parent, jobs


def _prepare(folder: RunFolder, plan: Plan, overwrite: bool, undo: contextlib.ExitStack) -> None:
    """A job always resumes, so that it can be requeued. To overwrite, it is given a replacement to resume."""
    folder.check_writable()
    if overwrite and folder.contents(plan.flat is not None):
        with folder.locked():
            undo.callback(folder.discard_replacement)
            write_json(folder.begin_replacement().config, plan.resolved)
    elif not folder.config.exists():
        undo.callback(_remove_if_empty, folder.path)
        write_json(folder.config, plan.resolved)
        undo.callback(folder.config.unlink)


def _remove_if_empty(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.rmdir()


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


def _is_unfinished(folder: RunFolder, plan: Plan, meta: Tree) -> bool:
    if folder_to_resume(folder, plan, meta) is not folder or not folder.config.exists():
        return True
    extended, stored = check_same_experiment(folder, plan, meta), stored_results(folder)
    return extended or not (stored and stored["meta"]["finished"])
