"""What the results say of how they were made."""

import platform
import zlib
from datetime import UTC, datetime
from functools import reduce
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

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
        "datasets": _datasets(experiment),
        "code": code_checksums(group.loop.setup.config for group in experiment.groups),
        "code_edited": [],
        "init_from_checksum": _checksum(experiment.stored_parts),
    }


def _checksum(tree: Any) -> int | None:
    leaves = jax.tree.leaves(tree)
    return reduce(lambda total, x: zlib.crc32(np.asarray(x).tobytes(), total), leaves, 0) if leaves else None


def _datasets(experiment: Experiment) -> dict[str, Any]:
    """By path: enough to notice a changed file, and to play the run without it."""
    setups = (group.loop.setup for group in experiment.groups)
    return {
        setup.config.dataset.path: {"checksum": setup.dataset.checksum, **described(setup.dataset.spaces)}
        for setup in setups
        if setup.config.dataset and setup.dataset
    }
