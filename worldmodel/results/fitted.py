"""The config that learns a policy in a fitted model."""

import os

from worldmodel.config import trees
from worldmodel.config.loading.presets import presets_folder
from worldmodel.config.loading.reading import read_config_file
from worldmodel.config.options.plug_ins import is_users
from worldmodel.config.trees import Tree
from worldmodel.errors import InputError
from worldmodel.results.folder import RunFolder
from worldmodel.results.loading import load_beside_params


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
    own = {"model": model, "window_length": max(model["history"], 3), "batch_size": 10 * model["members"]}
    config = {"dataset": dataset, "agent": own, "init_from": {"run": str(folder.path)}}
    return trees.merge(read_config_file(presets_folder() / "auto" / "in-a-model.json"), config)
