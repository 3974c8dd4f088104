"""Running statistics that free a network from the data's units. They are dicts, stored with the parameters."""

import jax.numpy as jnp
from jax import Array

from worldmodel.maths.moments import no_moments, update_moments

Scale = dict[str, Array]  # of D entries: their moments, their range, and whether each has had only two values

FURTHEST = 10.0  # standard deviations


def no_scale(size: int) -> Scale:
    return no_moments(size) | {"low": jnp.zeros(size), "high": jnp.zeros(size), "two_valued": jnp.ones(size)}


def update_scale(scale: Scale, values: Array) -> Scale:
    """Take in rows [N, D]."""
    earlier = jnp.where(scale["count"] > 0, jnp.stack([scale["low"], scale["high"]]), values[:1])
    seen = jnp.concatenate([earlier, values])
    low, high = seen.min(axis=0), seen.max(axis=0)
    two_valued = scale["two_valued"] * ((seen == low[None]) | (seen == high[None])).all(axis=0)
    moments = update_moments(scale, values)
    return moments | {"low": low, "high": high, "two_valued": two_valued}


def deviation(scale: Scale) -> Array:
    """[D], and 0 for an entry that has never changed."""
    return jnp.sqrt(jnp.maximum(scale["variance"], 0))


def standardised(scale: Scale, values: Array) -> Array:
    """[..., D], in deviations from the mean. Until a row has been seen, they stay as they are."""
    scaled = (values - along(values, scale["mean"])) / along(values, _unit(scale))
    return jnp.where(scale["count"] > 0, jnp.clip(scaled, -FURTHEST, FURTHEST), values)


def in_own_units(scale: Scale, scaled: Array) -> Array:
    """The inverse of `standardised`."""
    return along(scaled, scale["mean"]) + along(scaled, jnp.where(scale["count"] > 0, _unit(scale, 0), 1)) * scaled


def magnitude(scale: Scale) -> Array:
    """The root mean square of a single entry, such as the reward; 1 while it has only been 0."""
    size = jnp.hypot(scale["mean"], deviation(scale))[0]
    return jnp.where(size > 0, size, 1)


def along(values: Array, entries: Array) -> Array:
    """`entries` [D], shaped to broadcast over `values` [..., D]."""
    return jnp.expand_dims(entries, range(values.ndim - 1))


def _unit(scale: Scale, if_constant: float = 1) -> Array:
    """A flag is measured by half its range: by its deviation, one that is rarely set would drown the rest."""
    unit = jnp.where(scale["two_valued"], (scale["high"] - scale["low"]) / 2, deviation(scale))
    return jnp.where(unit > 0, unit, if_constant)
