"""Learn a world model, and train an agent in its imagination, many seeds at once.

Each name is imported on first use, so that `import worldmodel` is instant and analysis never loads JAX.
"""

import importlib
import importlib.util
from pathlib import Path
from typing import Any

from worldmodel.errors import InputError

_HOMES = {
    "train": "worldmodel.api.training",
    "Trainer": "worldmodel.machine.trainer",
    "list_names": "worldmodel.config.describe",
    "config_schema": "worldmodel.config.describe",
    "load": "worldmodel.results.loading",
    "plot": "worldmodel.analysis.plots",
    "report": "worldmodel.analysis.report",
    "export": "worldmodel.trained.exporting.formats",
    "quiet_key": "worldmodel.maths.distributions",
    "to_dataframe": "worldmodel.analysis.export",
    "merge": "worldmodel.analysis.merged_folder",
    "load_policy": "worldmodel.trained.loading",
    "load_model": "worldmodel.trained.dream.model",
    "dream_run": "worldmodel.trained.dream.dreaming",
    "evaluate_run": "worldmodel.api.evaluating",
    "fit": "worldmodel.api.fitting",
    "forecast": "worldmodel.trained.forecasting.plans",
    "load_controller": "worldmodel.trained.control.controller",
    "collect": "worldmodel.trained.collect",
    "describe_dataset": "worldmodel.datasets.reading",
    "check_env": "worldmodel.api.training",
    "submit": "worldmodel.experiment.cluster.jobs",
    "Resources": "worldmodel.experiment.cluster.slurm",
    "set_up_devices": "worldmodel.runtime.devices",
    "join_hosts": "worldmodel.runtime.hosts",
    "Box": "environments",
    "Discrete": "environments",
    "MultiDiscrete": "environments",
    "MultiBinary": "environments",
    "Step": "environments",
    "Goal": "environments",
    "GoalEnvironment": "environments.goals.base",
}

__all__ = ["InputError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'worldmodel' has no attribute {name!r}")
    refuse_shadowed_environments()
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__


def refuse_shadowed_environments() -> None:
    """`environments` is a common name, and Python prefers a file beside the user's script to our package."""
    found = importlib.util.find_spec("environments")
    origin = Path(found.origin) if found and found.origin else None
    if origin is None or not (origin.name == "__init__.py" and origin.with_name("contract.py").exists()):
        raise InputError(
            f"{origin or 'a folder named environments'} hides the `environments` package that worldmodel needs; "
            "rename it, or run the `worldmodel` command, which is not affected"
        )
