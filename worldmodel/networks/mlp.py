"""The multilayer perceptron behind every Q function and model part."""

import math
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.config.agents import NetworkOptions
from worldmodel.networks.activations import ACTIVATIONS
from worldmodel.networks.one_hot import Features, concatenated_product, width

Params = Any


class Linear(hk.Module):
    """`hk.Linear`, with its initialiser, over several inputs [B, ...] as if they were concatenated."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.units = units

    def __call__(self, *inputs: Features) -> Array:
        fan_in = sum(map(width, inputs))
        initialiser = hk.initializers.TruncatedNormal(1 / math.sqrt(fan_in))
        weights = hk.get_parameter("w", (fan_in, self.units), init=initialiser)
        bias = hk.get_parameter("b", (self.units,), init=jnp.zeros)
        return concatenated_product(inputs, weights) + bias[None]


class MLP:
    """From inputs [..., width] with the same leading axes to [..., outputs]."""

    def __init__(self, options: NetworkOptions, outputs: int) -> None:
        def forward(*inputs: Features) -> Array:
            leading = jax.tree.leaves(inputs)[0].shape[:-1]
            inputs = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), inputs)
            for _ in range(options.hidden_layers):
                inputs = (ACTIVATIONS[options.activation](Linear(options.hidden_units)(*inputs)),)
            return Linear(outputs)(*inputs).reshape(*leading, outputs)

        self._network: Any = hk.without_apply_rng(hk.transform(forward))

    def init(self, key: Array, *inputs: Features) -> Params:
        return self._network.init(key, *inputs)

    def __call__(self, params: Params, *inputs: Features) -> Array:
        return self._network.apply(params, *inputs)
