"""One run may be split into replicas, each on a device of its own. In any other run, these change nothing."""

import jax
from jax import Array
from jax.flatten_util import ravel_pytree

from worldmodel.maths.pytrees import PyTree

AXIS = "replicas"


def is_split() -> bool:
    try:
        return jax.lax.axis_size(AXIS) > 1
    except NameError:
        return False


def mean_over_replicas(tree: PyTree) -> PyTree:
    if not is_split():
        return tree
    numbers, unflatten = ravel_pytree(tree)  # one exchange, where each leaf would wait for the network by itself
    return unflatten(jax.lax.pmean(numbers, AXIS))


def from_all_replicas(tree: PyTree) -> PyTree:
    """Each leaf [N, ...] becomes [replicas × N, ...], the same in every replica."""
    return jax.lax.all_gather(tree, AXIS, tiled=True) if is_split() else tree


def key_of_replica(key: Array) -> Array:
    return jax.random.fold_in(key, jax.lax.axis_index(AXIS)) if is_split() else key
