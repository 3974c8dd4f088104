"""One-hot inputs kept as class numbers, so that a layer can add rows instead of multiplying by zeros."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.maths.kernels import gathering_pays, sum_of_rows, with_input_gradient


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OneHot:
    """N variables [..., N] that stand for the vector [..., N × num_classes].

    The vector's gradient goes straight through to `relaxed` [..., N × num_classes], or nowhere.
    """

    classes: Array
    num_classes: int = field(metadata={"static": True})
    relaxed: Array | None = None


Features = Array | OneHot


def width(x: Features) -> int:
    return x.classes.shape[-1] * x.num_classes if isinstance(x, OneHot) else x.shape[-1]


def dense(x: Features) -> Array:
    """float32 [..., width]."""
    if isinstance(x, OneHot):
        vector = jax.nn.one_hot(x.classes, x.num_classes).reshape(*x.classes.shape[:-1], -1)
        return vector if x.relaxed is None else vector + (x.relaxed - jax.lax.stop_gradient(x.relaxed))
    return x.astype(jnp.float32)


def concatenated_product(inputs: Sequence[Features], weights: Array) -> Array:
    """concatenate(inputs) @ weights: [B, ...] each and [total width, U] to [B, U]."""
    one_hots = [x for x in inputs if isinstance(x, OneHot)]
    if len(one_hots) < len(inputs) or not gathering_pays(sum(x.classes.shape[-1] for x in one_hots), len(weights)):
        return jnp.concatenate([dense(x) for x in inputs], axis=-1) @ weights
    rows, offset = [], 0
    for x in one_hots:
        rows.append(x.classes + offset + x.num_classes * jnp.arange(x.classes.shape[-1])[None])
        offset += width(x)
    product = sum_of_rows(weights, jnp.concatenate(rows, axis=-1), len(weights))
    if any(x.relaxed is not None for x in one_hots):
        through = [jnp.zeros((len(product), width(x))) if x.relaxed is None else x.relaxed for x in one_hots]
        return with_input_gradient(product, jnp.concatenate(through, axis=-1), weights)
    return product
