"""What must hold on a machine: limits on its O observations, and how its A actions may move."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.spaces.nesting import name_of
from environments.spaces.observations import labels_of
from environments.task import Task
from worldmodel.config.options.machine import MachineOptions
from worldmodel.errors import InputError
from worldmodel.maths.scales import along

WIDEST_MARGIN = 0.4  # of the room between two limits
MOST_LISTED = 12

Bounds = tuple[np.ndarray, np.ndarray]


class Limits:
    """All is in the machine's own units, and infinite where there is no limit."""

    def __init__(self, observations: Bounds, actions: Bounds, max_change: np.ndarray) -> None:
        self.floors, self.ceilings = (np.asarray(x, np.float32) for x in observations)
        self.low, self.high = (np.asarray(x, np.float32) for x in actions)
        self.max_change = np.asarray(max_change, np.float32)

    @property
    def are_on_observations(self) -> bool:
        return bool(np.isfinite([self.floors, self.ceilings]).any())

    def excess(self, obs: Array, margins: Array | float) -> Array:
        """[..., O]: how far observations are beyond their limits, once those are drawn in by the `margins`."""
        floors, ceilings = (along(obs, np.clip(x, -1e30, 1e30)) for x in (self.floors, self.ceilings))
        margins = jnp.minimum(margins, WIDEST_MARGIN * (ceilings - floors))
        return jnp.maximum(jnp.maximum(floors + margins - obs, obs + margins - ceilings), 0)

    def allowed(self, wanted: Array, last: Array, has_last: Array) -> Array:
        """The nearest actions [..., A] that are within the bounds, and near enough to the `last`."""
        reach = self._reach(last, has_last)
        return jnp.clip(jnp.clip(wanted, last - reach, last + reach), along(last, self.low), along(last, self.high))

    def _reach(self, last: Array, has_last: Array) -> Array:
        return jnp.where(has_last[..., None], along(last, np.minimum(self.max_change, 1e30)), 1e30)


def limits_of(options: MachineOptions, task: Task) -> Limits:
    """Whole actions get whole limits, so that rounding breaks none."""
    actions, size = task.actions, math.prod(task.obs_spec.shape)
    of_actions = {name_of(part.path): part.place for part in actions.parts if part.path}
    observed, chosen = np.tile([[-np.inf], [np.inf]], size), np.stack([actions.low, actions.high])
    for name, given in (options.limits or {}).items():
        if name in of_actions and name in task.obs_entries:
            raise InputError(f"limits: {name} names both an observation and an action; give the observation's position")
        bounds, place = (chosen, of_actions[name]) if name in of_actions else (observed, _observed_at(name, task))
        low, high = np.array(given, float)
        bounds[:, place] = np.fmax(bounds[0, place], low), np.fmin(bounds[1, place], high)
    chosen = np.where(actions.whole, [np.ceil(chosen[0]), np.floor(chosen[1])], chosen)
    if (chosen[0] > chosen[1]).any() or (observed[0] > observed[1]).any():
        raise InputError("limits: they leave no value for an action of the space, or for an observation")

    max_change = np.full(actions.low.size, np.inf)
    for name, step in (options.max_change or {}).items():
        place = _place("max_change", name, of_actions, actions.low.size)
        if step < 1 and actions.whole[place].any():
            raise InputError(f"max_change: {name} is a whole number, so with {step:g} it could never change")
        max_change[place] = np.where(actions.whole[place], math.floor(step), step)
    return Limits(tuple(observed), tuple(chosen), max_change)


def _observed_at(name: str, task: Task) -> slice:
    if task.images:
        raise InputError(f"limits: {name} is no action, and observations with images cannot be limited")
    size = math.prod(task.obs_spec.shape)
    named = {label: slice(i, i + 1) for i, label in enumerate(labels_of(task.observations, task.obs_entries, size))}
    place = _place("limits", name, named | {key: entry.place for key, entry in task.obs_entries.items()}, size)
    if any(place.start < other.stop and other.start < place.stop for other in task.one_hot_places):
        raise InputError(f"limits: {name} is a discrete observation; declare it as a Box to limit it")
    return place


def _place(option: str, name: str, named: dict[str, slice], size: int) -> slice:
    if name in named:
        return named[name]
    if name.isdecimal() and int(name) < size:
        return slice(int(name), int(name) + 1)
    names = [each for each in named if "[" not in each][:MOST_LISTED]
    raise InputError(f"{option}: {name} is none of " + ", ".join([*names, f"the positions 0 to {size - 1}"]))
