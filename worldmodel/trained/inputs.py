"""What users give a policy or a model: as their environment showed it, or flat; one, or a batch."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.contract import Box
from environments.spaces.nesting import Misfit
from environments.task import Task
from worldmodel.errors import InputError


def batch_of(values: Any, shape: tuple[int, ...], what: str) -> tuple[Array, bool]:
    """[B, *shape], and whether `values` was a single one."""
    try:
        values = jnp.asarray(values)
    except (TypeError, ValueError):
        raise InputError(f"{what} of shape {shape}, or a batch of them, not this {type(values).__name__}") from None
    if shape not in (values.shape, values.shape[1:]):
        raise InputError(f"{what} of shape {shape}, or a batch of them, not {values.shape}")
    return values.reshape(-1, *shape), values.shape == shape


def observations_of(task: Task, obs: Any, who: str) -> tuple[Array, bool]:
    """[B, ...] as the agent sees them, except that single frames are not yet stacked; and whether it was one."""
    observations, xp = task.observations, _module_for(obs)
    if _is_in_own_form(task, obs):
        try:
            obs = observations.encode(obs, xp, observations.leading_axes(obs))
        except Misfit as misfit:
            raise InputError(f"{who} was given an observation {misfit}") from None
    shape = _shape(obs)
    is_frame = task.obs_spec.shape not in (shape, shape[1:]) and task.frame_spec.shape in (shape, shape[1:])
    return batch_of(obs, (task.frame_spec if is_frame else task.obs_spec).shape, f"{who} takes observations")


def masks_of(task: Task, given: Any, obs: Array, single: bool) -> Array | None:
    """[B, width], from what was `given`, or else from the observations [B, ...]."""
    if given is None:
        return task.mask_in(obs)
    if task.masks is None:
        raise InputError("action_mask: this policy was trained without masks")
    try:
        return jnp.reshape(task.masks.read(given, _module_for(given), () if single else (len(obs),)), (len(obs), -1))
    except Misfit as misfit:
        raise InputError(f"the policy was given an action mask {misfit}") from None


def _module_for(values: Any) -> Any:
    return jnp if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(values)) else np


def _shape(values: Any) -> tuple[int, ...]:
    try:
        return jnp.shape(values) if hasattr(values, "shape") else jax.eval_shape(lambda: jnp.asarray(values)).shape
    except (TypeError, ValueError):
        return (-1,)


def _is_in_own_form(task: Task, obs: Any) -> bool:
    """Where an array could be either, it is taken to be flat."""
    space = task.observations.space
    if isinstance(space, Box):
        return False
    if isinstance(obs, Mapping) or (isinstance(space, tuple) and isinstance(obs, tuple) and len(obs) == len(space)):
        return True
    shape = _shape(obs)
    if isinstance(space, dict | tuple):
        return shape == (-1,) or (
            isinstance(obs, list) and isinstance(space, tuple) and shape == (len(space),) != task.frame_spec.shape
        )
    is_flat = {task.obs_spec.shape, task.frame_spec.shape} & {shape, shape[1:]}
    return not is_flat or (_module_for(obs) is np and bool(((np.asarray(obs) < 0) | (np.asarray(obs) > 1)).any()))
