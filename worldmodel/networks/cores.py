"""The RSSM's recurrent cores: h′ = f(h, z, a), each [B, width]."""

import haiku as hk
import jax
import jax.numpy as jnp
from jax import Array

from worldmodel.config.options.networks import NetworkOptions
from worldmodel.maths.platform import on_cpu
from worldmodel.networks.layers import hidden_layer, norm_and_activate, weight_initialiser
from worldmodel.networks.one_hot import Features, dense


def gru_core(options: NetworkOptions, h: Array, z: Array, action: Features) -> Array:
    inputs, units = jnp.concatenate([z, dense(action)], axis=-1), h.shape[-1]
    gru = hk.GRU(units, weight_initialiser(options, inputs.shape[-1]), weight_initialiser(options, units))
    return gru(inputs, h)[0]


def block_core(options: NetworkOptions, blocks: int, h: Array, z: Array, action: Features) -> Array:
    """DreamerV3's GRU. Its large matrices are block-diagonal; the blocks meet in the small shared input."""
    shared = jnp.concatenate([hidden_layer(options, x) for x in (h, z, action)], axis=-1)
    h_blocks, size = jnp.split(h, blocks, axis=-1), h.shape[-1] // blocks
    hidden = BlockLinear(options, size)([jnp.concatenate([block, shared], axis=-1) for block in h_blocks])
    x = norm_and_activate(options, jnp.concatenate(hidden, axis=-1))
    gates = BlockLinear(options, 3 * size)(jnp.split(x, blocks, axis=-1))
    return jnp.concatenate(list(map(_gated, h_blocks, gates)), axis=-1)


def _gated(h: Array, gates: Array) -> Array:
    reset, candidate, update = jnp.split(gates, 3, axis=-1)
    share = jax.nn.sigmoid(update - 1)
    return (1 - share) * h + share * jnp.tanh(jax.nn.sigmoid(reset) * candidate)


class BlockLinear(hk.Module):
    """Blocks [B, width] to blocks [B, units], each by its own matrix."""

    def __init__(self, options: NetworkOptions, units: int) -> None:
        super().__init__()
        self.options = options
        self.units = units

    def __call__(self, blocks: list[Array]) -> list[Array]:
        count, width = len(blocks), blocks[0].shape[-1]
        initialiser = weight_initialiser(self.options, count * width)
        weights = hk.get_parameter("w", (count, width, self.units), init=initialiser)
        bias = hk.get_parameter("b", (count, self.units), init=jnp.zeros)
        if on_cpu():  # where a batched product brings transposes that keep its neighbours from being vectorised
            return [x @ w + b[None] for x, w, b in zip(blocks, weights, bias, strict=True)]
        return list(jnp.stack(blocks) @ weights + bias[:, None])
