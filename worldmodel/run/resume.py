"""Whether a folder's run is the one that a config asks for, how it was laid out, and how far it came."""

import json
import warnings

from worldmodel.config import trees
from worldmodel.config.plan import Plan, make_plan
from worldmodel.config.trees import Tree
from worldmodel.errors import InputError, brief
from worldmodel.results.files import write_text
from worldmodel.results.folder import RunFolder
from worldmodel.results.record import Record, variant_options
from worldmodel.run.checkpoints import Checkpoint
from worldmodel.run.schedule import Schedule
from worldmodel.run.user_code import edited_code


def check_same_experiment(folder: RunFolder, plan: Plan) -> bool:
    """Refuse every change but more `steps`, and say whether there are more."""
    config = plan.resolved
    stored = make_plan(folder.config, trust=plan.trust).resolved  # again, for options added since it was written
    labels = list(config.get("variants", [None]))
    if list(stored.get("variants", [None])) != labels:
        raise InputError(f"cannot resume {folder.path}: variants changed")
    problems, extended = [], False
    for label in labels:
        old, new = variant_options(stored, label), variant_options(config, label)
        if list(old.get("sweep", {})) != list(new.get("sweep", {})):
            problems.append("sweep has other keys, or another order")
        before, after = dict(trees.leaves(old)), dict(trees.leaves(new))
        for path in trees.changed_paths(old, new):
            if path == "steps" and after.get(path, 0) > before.get(path, 0):
                extended = True
            else:
                problems.append(f"{path} was {brief(before.get(path))} and is now {brief(after.get(path))}")
    if problems:
        changes = "; ".join(dict.fromkeys(problems))
        remedy = "to start afresh, choose another --output or pass --overwrite"
        if all(problem.startswith("num_seeds ") for problem in problems):
            remedy = "for more runs, train with another --seed and --output, and `merge` the two"
        raise InputError(f"cannot resume {folder.path}: {changes}. Only a larger `steps` may differ; {remedy}")
    return extended


def check_same_runs(folder: RunFolder, stored: list[Tree], runs: list[Tree]) -> None:
    if [trees.without(run, "status") for run in stored] != runs:
        raise InputError(f"cannot resume {folder.path}: it holds other runs; give the same --only and --shard")


def check_same_datasets(folder: RunFolder, stored_meta: Tree, meta: Tree) -> None:
    for path, before in stored_meta.get("datasets", {}).items():
        if meta["datasets"].get(path, before)["checksum"] != before["checksum"]:
            raise InputError(f"cannot resume {folder.path}: {path} has changed since the run began")


def warn_of_edits(folder: RunFolder, stored_meta: Tree, meta: Tree) -> list[str]:
    """Not refused, since an edit may change nothing that matters."""
    if edited := edited_code(stored_meta, meta["code"]):
        warnings.warn(
            f"the code of {', '.join(edited)} was edited since {folder.path} began; if that changes what it "
            "does, the results mix the two, so start again with --overwrite",
            stacklevel=2,
        )
    return edited


def check_same_origin(folder: RunFolder, stored_meta: Tree, meta: Tree) -> None:
    """For runs that have yet to start, beside others that have."""
    if stored_meta.get("init_from_checksum") not in (None, meta["init_from_checksum"]):
        raise InputError(
            f"cannot resume {folder.path}: the parameters in init_from.run have changed, "
            "so its remaining runs would start from other ones"
        )


def save_waves(folder: RunFolder, waves: list[list[int]], runs: list[Tree]) -> None:
    """Which runs went together depends on the memory that was free, so it cannot be worked out again."""
    write_text(folder.checkpoints / "waves.json", json.dumps({"waves": waves, "runs": runs}))


def stored_waves(folder: RunFolder, runs: list[Tree]) -> list[list[int]] | None:
    """None if there is no checkpoint to go on from."""
    if not any(folder.checkpoints.glob("wave-*/[0-9]*")):
        return None
    path = folder.checkpoints / "waves.json"
    try:
        layout = json.loads(path.read_text())
        stored_runs, waves = layout["runs"], layout["waves"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot resume: {path} is missing or damaged; start again with --overwrite") from error
    check_same_runs(folder, stored_runs, runs)
    return waves


def take_up(record: Record, columns: list[int], schedule: Schedule, checkpoint: Checkpoint) -> None:
    """Put a wave's evaluations so far back into the record."""
    table, iteration = checkpoint.metrics(), checkpoint.iteration
    evaluated_as_the_end = table["steps"][-1, 0] == schedule.steps_at(iteration)
    evaluated_as_the_end &= iteration > schedule.offline and not schedule.evaluation_is_due(iteration)
    if evaluated_as_the_end and iteration < schedule.iterations:  # a longer run never made that evaluation
        table = {name: values[:-1] for name, values in table.items()}
    record.append(columns, table)
    record.diverged[columns] = checkpoint.diverged
    record.meta["training_seconds"] += checkpoint.seconds
