"""Freeing a network from the data's units: running statistics, and the `Scale` that they give."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

Statistics = dict[str, Array]  # of D entries. They are plain dicts, as they are stored with the parameters.

FURTHEST = 10.0  # standard deviations
# Of robust scales.
FIRST_VALUES = 1000  # which count in full
COUNTED_UP_TO = 2.0  # deviations from the mean, of a later one
FURTHEST_SEEN = 50.0  # deviations, which are squashed to about FURTHEST
NEARLY_LINEAR = 3.0  # deviations


class Scale(NamedTuple):
    """Measures D entries in deviations from their mean. Its methods take values [..., D]."""

    mean: Array
    deviation: Array
    floor: Array | float = 0.0  # an entry that deviates no more than this is constant
    if_constant: Array | float = 1.0  # the unit of such an entry
    limit: Array | None = None  # on a standardised value's magnitude

    @staticmethod
    def of(statistics: Statistics) -> "Scale":
        """From `update_statistics`. Until a row has been seen, it changes nothing."""
        # By its deviation, a flag that is rarely set would drown the other entries.
        half_range = (statistics["high"] - statistics["low"]) / 2
        spread = jnp.where(statistics["two_valued"], half_range, deviation(statistics))
        return Scale(statistics["mean"], spread, limit=jnp.where(statistics["count"] > 0, FURTHEST, math.inf))

    @staticmethod
    def fitted(values: Array, if_constant: float = 1.0) -> "Scale":
        """To rows [N, D]."""
        varies = jnp.ptp(values, axis=0) > 0  # rounding gives a constant column a deviation too
        return Scale(values.mean(axis=0), jnp.where(varies, values.std(axis=0), 0), if_constant=if_constant)

    @property
    def unit(self) -> Array:
        return jnp.where(self.deviation > self.floor, self.deviation, self.if_constant)

    def standardised(self, values: Array) -> Array:
        scaled = (values - along(values, self.mean)) / along(values, self.unit)
        return scaled if self.limit is None else jnp.clip(scaled, -self.limit, self.limit)

    def squashed(self, values: Array) -> Array:
        """Standardised, and logarithmic far from the mean, where clipping would leave no gradient."""
        scaled = self._replace(limit=None).standardised(values)
        return NEARLY_LINEAR * jnp.arcsinh(scaled / NEARLY_LINEAR)

    def in_own_units(self, scaled: Array) -> Array:
        return along(scaled, self.mean) + along(scaled, self.unit) * scaled


def no_moments(size: int) -> Statistics:
    return {"count": jnp.zeros(()), "mean": jnp.zeros(size), "variance": jnp.zeros(size)}


def update_moments(moments: Statistics, values: Array, counted: Array | bool = True) -> Statistics:
    """Add the rows of `values` [N, D] where `counted` holds, which is [N], or one flag for all."""
    first = values[jnp.argmax(counted)]  # before it is broadcast: XLA takes a minute to fold a dataset's worth
    counted = jnp.broadcast_to(counted, len(values))
    count = moments["count"] + counted.sum()
    share = counted[:, None] / jnp.maximum(count, 1)
    # The first rows are measured from one of them, not from 0, or rounding would pass for a variance.
    so_far = jnp.where((moments["count"] == 0) & counted.any(), first, moments["mean"])
    before = values - so_far[None]
    mean = so_far + (share * before).sum(axis=0)
    spread = (share * before * (values - mean[None])).sum(axis=0)
    return {"count": count, "mean": mean, "variance": moments["variance"] * (1 - share.sum()) + spread}


def no_statistics(size: int) -> Statistics:
    """Moments, a range, and whether each entry has had only two values."""
    return no_moments(size) | {"low": jnp.zeros(size), "high": jnp.zeros(size), "two_valued": jnp.ones(size)}


def update_statistics(statistics: Statistics, values: Array) -> Statistics:
    """Take in rows [N, D]."""
    earlier = jnp.where(statistics["count"] > 0, jnp.stack([statistics["low"], statistics["high"]]), values[:1])
    seen = jnp.concatenate([earlier, values])
    low, high = seen.min(axis=0), seen.max(axis=0)
    two_valued = statistics["two_valued"] * ((seen == low[None]) | (seen == high[None])).all(axis=0)
    return update_moments(statistics, values) | {"low": low, "high": high, "two_valued": two_valued}


def update_robustly(statistics: Statistics, values: Array, settled: Array) -> Statistics:
    """As `update_statistics`, but a stray episode cannot widen a scale until the usual values all look alike.

    Later values are winsorised. Once `settled`, the moments stay, except to keep all values within FURTHEST_SEEN.
    """
    updated = update_statistics(statistics, values)
    mean, reach = statistics["mean"][None], COUNTED_UP_TO * deviation(statistics)[None]
    counted = jnp.where(statistics["count"] > FIRST_VALUES, jnp.clip(values, mean - reach, mean + reach), values)
    moments = update_moments(statistics, counted)
    mean, variance = (jnp.where(settled, statistics[name], moments[name]) for name in ("mean", "variance"))
    furthest = jnp.maximum(updated["high"] - mean, mean - updated["low"])
    return updated | {"mean": mean, "variance": jnp.maximum(variance, jnp.square(furthest / FURTHEST_SEEN))}


def deviation(moments: Statistics) -> Array:
    """[D], and 0 for an entry that has never changed."""
    return jnp.sqrt(jnp.maximum(moments["variance"], 0))


def magnitude(moments: Statistics) -> Array:
    """The root mean square of a single entry, such as the reward; 1 while it has only been 0."""
    size = jnp.hypot(moments["mean"], deviation(moments))[0]
    return jnp.where(size > 0, size, 1)


def along(values: Array, entries: Any) -> Array:
    """`entries` [D], shaped to broadcast over `values` [..., D]."""
    return jnp.expand_dims(entries, range(values.ndim - 1))
