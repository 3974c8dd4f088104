"""Checks of a set-up that only a new training needs: whether its options suit its task and its data."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from worldmodel.loop.build import Setup
from worldmodel.loop.playback import Player

_ADROIT = {
    "pen": "it lasts 200 steps and never terminates, where D4RL's lasts 100 and ends when the pen drops",
    **dict.fromkeys(("door", "hammer", "relocate"), "it pays +0.1 × the hand's distance, where D4RL's pays −0.1"),
}


def likelihood_problems(setup: Setup) -> Iterator[str]:
    """A Bernoulli likelihood is for values in [0, 1]. Declared bounds are often loose, so real values decide."""
    model, task = getattr(setup.config.agent, "model", None), setup.task
    if getattr(model, "obs_loss", None) != "bernoulli" or task.obs_spec.dtype == bool:
        return
    declared = np.concatenate(task.observations.bounds)
    seen: dict[str, Any] = {"the dataset": setup.dataset.rows.obs} if setup.dataset else {}
    if setup.has_environment and not (task.on_host and _are_probabilities(declared)):  # its steps may be dear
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


def warn_of_other_benchmarks(setup: Setup) -> None:
    name = setup.eval_task.name.lower()
    for task, difference in _ADROIT.items():
        if setup.dataset and name == f"gymnasium/adroithand{task}-v1":
            warnings.warn(
                f"{setup.eval_task.name} is not D4RL's {task} task: {difference}. "
                "Its scores cannot be compared with published ones, nor its rewards with those in D4RL's data",
                stacklevel=2,
            )


def _are_probabilities(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())
