"""Networks see continuous actions as flat vectors in [−1, 1]; everything else keeps the environment's units."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments import Box, Discrete
from environments.spaces.actions import Combinations
from environments.spaces.masks import or_all
from worldmodel.errors import InputError
from worldmodel.networks.one_hot import Features, OneHot

RULED_OUT = -1e30  # finite, so that a chance of 0 times it is 0


class ActionScale:
    def __init__(self, space: Box) -> None:
        self.shape, self.size = space.shape, math.prod(space.shape)
        low, high = (np.broadcast_to(np.asarray(x, np.float32), space.shape).ravel() for x in (space.low, space.high))
        if not (np.isfinite(high - low).all() and (low < high).all()):
            raise InputError(f"env: continuous actions need finite bounds with low < high, not {low} and {high}")
        self._centre, self._radius = (high + low) / 2, (high - low) / 2

    def to_unit(self, action: Array) -> Array:
        """[..., *shape] to [..., size], unclipped."""
        leading = action.shape[: action.ndim - len(self.shape)]
        return ((action.reshape(-1, self.size) - self._centre[None]) / self._radius[None]).reshape(*leading, self.size)

    def from_unit(self, unit: Array) -> Array:
        """[..., size] to [..., *shape], unclipped."""
        action = unit.reshape(-1, self.size) * self._radius[None] + self._centre[None]
        return action.reshape(unit.shape[:-1] + self.shape)


def discrete_actions(space: Box | Discrete, who: str, instead: str) -> Discrete:
    if not isinstance(space, Discrete):
        raise InputError(f"{who} needs discrete actions, and this environment's are continuous; use {instead}")
    return space


def continuous_actions(space: Box | Discrete, who: str, instead: str) -> Box:
    if not isinstance(space, Box):
        raise InputError(f"{who} needs continuous actions, and this environment's are discrete; use {instead}")
    return space


def within_bounds(space: Box | Discrete, action: Array) -> Array:
    if isinstance(space, Discrete):
        return action
    low, high = (jnp.broadcast_to(jnp.asarray(x, action.dtype), action.shape) for x in (space.low, space.high))
    return jnp.clip(action, low, high)


def only_legal(values: Array, action_mask: Array | None) -> Array:
    """Values or logits [..., A], with those of illegal actions too low to be chosen."""
    return values if action_mask is None else jnp.where(or_all(action_mask), values, RULED_OUT)


def action_input(space: Box | Discrete, action: Array) -> Features:
    """Actions [...] as a network's input: one-hot, or clipped to [−1, 1]."""
    if isinstance(space, Combinations):  # each choice apart, so that what is learned of it holds in any combination
        choices = space.choices(action)
        return jnp.concatenate([jax.nn.one_hot(choices[..., i], n) for i, n in enumerate(space.counts)], axis=-1)
    if isinstance(space, Discrete):
        return OneHot(action[..., None], space.n)
    return jnp.clip(ActionScale(space).to_unit(action), -1, 1)
