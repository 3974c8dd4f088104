"""A model's states and an agent's memories, which may be any pytrees, as the plain vectors that users hold."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from worldmodel.errors import InputError
from worldmodel.maths.pytrees import Carry, Params, PyTree, State
from worldmodel.models.contract import ImaginingModel, TimeStep
from worldmodel.networks.one_hot import OneHot, dense
from worldmodel.replay.ring import blank_rows
from worldmodel.replay.samplers import as_rows


class Packing:
    """Between pytrees that are `like` one of arrays [B, ...], and float32 vectors [B, size]."""

    def __init__(self, like: PyTree) -> None:
        self._leaves, self._structure = jax.tree.flatten(like)
        self._ends = np.cumsum([0, *(math.prod(x.shape[1:]) for x in self._leaves)])
        self.size = int(self._ends[-1])

    def pack(self, tree: PyTree) -> Array:
        return jnp.concatenate([x.reshape(len(x), -1).astype(jnp.float32) for x in jax.tree.leaves(tree)], axis=1)

    def unpack(self, vectors: Array) -> PyTree:
        pieces = [
            vectors[:, start:end].reshape(len(vectors), *like.shape[1:]).astype(like.dtype)
            for like, start, end in zip(self._leaves, self._ends, self._ends[1:], strict=False)
        ]
        return jax.tree.unflatten(self._structure, pieces)


def dense_state(state: State) -> State:
    return jax.tree.map(lambda x: dense(x) if _is_one_hot(x) else x, state, is_leaf=_is_one_hot)


def are_alike(first: PyTree, second: PyTree) -> bool:
    """In structure, and in their arrays' shapes."""
    layouts = [(jax.tree.structure(tree), [x.shape for x in jax.tree.leaves(tree)]) for tree in (first, second)]
    return layouts[0] == layouts[1]


def observed_state(
    model: ImaginingModel, params: Params, carry: Carry, timestep: TimeStep, key: Array
) -> tuple[Carry, State]:
    """The next carry, and the state from which `step` goes on.

    Only a planner needs a model's `present_state`, so a plug-in may lack its own. Its state is then its carry, or
    if it has none, what `starts` makes of the observation.
    """
    carry, features = model.observe(params, carry, timestep, key)
    windows = blank_rows(model.task, len(timestep.obs), 1)._replace(obs=timestep.obs[:, None])

    def start() -> State:
        return dense_state(model.starts(params, as_rows(model.observe_windows(params, windows, key)), key))

    like = jax.eval_shape(start)
    for state in map(dense_state, (model.present_state(carry, features, timestep), carry)):
        if are_alike(state, like):
            return carry, state
    if jax.tree.leaves(carry):
        raise InputError(
            f"{type(model).__name__}: its state is neither its features nor its carry, "
            "so it needs a method present_state that makes one from them"
        )
    return carry, start()


def _is_one_hot(value: Any) -> bool:
    return isinstance(value, OneHot)
