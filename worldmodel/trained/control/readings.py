"""A plant's readings, actions and coming inputs, as users give them by name."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from worldmodel.errors import InputError
from worldmodel.trained.inputs import LARGEST, by_name


def rows_of_inputs(names: list[str], present: np.ndarray, ahead: Any, count: int) -> np.ndarray:
    """[1 + count, G], where a missing value is the one before it."""
    rows = np.full((1 + count, len(names)), np.nan, np.float32)
    rows[0] = present
    if ahead is not None and names:
        for place, values in enumerate(_named(ahead, names, "ahead").values()):
            coming = _as_numbers(values, f"ahead: {names[place]}").ravel()[:count]
            rows[1 : 1 + len(coming), place] = coming
    known = np.maximum.accumulate(np.arange(len(rows))[:, None] * ~np.isnan(rows), axis=0)
    return np.take_along_axis(rows, known, axis=0)


def _named(values: Any, names: list[str], what: str) -> Mapping[str, Any]:
    if (named := by_name(values, names, f"{what}: was given")) is None:
        raise InputError(f"{what}: must give {', '.join(names)} by name, as a dict or a row of a DataFrame does")
    return named


def named_numbers(values: Any, names: list[str], what: str, partly: bool = False) -> np.ndarray:
    """[names], with NaN for what is missing. If they are given only `partly`, names may be left out too."""
    if partly and isinstance(values, Mapping) and values and set(values) <= set(names):
        values = dict.fromkeys(names) | dict(values)
    found = [_as_numbers(value, f"{what}: {name}") for name, value in _named(values, names, what).items()]
    if several := [name for name, value in zip(names, found, strict=True) if value.size != 1]:
        raise InputError(f"{what}: {several[0]} must be one number")
    return np.concatenate([value.ravel() for value in found])


def _as_numbers(values: Any, what: str) -> np.ndarray:
    """What is infinite, or an instrument's mark of an overload, is missing too."""
    try:
        values = np.asarray(values)
        numbers = (
            np.where(pd.isna(values), np.nan, values).astype(float)
            if values.dtype.kind == "O"
            else values.astype(float)
        )
    except (TypeError, ValueError):
        raise InputError(f"{what} must hold only numbers") from None
    return np.where(np.abs(numbers) < LARGEST, numbers, np.nan).astype(np.float32)
