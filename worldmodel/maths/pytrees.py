"""Names for the kinds of pytree that pass between modules. JAX has no type for one, so these only inform the reader."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

PyTree = Any
Params = PyTree  # of networks, as nested dicts
State = PyTree  # a model's, [B, ...], from which it imagines
Carry = PyTree  # what is remembered between the real steps of an episode, [E, ...]
Extras = PyTree  # stored with a row, besides its transition
Distribution = PyTree  # its parameters, such as logits
Hyper = dict[str, PyTree]  # a section's traced options, nested as in the config: scalars that a sweep can vary
Metrics = dict[str, Array]


def without_last(sequence: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[:-1], sequence)


def without_first(sequence: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[1:], sequence)


def indexed(tree: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda x: x[index], tree)


def by_time(tree: PyTree) -> PyTree:
    """[B, T, ...] to [T, B, ...], or back."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)


def along_time(advance: Callable[..., tuple[Array, Array]], state: Array, inputs: PyTree) -> tuple[Array, Array]:
    """A scan over the axis T of [B, T, ...]. A single step has no loop, which an ONNX file is better without."""
    if jax.tree.leaves(inputs)[0].shape[1] == 1:
        state, found = advance(state, indexed(inputs, np.s_[:, 0]))
        return state, found[:, None]
    state, found = jax.lax.scan(advance, state, by_time(inputs))
    return state, by_time(found)


def weighted_mean(trees: list[PyTree], weights: list[float]) -> PyTree:
    def mean(*leaves: Array) -> Any:
        return sum(x * (weight / sum(weights)) for x, weight in zip(leaves, weights, strict=True))

    return jax.tree.map(mean, *trees)


def gradient_only(value: Array) -> Array:
    """Zero, with the gradient of `value`."""
    return value - jax.lax.stop_gradient(value)
