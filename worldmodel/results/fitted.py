"""What `fit` adds to a run, and the config that learns a policy in its model."""

import json
import os
from typing import Any

from worldmodel.config import trees
from worldmodel.config.loading.presets import presets_folder
from worldmodel.config.loading.reading import read_config_file
from worldmodel.config.options.plug_ins import is_users
from worldmodel.config.trees import Tree
from worldmodel.datasets.source import Step
from worldmodel.errors import InputError
from worldmodel.migrations.stored import migrated_fit
from worldmodel.results.folder import RunFolder
from worldmodel.results.loading import load_beside_params

FORMAT = 2
_ENTRIES = ("widths", "spreads", "low", "high", "changes", "linear", "test_path", "horizon", "step")


def read_fitted(folder: RunFolder) -> dict[str, Any] | None:
    """The entries of `fitted.json`, with its `step` as a `Step`; None if `fit` did not make the run."""
    if not folder.fitted.is_file():
        return None
    try:
        fitted = migrated_fit(json.loads(folder.fitted.read_bytes()))
        if fitted["format"] > FORMAT:
            raise InputError(f"{folder.fitted} was written by a later release; upgrade worldmodel")
        found = {name: fitted[name] for name in _ENTRIES}
        return found | {"step": found["step"] and Step(**found["step"])}
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder.fitted} is damaged ({type(error).__name__}: {error}); fit again") from error


def policy_config(path: str | os.PathLike[str]) -> Tree:
    """`auto`, offline on the same data. The dynamics stay as they are, and the reward is learned anew.

    A function that the fit named is not carried over, as that would run a stored run's code unasked.
    """
    folder = RunFolder.holding(path)
    fitted = load_beside_params(folder)["config"]
    model = trees.get(fitted, "agent.model") or {}
    if not folder.fitted.is_file() or model.get("kind") != "ensemble" or not model.get("history"):
        raise InputError(f"--model: {path} is not a model that `worldmodel fit` made with its own settings")
    model = {name: model[name] for name in ("kind", "members", "history", "network")}
    if any(is_users(value) for _, value in trees.leaves(model)):
        raise InputError(f"--model: {path} has a plug-in's network; load it with init_from")
    dataset = fitted["dataset"] | ({"reward": None} if is_users(fitted["dataset"]["reward"]) else {})
    step = (read_fitted(folder) or {})["step"]
    if step and step.unit != "rows":  # so that another table is read in the model's steps, or refused
        dataset |= {"step": f"{step.size!r}s" if step.unit == "seconds" else step.size}
    own = {"model": model, "window_length": max(model["history"], 3), "batch_size": 10 * model["members"]}
    config = {"dataset": dataset, "agent": own, "init_from": {"run": str(folder.path)}}
    return trees.merge(read_config_file(presets_folder() / "auto" / "in-a-model.json"), config)
