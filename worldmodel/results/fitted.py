"""What `fit` adds to a run, and the config that learns a policy in its model."""

import json
import os
from functools import reduce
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

FORMAT = 3
_ENTRIES = ("widths", "spreads", "low", "high", "changes", "linear", "habit", "levels", "test_path", "horizon", "step")
# By the kind of model: the options that give its parameters their meaning.
_SHAPES = {
    "ensemble": ("kind", "members", "history", "network"),
    "state_space": ("kind", "members", "history", "network", "hidden_states", "reward_head"),
}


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
    """Offline on the same data: `dpc` in a state-space model, or else `auto`. The dynamics stay as they are.

    A function that the fit named is not carried over, as that would run a stored run's code unasked.
    """
    folder = RunFolder.holding(path)
    fitted = load_beside_params(folder)["config"]
    model, record = trees.get(fitted, "agent.model") or {}, read_fitted(folder)
    if record is None or model.get("kind") not in _SHAPES or not model.get("history"):
        raise InputError(f"--model: {path} is not a model that `worldmodel fit` made with its own settings")
    model = {name: model[name] for name in _SHAPES[model["kind"]]}
    if any(is_users(value) for _, value in trees.leaves(model)):
        raise InputError(f"--model: {path} has a plug-in's network; load it with init_from")
    dataset = fitted["dataset"] | ({"reward": None} if is_users(fitted["dataset"]["reward"]) else {})
    if (
        step := record["step"]
    ) and step.unit != "rows":  # so that another table is read in the model's steps, or refused
        dataset |= {"step": f"{step.size!r}s" if step.unit == "seconds" else step.size}
    agent: Tree = {"model": model}
    if model["kind"] == "ensemble":
        agent |= {"window_length": max(model["history"], 3), "batch_size": 10 * model["members"]}
    else:
        refuse_blurred(fitted, "a policy")
        dataset |= {"levels": levels_of(record, dataset["actions"])}
    preset = read_config_file(presets_folder() / "auto" / "in-a-model.json")
    config = {"dataset": dataset, "agent": agent, "init_from": {"run": str(folder.path)}}
    return reduce(trees.merge, [preset["shared"], preset["models"][model["kind"]], config])


def refuse_blurred(fitted_config: Tree, use: str) -> None:
    """`fit` gives a model an origin where float32 would lose a column's changes."""
    if trees.get(fitted_config, "agent.origin"):
        raise InputError(
            f"a column of this log is so large, beside its changes, that {use}'s float32 would lose them; "
            "use `worldmodel forecast`, or subtract the column's first value and fit again"
        )


def levels_of(fitted: dict[str, Any], actions: list[str] | None) -> dict[str, list[float]] | None:
    """By name, the values of each action that had only a few in the log."""
    return {name: levels for name, levels in zip(actions or (), fitted["levels"] or (), strict=False) if levels} or None
