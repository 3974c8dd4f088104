"""One run may be split into parts, each on a device of its own. In a run that is whole, these change nothing."""

from typing import Any

import jax
from jax import Array
from jax.flatten_util import ravel_pytree

AXIS = "parts"


def is_split() -> bool:
    try:
        return jax.lax.axis_size(AXIS) > 1
    except NameError:
        return False


def mean_over_parts(tree: Any) -> Any:
    if not is_split():
        return tree
    numbers, unflatten = ravel_pytree(tree)  # one exchange, where each leaf would wait for the network by itself
    return unflatten(jax.lax.pmean(numbers, AXIS))


def from_all_parts(tree: Any) -> Any:
    """Each leaf [N, ...] becomes [parts × N, ...], the same in every part."""
    return jax.lax.all_gather(tree, AXIS, tiled=True) if is_split() else tree


def key_of_part(key: Array) -> Array:
    return jax.random.fold_in(key, jax.lax.axis_index(AXIS)) if is_split() else key
