"""What the results say of how they were made."""

import platform
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from worldmodel.run.data import described
from worldmodel.run.experiment import Experiment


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
    }


def _datasets(experiment: Experiment) -> dict[str, Any]:
    """By path: enough to notice a changed file, and to play the run without it."""
    setups = (group.loop.setup for group in experiment.groups)
    return {
        setup.config.dataset.path: {"checksum": setup.dataset.checksum, **described(setup.dataset.spaces)}
        for setup in setups
        if setup.config.dataset and setup.dataset
    }
