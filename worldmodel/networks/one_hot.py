"""One-hot inputs kept as class numbers, so that a layer can add rows instead of multiplying by zeros."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.maths.platform import on_cpu

# With fewer classes the dense product is as fast; with more variables, the unrolled sum compiles slowly.
MIN_CLASSES_TO_GATHER = 16
MAX_VARIABLES_TO_GATHER = 64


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
    variables = sum(x.classes.shape[-1] for x in one_hots)
    pays = variables <= MAX_VARIABLES_TO_GATHER and len(weights) >= MIN_CLASSES_TO_GATHER * (variables - 1) > 0
    if not (on_cpu() and len(one_hots) == len(inputs) and pays):
        return jnp.concatenate([dense(x) for x in inputs], axis=-1) @ weights
    rows, offset = [], 0
    for x in one_hots:
        rows.append(x.classes + offset + x.num_classes * jnp.arange(x.classes.shape[-1])[None])
        offset += width(x)
    product = sum_of_rows(weights, jnp.concatenate(rows, axis=-1), len(weights))
    if any(x.relaxed is not None for x in one_hots):
        through = [jnp.zeros((len(product), width(x))) if x.relaxed is None else x.relaxed for x in one_hots]
        return _with_input_gradient(product, jnp.concatenate(through, axis=-1), weights)
    return product


@jax.custom_vjp
def _with_input_gradient(product: Array, inputs: Array, weights: Array) -> Array:
    """`product` as it is, but `inputs` get the gradient that they would as its left factor."""
    return product


_with_input_gradient.defvjp(
    lambda product, inputs, weights: (product, weights),
    lambda weights, cotangent: (cotangent, jax.lax.optimization_barrier(weights @ cotangent.T).T, None),
)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def sum_of_rows(weights: Array, rows: Array, height: int) -> Array:
    """Σₙ weights[rows[b, n]]: [height, U] and [B, N] to [B, U]."""
    # The barrier keeps XLA from recomputing the row numbers for every column. One gather per variable
    # fuses into a single vectorised pass, four times as fast as one gather and a reduction.
    rows = jax.lax.optimization_barrier(rows)
    gathered = [weights.at[variable].get(mode="promise_in_bounds", wrap_negative_indices=False) for variable in rows.T]
    return sum(gathered[1:], gathered[0])


def _sum_of_rows_forward(weights: Array, rows: Array, height: int) -> tuple[Array, Array]:
    return sum_of_rows(weights, rows, height), rows


def _sum_of_rows_backward(height: int, rows: Array, cotangent: Array) -> tuple[Array, None]:
    """In place, where differentiating the N gathers would fill N whole matrices, and one scatter copy N cotangents."""

    def add(total: Array, variable: Array) -> tuple[Array, None]:
        return total.at[variable].add(cotangent, mode="promise_in_bounds", wrap_negative_indices=False), None

    return jax.lax.scan(add, jnp.zeros((height, cotangent.shape[-1]), cotangent.dtype), rows.T)[0], None


sum_of_rows.defvjp(_sum_of_rows_forward, _sum_of_rows_backward)
