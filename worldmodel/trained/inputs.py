"""What users give a policy or a model: as their environment showed it, by name, or flat; one, or a batch."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.contract import Box
from environments.spaces.actions import Actions
from environments.spaces.nesting import Misfit, name_of
from environments.task import Task
from worldmodel.datasets.tables import columns_called
from worldmodel.errors import InputError, brief
from worldmodel.loop.build import Setup

# Beyond this a square overflows float32. Every int64 lies within it, and an instrument's "overload" (9.9e37) does not.
LARGEST = 1e19


def are_usable(*batches: Array) -> Array:
    """[B]: whether a row holds no NaN, no infinity and nothing beyond `LARGEST`, in any of the arrays [B, ...]."""
    usable = jnp.ones(len(batches[0]), bool)
    for values in batches:
        if jnp.issubdtype(values.dtype, jnp.floating):
            unusable = jnp.where(jnp.abs(values) < LARGEST, 0.0, 1.0)
            usable &= unusable.reshape(len(values), -1).sum(axis=1) == 0
    return usable


def batch_of(
    values: Any, shape: tuple[int, ...], what: str, task: Task | None = None, in_numpy: bool = False
) -> tuple[Any, bool]:
    """[B, *shape], and whether `values` was a single one. A `task` names the entries, for messages."""
    try:
        values = module_for(values).asarray(values)
    except (TypeError, ValueError):
        values = np.asarray(None)
    if values.dtype.kind == "O":
        values = _as_reals(values)
    if not (jnp.issubdtype(values.dtype, jnp.number) or values.dtype == bool):
        raise InputError(f"{what} of shape {shape}, or a batch of them, that hold only numbers")
    if shape not in (values.shape, values.shape[1:]):
        raise InputError(f"{what} of shape {shape}, or a batch of them, not {values.shape}")
    batch, single = values.reshape(-1, *shape), values.shape == shape
    if isinstance(batch, np.ndarray):
        _refuse_unusable(batch, single, what, task)
        if batch.dtype.kind in "iu" and (batch.astype(np.int32) != batch).any():  # JAX would wrap them around
            batch = batch.astype(np.float32)
    return (batch if in_numpy else jnp.asarray(batch)), single


def observations_of(setup: Setup, obs: Any, who: str, in_numpy: bool = False) -> tuple[Any, bool]:
    """[B, ...] as the agent sees them, except that single frames are not yet stacked; and whether it was one."""
    task, observations = setup.task, setup.task.observations
    if isinstance(observations.space, Box):
        obs = in_order(obs, getattr(setup.config.dataset, "observations", None), f"{who} was given an observation")
    elif isinstance(observations.space, dict):
        keys = {str(part.path[0]): part.path[0] for part in observations.parts}
        named = by_name(obs, list(keys), f"{who} was given an observation")
        obs = obs if named is None else {keys[name]: value for name, value in named.items()}
    if _is_in_own_form(task, obs):
        try:
            with np.errstate(over="ignore"):  # what overflows is refused below
                obs = observations.encode(obs, module_for(obs), observations.leading_axes(obs))
        except Misfit as misfit:
            raise InputError(f"{who} was given an observation {misfit}") from None
    shape = given_shape(obs)
    is_frame = task.obs_spec.shape not in (shape, shape[1:]) and task.frame_spec.shape in (shape, shape[1:])
    spec = task.frame_spec if is_frame else task.obs_spec
    return batch_of(obs, spec.shape, f"{who} takes observations", task, in_numpy)


def sequence_of(setup: Setup, observations: Any, who: str) -> tuple[Array, bool]:
    """[T, B, ...] from T observations or batches of them, as a list or along a first axis; and whether B was absent."""
    shape = given_shape(observations)
    if isinstance(observations, list) and len(observations):
        batches, singles = zip(*(observations_of(setup, each, who) for each in observations), strict=True)
        if len({each.shape for each in batches}) > 1:
            raise InputError(f"{who} was given a sequence whose batches differ in size")
        return module_for(batches).stack(batches), all(singles)
    if shape[2:] == setup.task.obs_spec.shape and len(shape) > 1:
        rows, _ = observations_of(setup, observations.reshape(-1, *shape[2:]), who)
        return rows.reshape(shape), False
    rows, single = observations_of(setup, observations, who)
    if single or not len(rows):
        raise InputError(f"{who} takes a sequence of observations here; for a single one, call encode")
    return rows[:, None], True


def in_order(values: Any, columns: Sequence[str] | None, what: str) -> Any:
    """[..., columns], if the values carry names, and a table's `columns` are known. Anything else stays as it is."""
    named = by_name(values, columns, what) if columns else None
    if not (named and columns):
        return values
    try:
        return module_for(named).stack([named[name] for name in columns], axis=-1)
    except (TypeError, ValueError):
        raise InputError(f"{what} whose entries {', '.join(columns)} are not equally many numbers") from None


def masks_of(task: Task, given: Any, count: int, single: bool) -> Array | None:
    """[B, width], from what was `given`. None if there are no masks, or the observations hold them."""
    if given is None:
        if task.masks and not task.masks.place:
            raise InputError(
                "this policy learned under masks, and without one it may act illegally; "
                "give the environment's as action_mask=, with every flag set if all actions are legal"
            )
        return None
    if task.masks is None:
        raise InputError("action_mask: this policy was trained without masks")
    try:
        return jnp.reshape(task.masks.read(given, module_for(given), () if single else (count,)), (count, -1))
    except Misfit as misfit:
        raise InputError(f"the policy was given an action mask {misfit}") from None


def by_name(values: Any, names: Sequence[str], what: str) -> Mapping[Any, Any] | None:
    """The entries `names` of a mapping, a Series, a DataFrame, a record or a named tuple. None if it has no names."""
    if hasattr(values, "_asdict"):
        values = values._asdict()
    if isinstance(values, Mapping):
        labels = list(values)
    elif hasattr(values, "columns"):
        labels = list(values.columns)
    elif hasattr(values, "iloc"):
        labels = list(values.index)
    else:
        labels = list(getattr(getattr(values, "dtype", None), "names", None) or ())
    found = {name: columns_called(name, labels) for name in names}
    missing = [name for name in names if not found[name]]
    are_only_numbered = not isinstance(values, Mapping) and labels == list(range(len(labels)))
    if missing and are_only_numbered:
        return None
    if missing:
        raise InputError(f"{what} with no entry {missing[0]}; it needs {', '.join(names)}")
    if twice := [name for name in names if found[name][1:]]:
        raise InputError(f"{what} with two entries {twice[0]}")
    return {name: values[labels[found[name][0]]] for name in names}


def _as_reals(objects: np.ndarray) -> np.ndarray:
    """A row of a table with mixed types holds objects, though they may all be numbers. None becomes NaN."""
    try:
        return objects.astype(float) if objects.ndim else objects
    except (TypeError, ValueError):
        return objects


def _refuse_unusable(batch: np.ndarray, single: bool, what: str, task: Task | None) -> None:
    if batch.dtype.kind in "biu" or not batch.size:
        return
    rows = batch.reshape(len(batch), -1).astype(float)
    if len(found := np.argwhere(~(np.abs(rows) < LARGEST))):
        row, index = found[0]
        parts = task.observations.parts if task and rows.shape[1] == task.observations.size else []
        names = [name_of(part.path) for part in parts if part.path and part.place.start <= index < part.place.stop]
        place = (names[0] if names else f"entry {index}") + ("" if single else f" of row {row}")
        raise InputError(f"{what} that are finite, and within ±{LARGEST:g}, but {place} is {rows[row, index]:g}")


def module_for(values: Any) -> Any:
    """NumPy, unless JAX is tracing the values, which then cannot be looked at."""
    return jnp if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(values)) else np


def given_shape(values: Any) -> tuple[int, ...]:
    """(-1,) for what is no regular array."""
    try:
        return values.shape if hasattr(values, "shape") else module_for(values).asarray(values, float).shape
    except (TypeError, ValueError):
        return (-1,)


def _is_in_own_form(task: Task, obs: Any) -> bool:
    """Where an array could be either, it is taken to be flat."""
    space = task.observations.space
    if isinstance(space, Box):
        return False
    if isinstance(obs, Mapping) or (isinstance(space, tuple) and isinstance(obs, tuple) and len(obs) == len(space)):
        return True
    shape = given_shape(obs)
    if isinstance(space, dict | tuple):
        lists_the_parts = isinstance(obs, list) and isinstance(space, tuple) and shape == (len(space),)
        return shape == (-1,) or (lists_the_parts and shape != task.frame_spec.shape)
    is_flat = {task.obs_spec.shape, task.frame_spec.shape} & {shape, shape[1:]}
    return not is_flat or (module_for(obs) is np and bool(((np.asarray(obs) < 0) | (np.asarray(obs) > 1)).any()))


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
    shape, xp = translation.shape, module_for(actions)
    try:
        values = xp.asarray(actions, float)
    except (ValueError, TypeError, OverflowError):
        values = np.zeros(0)
    if values.ndim == 1 and np.prod(shape) == 1:
        values = values.reshape(-1, *shape)
    if values.ndim != 1 + len(shape) or values.shape[1:] != shape or not values.size:
        each = f"has shape {list(shape)}" if shape else "is one number"
        raise InputError(f"{name}: must be a list of actions, each of which {each}, not {brief(actions)}")
    values = values.clip(-1e38, 1e38).astype(np.float32)
    if xp is np and (outside := translation.are_outside(values)).any():
        whole = translation.whole.all()
        low, high = (x.astype(int if whole else np.float32).squeeze() for x in (translation.low, translation.high))
        allowed = f"whole numbers from {low} to {high}" if whole else f"between {low} and {high}"
        raise InputError(f"{name}: this task's actions are {allowed}, not {values.ravel()[outside.argmax()]:g}")
    return translation.from_numbers(values)
