"""Activation functions, by their names in a config."""

from collections.abc import Callable

import jax
from jax import Array

from worldmodel.maths.kernels import elu

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"elu": elu, "relu": jax.nn.relu, "silu": jax.nn.silu}

STD_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "softplus": jax.nn.softplus,
    "sigmoid": jax.nn.sigmoid,
    "sigmoid2": lambda x: 2 * jax.nn.sigmoid(x / 2),
}
