"""The running mean and variance of a stream of vectors, as a dict that can be stored with parameters."""

import jax.numpy as jnp
from jax import Array

Moments = dict[str, Array]


def no_moments(size: int) -> Moments:
    return {"count": jnp.zeros(()), "mean": jnp.zeros(size), "variance": jnp.zeros(size)}


def update_moments(moments: Moments, values: Array, counted: Array | bool = True) -> Moments:
    """Add the rows of `values` [N, D] where `counted` holds, which is [N], or one flag for all."""
    first = values[jnp.argmax(counted)]  # before it is broadcast: XLA takes a minute to fold a dataset's worth
    counted = jnp.broadcast_to(counted, len(values))
    count = moments["count"] + counted.sum()
    share = counted[:, None] / jnp.maximum(count, 1)
    # An entry that starts out constant gets exactly its value, or rounding would pass for a variance.
    constant = (moments["count"] == 0) & counted.any() & ((values == first[None]) | ~counted[:, None]).all(axis=0)
    so_far = jnp.where(constant, first, moments["mean"])
    before = values - so_far[None]
    mean = so_far + (share * before).sum(axis=0)
    spread = (share * before * (values - mean[None])).sum(axis=0)
    return {"count": count, "mean": mean, "variance": moments["variance"] * (1 - share.sum()) + spread}


def standard_deviation(moments: Moments, floor: Array | float = 1e-4) -> Array:
    """[D]. The floor keeps an entry that has not changed yet from dividing by zero."""
    return jnp.maximum(jnp.sqrt(jnp.maximum(moments["variance"], 0)), floor)
