"""What the results say of how they were made."""

import platform
import zlib
from datetime import UTC, datetime
from functools import reduce
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

from environments.contract import WINDOW_STEPS
from environments.registry import default_options
from worldmodel.config.plan import storable
from worldmodel.results.folder import RunFolder
from worldmodel.run.data import described
from worldmodel.run.experiment import Experiment
from worldmodel.run.user_code import code_checksums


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
        "edition": experiment.plan.edition,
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


def _checksum(tree: Any) -> int | None:
    leaves = jax.tree.leaves(tree)
    return reduce(lambda total, x: zlib.crc32(np.asarray(x).tobytes(), total), leaves, 0) if leaves else None


def _tasks(experiment: Experiment) -> list[dict[str, Any]]:
    """What only the tasks know of their options, so that results can be compared without them."""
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
            found[repr(section)] = {"env": section, "defaults": defaults, "window": window and int(window)}
    return list(found.values())


def _sources(experiment: Experiment) -> dict[str, int]:
    """A checksum of the parameters in each run that `init_from` names."""
    paths = {run.point.config.init_from.run for run in experiment.runs if run.point.config.init_from}
    return {path: zlib.crc32(RunFolder.holding(path).params.read_bytes()) for path in sorted(paths)}


def _datasets(experiment: Experiment) -> dict[str, Any]:
    """By path: enough to notice a changed file, and to play the run without it."""
    setups = (group.loop.setup for group in experiment.groups)
    return {
        setup.config.dataset.path: {
            "checksum": setup.dataset.checksum,
            "reference_scores": storable(setup.dataset.reference_scores),
            **described(setup.dataset.spaces),
        }
        for setup in setups
        if setup.config.dataset and setup.dataset
    }
