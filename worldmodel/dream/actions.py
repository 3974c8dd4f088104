"""Actions that a user chose."""

import json
import re
from typing import Any

import numpy as np

from environments import Box, Discrete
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


def checked_actions(actions: Any, space: Box | Discrete, name: str) -> np.ndarray:
    """[N, ...] in the space's dtype. An action of one number needs no brackets."""
    shape = () if isinstance(space, Discrete) else space.shape
    try:
        values = np.asarray(actions, np.float64)
    except (ValueError, TypeError, OverflowError):
        values = np.zeros(0)
    if values.ndim == 1 and np.prod(shape) == 1:
        values = values.reshape(-1, *shape)
    if values.ndim != 1 + len(shape) or values.shape[1:] != shape or not values.size:
        each = f"has shape {list(shape)}" if shape else "is one number"
        raise InputError(f"{name}: must be a list of actions, each of which {each}, not {brief(actions)}")
    if isinstance(space, Discrete):
        valid, allowed = np.isin(values, np.arange(space.n)), f"whole numbers from 0 to {space.n - 1}"
    else:
        values = values.clip(-1e38, 1e38).astype(np.float32)
        low, high = (np.asarray(bound, np.float32) for bound in (space.low, space.high))
        valid, allowed = (low <= values) & (values <= high), f"between {low} and {high}"
    if not valid.all():
        raise InputError(f"{name}: this task's actions are {allowed}, not {values[~valid][0]:g}")
    return values.astype(np.int32 if isinstance(space, Discrete) else np.float32)
