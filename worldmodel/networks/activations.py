"""Activation functions, by their names in a config."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.maths.platform import on_cpu


@jax.custom_jvp
def elu_with_exp(x: Array) -> Array:
    """ELU without `expm1`, which is slow on the CPU. It differs by at most float32's rounding of 1."""
    return jnp.where(x > 0, x, jnp.exp(jnp.minimum(x, 0)) - 1)


@elu_with_exp.defjvp
def _elu_slope_from_output(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = elu_with_exp(*primals)
    return y, tangents[0] * (jnp.minimum(y, 0) + 1)


def elu(x: Array) -> Array:
    return elu_with_exp(x) if on_cpu() else jax.nn.elu(x)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"elu": elu, "relu": jax.nn.relu, "silu": jax.nn.silu}

STD_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "softplus": jax.nn.softplus,
    "sigmoid": jax.nn.sigmoid,
    "sigmoid2": lambda x: 2 * jax.nn.sigmoid(x / 2),
}
