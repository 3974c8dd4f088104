"""Checks of a set-up that only a new training needs: whether its options suit its task and its data."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from worldmodel.config import trees
from worldmodel.loop.acting import Player
from worldmodel.loop.build import Setup
from worldmodel.maths.pytrees import PyTree
from worldmodel.models.contract import is_learned

LARGE_OBSERVATION, LARGE_LAYER = 1024, 5_000_000  # entries, and weights
RAW_UNITS = 30  # a root mean square far from the 1 that networks are made for
_ADROIT = {
    "pen": "it lasts 200 steps and never terminates, where D4RL's lasts 100 and ends when the pen drops",
    **dict.fromkeys(("door", "hammer", "relocate"), "it pays +0.1 × the hand's distance, where D4RL's pays −0.1"),
}


def unsuitable(setup: Setup) -> tuple[str, ...]:
    return *_likelihood_problems(setup), *_history_problems(setup), *_mask_problems(setup)


def _likelihood_problems(setup: Setup) -> Iterator[str]:
    """A Bernoulli likelihood is for values in [0, 1]. Declared bounds are often loose, so real values decide."""
    model, task = getattr(setup.config.agent, "model", None), setup.task
    if getattr(model, "obs_loss", None) != "bernoulli" or task.obs_spec.dtype == bool:
        return
    declared = np.concatenate(task.observations.bounds)
    seen: dict[str, Any] = {"the dataset": setup.dataset.rows.obs} if setup.dataset else {}
    is_spared = task.is_untried or (task.on_host and _are_probabilities(declared))  # its steps may be dear
    if setup.has_environment and not is_spared:
        seen["random play"] = next(Player(None, task).play(None, Player.key(0, 0)))[0].next_obs
    for source, values in seen.items():
        if not _are_probabilities(values):
            yield (
                f"agent.model.obs_loss: bernoulli needs observations between 0 and 1, but {source} has some from "
                f"{values.min():g} to {values.max():g}; use gaussian"
            )
            return
    if not _are_probabilities(declared[np.isfinite(declared)]):
        warnings.warn("agent.model.obs_loss: bernoulli counts every observation outside [0, 1] as 0 or 1", stacklevel=2)


def _mask_problems(setup: Setup) -> Iterator[str]:
    for option, task in {"eval.env": setup.eval_task, "env": setup.task}.items():
        if task.unread_mask and (option == "env" or task is not setup.task):
            yield f"{option}: {task.unread_mask}, so illegal actions would reach it; mend that, or give it another name"


def _history_problems(setup: Setup) -> Iterator[str]:
    model = setup.agent.model
    is_ensemble = is_learned(model) and model.options.value_at("kind") == "ensemble"
    if is_ensemble and model.options.history and model.num_members == 1:
        yield "agent.model.history: has no effect on a subclass of Ensemble, which reads one row; set it to null"


def warn_of_other_benchmarks(setup: Setup) -> None:
    name = setup.eval_task.name.lower()
    for task, difference in _ADROIT.items():
        if setup.dataset and name == f"gymnasium/adroithand{task}-v1":
            warnings.warn(
                f"{setup.eval_task.name} is not D4RL's {task} task: {difference}. "
                "Its scores cannot be compared with published ones, nor its rewards with those in D4RL's data",
                stacklevel=2,
            )


def warn_of_raw_units(setup: Setup) -> None:
    """For a config that turns the scaling off. With no environment, no score or open-loop error would show the harm."""
    model = getattr(setup.config.agent, "model", None)
    if not setup.dataset or setup.has_environment or getattr(model, "normalize_data", True):
        return
    obs = setup.dataset.rows.obs
    if getattr(model, "encoder", None) == "image" or getattr(model, "obs_loss", None) == "symlog":
        return
    if (size := np.sqrt(np.square(obs[:: len(obs) // 1000 + 1], dtype=float).mean(axis=0)).max()) > RAW_UNITS:
        warnings.warn(
            f"the dataset has observations of about {size:,.0f}, and a model learns poorly in such units; "
            "set agent.model.normalize_data to true, or use `worldmodel fit`",
            stacklevel=2,
        )


def _are_probabilities(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def warn_of_large_layers(setup: Setup, params: PyTree) -> None:
    """Only the image encoder shrinks a picture. `params` may be shapes."""
    options = dict(trees.leaves(setup.config.agent.as_dict()))
    encoders = {path: kind for path, kind in options.items() if path.endswith("encoder")}
    if math.prod(setup.task.obs_spec.shape) < LARGE_OBSERVATION or "image" in encoders.values():
        return
    path, largest = max(jax.tree.leaves_with_path(params), key=lambda leaf: math.prod(leaf[1].shape[-2:]))
    if (count := math.prod(largest.shape[-2:])) > LARGE_LAYER:
        has_decoder = "model.encoder" in encoders or options.get("model.kind", "replay") in ("replay", "perfect")
        remedy = f"agent.{min(encoders, key=lambda x: 'model' not in x)} to image" if encoders and has_decoder else ""
        name = jax.tree_util.keystr(path[:2], simple=True, separator=".")
        warnings.warn(
            f"one layer of {name} has {count / 1e6:,.0f} million weights, "
            f"for observations of {list(setup.task.obs_spec.shape)}. If they are pictures, set "
            f"{remedy or 'agent.model.kind to rssm, and agent.model.encoder to image'}",
            stacklevel=2,
        )
