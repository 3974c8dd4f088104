"""Actions that a user chose."""

import json
import re
from typing import Any

import numpy as np

from environments.spaces.actions import Actions
from worldmodel.errors import InputError, brief


def read_actions(text: str) -> Any:
    """`0,1,2`, `0 1 2`, or JSON, which actions of several numbers need: `[[0.5, -1], [0, 0]]`."""
    text = text.strip()
    try:
        if not text.startswith("["):
            return [float(part) for part in re.split(r"\s*,\s*|\s+", text.removesuffix(",").strip())]
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InputError(
            f"--actions: write numbers as 0,1,2, or vectors as [[0.5,-1],[0,0]], not {brief(text)}"
        ) from None


def checked_actions(actions: Any, translation: Actions, name: str) -> np.ndarray:
    """The agent's [N, ...], for actions in the environment's units. An action of one number needs no brackets."""
    shape = translation.shape
    try:
        values = np.asarray(actions, np.float64)
    except (ValueError, TypeError, OverflowError):
        values = np.zeros(0)
    if values.ndim == 1 and np.prod(shape) == 1:
        values = values.reshape(-1, *shape)
    if values.ndim != 1 + len(shape) or values.shape[1:] != shape or not values.size:
        each = f"has shape {list(shape)}" if shape else "is one number"
        raise InputError(f"{name}: must be a list of actions, each of which {each}, not {brief(actions)}")
    values = values.clip(-1e38, 1e38).astype(np.float32)
    if (outside := translation.are_outside(values)).any():
        whole = translation.whole.all()
        low, high = (x.astype(int if whole else np.float32).squeeze() for x in (translation.low, translation.high))
        allowed = f"whole numbers from {low} to {high}" if whole else f"between {low} and {high}"
        raise InputError(f"{name}: this task's actions are {allowed}, not {values.ravel()[outside.argmax()]:g}")
    return translation.from_numbers(values)
