"""Whether a folder's run is the one that a config asks for, how it was laid out, and how far it came."""

import contextlib
import json
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from worldmodel.config import trees
from worldmodel.config.loading.auto import Auto, without_a_task
from worldmodel.config.loading.plan import Defaults, Plan, make_plan
from worldmodel.config.loading.reading import read_config_file
from worldmodel.config.loading.sources import ConfigLike
from worldmodel.config.trees import Tree
from worldmodel.errors import InputError, brief
from worldmodel.experiment.checkpoints import Checkpoint
from worldmodel.loop.schedule import Schedule
from worldmodel.migrations.stored import defaults_to_keep, migrated_config, migrated_run
from worldmodel.results.folder import RunFolder
from worldmodel.results.identity import Identities, changes
from worldmodel.results.loading import load
from worldmodel.results.record import FORMAT, Record, Results
from worldmodel.runtime.files import write_text
from worldmodel.runtime.user_code import edited_code


class Begun(NamedTuple):
    """What a run keeps when it is resumed, whatever a new run of the same config would get."""

    defaults: Defaults
    choices: dict[str, Tree]  # that `auto` made


def stored_results(folder: RunFolder) -> Results | None:
    """The folder's results; None if they are absent or damaged, as the checkpoints hold all that is needed."""
    with contextlib.suppress(InputError):
        return load(folder.results)
    return None


def as_begun(folder: RunFolder, config: ConfigLike, overrides: Mapping[str, Any] | None) -> Begun | None:
    """Of the folder's own run; or of its unfinished replacement, if the config is that one's. None if there is none."""
    own, new = (stored_results(each) or _layout(each) for each in (folder, folder.replacement))
    if not new and folder.replacement.config.exists():  # it is queued
        new = {"config": migrated_config(read_config_file(folder.replacement.config))}
    records = [record for record in (own, new) if record]
    choices = {key: choice for record in records for key, choice in record.get("meta", {}).get("auto", {}).items()}
    defaults = [defaults_to_keep(record) for record in records]
    if defaults and defaults[0] != defaults[-1]:
        with contextlib.suppress(InputError):
            plan = make_plan(config, overrides, auto=Auto(without_a_task, choices), defaults=defaults[-1])
            check_same_experiment(folder.replacement, plan, {})
            return Begun(defaults[-1], choices)
    return Begun(defaults[0], choices) if defaults else None


def folder_to_resume(folder: RunFolder, plan: Plan, meta: Tree) -> RunFolder:
    """The run that is to replace the folder's own, if there is one and it is the one asked for."""
    if folder.replacement.config.exists():
        try:
            check_same_experiment(folder.replacement, plan, meta)
        except InputError:
            if folder.config.exists():
                return folder
            raise
        return folder.replacement
    return folder


def check_same_experiment(folder: RunFolder, plan: Plan, meta: Tree) -> bool:
    """Refuse every change but more `steps`, and say whether there are more.

    `config.json` may have been edited, so the results and the checkpoints each say for themselves what made them.
    """
    records = [stored_results(folder), _layout(folder), {"config": _written_config(folder, plan), "meta": {}}]
    known = [record for record in records if record and "config" in record]
    metas = [meta, *(stored["meta"] for stored in known)]  # those of a run know what only a step of its task shows
    asked = Identities(plan.resolved, meta, metas, plan.trust)
    problems, extended = [], False
    for stored in known:
        begun = Identities(stored["config"], stored["meta"], metas, plan.trust)
        for path, (before, now) in changes(begun, asked).items():
            if path == "steps" and now > before:
                extended = True
            elif path == "dataset.checksum":
                raise InputError(f"cannot resume {folder.path}: {_changed_data(stored['meta'], meta)}")
            # Runs that have started no longer read init_from, and reference scores only add a metric.
            elif path != "init_from.checksum" and (path, before) != ("eval.reference_scores", None):
                problems.append(f"{path} was {brief(before)} and is now {brief(now)}")
    if problems:
        remedy = "to start afresh, choose another --output or pass --overwrite"
        if all(problem.startswith("num_seeds ") for problem in problems):
            remedy = "for more runs, train with another --seed and --output, and `merge` the two"
        listed = "; ".join(dict.fromkeys(problems))
        raise InputError(f"cannot resume {folder.path}: {listed}. Only a larger `steps` may differ; {remedy}")
    return extended


def says_the_same(folder: RunFolder, plan: Plan) -> bool:
    return _written_config(folder, plan) == plan.resolved


def _written_config(folder: RunFolder, plan: Plan) -> Tree:
    return make_plan(folder.config, trust=plan.trust, defaults=plan.defaults).resolved


def _changed_data(stored_meta: Tree, meta: Tree) -> str:
    now = meta["datasets"]
    paths = [path for path, was in stored_meta["datasets"].items() if now.get(path, was)["checksum"] != was["checksum"]]
    return f"{paths[0]} has changed since the run began"


def check_same_runs(folder: RunFolder, stored: list[Tree], runs: list[Tree]) -> None:
    if [trees.without(run, "status", "assessment") for run in stored] != runs:
        raise InputError(f"cannot resume {folder.path}: it holds other runs; give the same --only and --shard")


def check_no_results_are_lost(folder: RunFolder, stored: Results, resumable: set[int], waves: int, kept: bool) -> None:
    """A wave with no checkpoint starts again. That is right only if it was killed before it first saved."""
    meta, metrics = stored["meta"], stored["metrics"]
    if len(resumable) == waves:
        return
    if meta.get("finished"):
        raise InputError(f"cannot extend {folder.path}: it has no checkpoints; train again with --overwrite")
    if not (np.nan_to_num(metrics["steps"]) + np.nan_to_num(metrics["updates"])).any():
        return
    gone = [wave for wave in meta.get("checkpointed", []) if not any(folder.checkpoints.glob(f"wave-{wave}/[0-9]*"))]
    if gone or not kept or not folder.waves.exists():
        raise InputError(
            f"cannot resume {folder.path}: it has results, but no checkpoints to go on from; "
            "put them back, or start again with --overwrite"
        )
    if not resumable:
        warnings.warn(f"{folder.path} ended before it had a whole checkpoint, so it starts again", stacklevel=2)


def warn_of_edits(folder: RunFolder, stored_meta: Tree, meta: Tree) -> list[str]:
    """Warn of user's code that was edited. It is not refused, since an edit may change nothing that matters."""
    if edited := edited_code(stored_meta, meta["code"]):
        warnings.warn(
            f"the code of {', '.join(edited)} was edited since {folder.path} began; if that changes what it "
            "does, the results mix the two, so start again with --overwrite",
            stacklevel=2,
        )
    return edited


def check_same_origin(folder: RunFolder, stored_meta: Tree, meta: Tree) -> None:
    """Refuse to start the remaining runs from other stored parameters than the first ones had."""
    if stored_meta.get("init_from_checksum") not in (None, meta["init_from_checksum"]):
        raise InputError(
            f"cannot resume {folder.path}: the parameters in init_from.run have changed, "
            "so its remaining runs would start from other ones"
        )


def save_waves(folder: RunFolder, waves: list[list[int]], record: Record, home: RunFolder) -> None:
    """Which runs went together depends on the memory that was free, so it cannot be worked out again."""
    meta = {key: record.meta[key] for key in ("tasks", "datasets", "auto")}
    whose = {"runs": record.runs, "config": record.config, "meta": meta, "folder": str(home.path.resolve())}
    write_text(folder.waves, json.dumps({"format": FORMAT, "waves": waves} | whose))


def stored_waves(folder: RunFolder, runs: list[Tree]) -> list[list[int]] | None:
    """The run ids in each wave; None if there is no checkpoint to go on from."""
    if not any(folder.checkpoints.glob("wave-*/[0-9]*")):
        return None
    if not (layout := _layout(folder)):
        raise InputError(f"cannot resume: {folder.waves} is missing or damaged; start again with --overwrite")
    check_same_runs(folder, layout["runs"], runs)
    return layout["waves"]


def _layout(folder: RunFolder) -> Tree | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        layout = migrated_run(json.loads(folder.waves.read_text()))
        return layout if {"waves", "runs"} <= set(layout) else None
    return None


def take_up(record: Record, run_ids: list[int], schedule: Schedule, checkpoint: Checkpoint) -> None:
    """Put a wave's evaluations so far back into the record."""
    table, iteration = checkpoint.metrics(), checkpoint.iteration
    evaluated_as_the_end = table["steps"][-1, 0] == schedule.steps_at(iteration)
    evaluated_as_the_end &= iteration > schedule.offline and not schedule.evaluation_is_due(iteration)
    if evaluated_as_the_end and iteration < schedule.iterations:  # a longer run never made that evaluation
        table = {name: values[:-1] for name, values in table.items()}
    record.append(run_ids, table)
    record.diverged[run_ids] = checkpoint.diverged
    record.meta["training_seconds"] += checkpoint.seconds
