"""The RSSM's recurrent cores: h′ = f(h, z, a), each [B, width]."""

import haiku as hk
import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.config.networks import NetworkOptions
from worldmodel.networks.layers import hidden_layer, norm_and_activate, weight_initialiser
from worldmodel.networks.one_hot import Features, dense


def gru_core(options: NetworkOptions, h: Array, z: Array, action: Features) -> Array:
    inputs, units = jnp.concatenate([z, dense(action)], axis=-1), h.shape[-1]
    return hk.GRU(units, weight_initialiser(options, inputs.shape[-1]), weight_initialiser(options, units))(inputs, h)[
        0
    ]


def block_core(options: NetworkOptions, blocks: int, h: Array, z: Array, action: Features) -> Array:
    """DreamerV3's GRU. Its large matrices are block-diagonal; the blocks meet in the small shared input."""
    shared = jnp.concatenate([hidden_layer(options, x) for x in (h, z, action)], axis=-1)
    h_blocks = h.reshape(len(h), blocks, -1)
    size = h_blocks.shape[-1]
    x = jnp.concatenate([h_blocks, jnp.repeat(shared[:, None], blocks, axis=1)], axis=-1)
    x = norm_and_activate(options, BlockLinear(options, size)(x).reshape(h.shape))
    reset, candidate, update = jnp.split(BlockLinear(options, 3 * size)(x.reshape(h_blocks.shape)), 3, axis=-1)
    share = jax.nn.sigmoid(update - 1)
    return ((1 - share) * h_blocks + share * jnp.tanh(jax.nn.sigmoid(reset) * candidate)).reshape(h.shape)


class BlockLinear(hk.Module):
    """[B, blocks, width] to [B, blocks, units], each block by its own matrix."""

    def __init__(self, options: NetworkOptions, units: int) -> None:
        super().__init__()
        self.options = options
        self.units = units

    def __call__(self, x: Array) -> Array:
        _, blocks, width = x.shape
        initialiser = weight_initialiser(self.options, blocks * width)
        weights = hk.get_parameter("w", (blocks, width, self.units), init=initialiser)
        bias = hk.get_parameter("b", (blocks, self.units), init=jnp.zeros)
        return jnp.einsum("bgi,gio->bgo", x, weights) + bias[None]
