"""Opening a machine's run folder: as a new run, or as the one that it holds."""

import contextlib
import shutil
import warnings
from collections.abc import Iterator

from environments.spaces.spaces import Spaces
from worldmodel.config.loading.reading import read_config_file
from worldmodel.config.options.replay import is_within
from worldmodel.datasets.journal import Journal
from worldmodel.errors import InputError, brief
from worldmodel.experiment import resume as resuming
from worldmodel.experiment.experiment import Experiment
from worldmodel.experiment.observers import check_sinks
from worldmodel.experiment.output import new_record
from worldmodel.machine.configs import MAY_CHANGE, Asked, first_config, reopened_config, unlike
from worldmodel.results.folder import RunFolder
from worldmodel.results.identity import Identities, changes
from worldmodel.results.record import NOTES, Record, Results
from worldmodel.runtime.files import replacing, write_json


@contextlib.contextmanager
def opening(folder: RunFolder, asked: Asked) -> Iterator[tuple[Experiment, Record]]:
    """In a folder that is locked. If a new run fails within this block, nothing of it is left."""
    is_new, had_steps = not folder.config.exists(), folder.steps.exists()
    if is_new and (found := folder.contents()):
        raise InputError(f"{found[0]} exists, but {folder.config} does not; choose another folder")
    had_origin = folder.origin.path.exists()
    try:
        experiment, record = _new(folder, asked) if is_new else _reopened(folder, asked)
        config, spaces = experiment.setups[0].config, experiment.setups[0].task.spaces
        experiment.waves()  # which refuses what cannot fit
        check_sinks(config.log, has_folder=True)
        if had_steps and (differing := unlike(spaces, _spaces_of_steps(folder))):
            raise InputError(f"{folder.steps} holds steps whose {differing} have another space; choose another folder")
        if not had_steps:
            with replacing(folder.steps) as file:
                file.write(Journal.blank(spaces))
        yield experiment, record
        if is_new or read_config_file(folder.config) != record.config:
            write_json(folder.config, record.config)
    except BaseException:
        if is_new:
            folder.clear()
        if not had_steps:
            for path in folder.path.glob(f"{folder.steps.name}*"):
                path.unlink()
        if not had_origin:
            shutil.rmtree(folder.origin.path, ignore_errors=True)
        raise


def _spaces_of_steps(folder: RunFolder) -> Spaces:
    with contextlib.closing(Journal(folder.steps)) as journal:
        return journal.spaces


def _new(folder: RunFolder, asked: Asked) -> tuple[Experiment, Record]:
    if folder.steps.exists() and not (asked.spaces or asked.start_from):  # another run's, to be learned anew
        asked = asked._replace(spaces=_spaces_of_steps(folder))
    experiment = Experiment(first_config(asked, folder))
    return experiment, new_record(experiment, asked=asked.at_the_start)


def _reopened(folder: RunFolder, asked: Asked) -> tuple[Experiment, Record]:
    config = reopened_config(asked, folder)
    experiment = Experiment(config, begun=resuming.as_begun(folder, config, {}))
    if not (stored := resuming.stored_results(folder)):
        return experiment, new_record(experiment)
    record = new_record(
        experiment, **{key: stored["meta"].get(key, []) for key in ("started", "auto", "asked", *NOTES)}
    )
    _check_same_run(folder, stored, experiment, record)
    resuming.warn_of_edits(folder, stored["meta"], record.meta)
    for name, value in asked.at_the_start.items():
        if (record.meta["asked"] or {}).get(name) != value:
            warnings.warn(f"{name} is not what {folder.path} began with, and has no effect now", stacklevel=2)
    return experiment, record


def _check_same_run(folder: RunFolder, stored: Results, experiment: Experiment, record: Record) -> None:
    trust = experiment.plan.trust
    found = changes(*(Identities(x["config"], x["meta"], (), trust) for x in (stored, record.results())))
    if problems := [
        "its dataset has changed" if path == "dataset.checksum" else f"{path} was {brief(old)} and is now {brief(new)}"
        for path, (old, new) in found.items()
        if not is_within(path, list(MAY_CHANGE))
    ]:
        raise InputError(
            f"cannot go on with {folder.path}: {'; '.join(problems)}. "
            f"To learn its steps anew with other options, copy {folder.steps.name} to an empty folder, and open that"
        )
