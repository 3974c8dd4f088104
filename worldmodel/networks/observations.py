"""The networks that read observations, and those that reconstruct them. Both take them flat, [..., O]."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import Task
from worldmodel.config.options.models import LatentVariableOptions
from worldmodel.config.options.networks import NetworkOptions
from worldmodel.errors import InputError
from worldmodel.maths.distributions import SMALLEST_STD, bernoulli_nll, gaussian_nll
from worldmodel.maths.kernels import patches
from worldmodel.maths.pytrees import Params
from worldmodel.networks.heads import symexp, symlog
from worldmodel.networks.images import ImageDecoder, embed, images_of, in_turns, scaled, unscaled
from worldmodel.networks.layers import EDAC_LIMIT, MLP, Linear, Network, hidden_layers, norm_and_activate
from worldmodel.networks.one_hot import Features, dense

CHANNELS = (16, 32, 64)
KERNEL = 3
SHRINKAGE = len(CHANNELS) * (KERNEL - 1)

Grid = tuple[int, int, int]  # height, width, channels


def flatten(obs: Array) -> Array:
    """[B, ...] to float32 [B, O]."""
    return obs.reshape(len(obs), -1).astype(jnp.float32)


def encoder(option: str, options: Any, network: NetworkOptions, task: Task, outputs: int | None = None) -> Network:
    """To [..., outputs]; or without `outputs`, to an embedding of whatever width `options.encoder` gives.

    `option` is the name of that, for messages. An image encoder takes observations that are `scaled`.
    """
    grid = grid_of(task.obs_spec.shape, option) if options.encoder == "conv" else None
    images = images_of(task, option) if options.encoder == "image" else None

    def forward(obs: Features) -> Array:
        x = convolve(network, grid, dense(obs)) if grid else obs
        x = embed(options.image, network, images, dense(x)) if images else x
        if outputs is None:
            return dense(x if grid or images else hidden_layers(network, x)[0])
        hidden = hidden_layers(network, x)
        return Linear(network, outputs, edac_limit=None if grid else EDAC_LIMIT)(*hidden)

    return Network(forward)


class Decoder:
    """The likelihood p(o | features)."""

    def __init__(
        self,
        options: LatentVariableOptions,
        network: NetworkOptions,
        task: Task,
        real_loss: str,
        learn_std: bool = False,
    ) -> None:
        """`real_loss` is the likelihood of observations that are not bool, unless the options name one."""
        shape = task.obs_spec.shape
        self.likelihood = options.obs_loss or ("bernoulli" if task.obs_spec.dtype == bool else real_loss)
        self.grid = grid_of(shape, "agent.model.encoder") if options.encoder == "conv" else None
        self._learn_std = learn_std
        copies = 2 if learn_std else 1
        self._network: Network = (
            ConvDecoder(network, self.grid, copies) if self.grid else MLP(network, math.prod(shape) * copies)
        )
        self.images = images_of(task, "agent.model.encoder") if options.encoder == "image" else None
        if self.images:
            self.likelihood, self._network = "image", ImageDecoder(options.image, network, self.images)
        self.init = self._network.init

    def prepare(self, obs: Array) -> Array:
        """Observations [B, ...] as the encoder takes them, and `loss` scores them: [B, O]."""
        if self.images:
            return scaled(self.images, flatten(obs))
        return symlog(flatten(obs)) if self.likelihood == "symlog" else flatten(obs)

    def loss(self, params: Params, features: Features, prepared: Array) -> Array:
        """[...], summed over the observation."""
        output = self._network(params, features)
        if self.likelihood == "bernoulli":
            return bernoulli_nll(output, prepared).sum(axis=-1)
        if self.likelihood in ("symlog", "image"):
            return jnp.square(output - prepared).sum(axis=-1)
        if not self._learn_std:
            return gaussian_nll(output, 1.0, prepared).sum(axis=-1)
        mean, raw_std = jnp.split(output, 2, axis=-1)
        return gaussian_nll(mean, jnp.maximum(jax.nn.softplus(raw_std), SMALLEST_STD), prepared).sum(axis=-1)

    def mean(self, params: Params, features: Features) -> Array:
        """[..., O], in the observations' own units."""
        if images := self.images:
            return in_turns(lambda rows: unscaled(images, self._network(params, rows)), dense(features))
        output = self._network(params, dense(features))
        if self.likelihood == "bernoulli":
            return jax.nn.sigmoid(output)
        if self.likelihood == "symlog":
            return symexp(output)
        return jnp.split(output, 2, axis=-1)[0] if self._learn_std else output


def grid_of(obs_shape: tuple[int, ...], option: str) -> Grid:
    if len(obs_shape) not in (2, 3) or min(obs_shape[:2]) <= SHRINKAGE:
        raise InputError(
            f"{option}: conv needs observations [height, width] or [height, width, channels] with sides of at least "
            f"{SHRINKAGE + 1}, and these are {list(obs_shape)}"
        )
    return obs_shape[0], obs_shape[1], obs_shape[2] if len(obs_shape) == 3 else 1


def cells_of(task: Task, who: str) -> Grid:
    if task.grid_shape is None:
        raise InputError(
            f"{who} needs observations [rows, columns] or [rows, columns, channels], and these are "
            f"{list(task.obs_spec.shape)}. An environment that keeps its grid flat can give that shape as grid_shape."
        )
    return task.grid_shape


def convolve(options: NetworkOptions, grid: Grid, obs: Array) -> Array:
    """Unpadded convolutions, flattened: [B, height × width × channels] to [B, (height − 6) × (width − 6) × 64]."""
    x = obs.reshape(-1, *grid)
    for channels in CHANNELS:
        x = norm_and_activate(options, _convolution(options, channels, x))
    return x.reshape(len(x), -1)


class ConvDecoder(Network):
    """The mirror image of `convolve`, to [..., copies × height × width × channels]."""

    def __init__(self, options: NetworkOptions, grid: Grid, copies: int = 1) -> None:
        height, width, channels = grid[0] - SHRINKAGE, grid[1] - SHRINKAGE, grid[2]
        margin = (KERNEL - 1, KERNEL - 1)

        def forward(features: Array) -> Array:
            x = Linear(options, height * width * CHANNELS[-1])(features).reshape(-1, height, width, CHANNELS[-1])
            for size in (*CHANNELS[:0:-1], copies * channels):
                # With a stride of 1, a transposed convolution is a padded one.
                x = _convolution(
                    options, size, jnp.pad(norm_and_activate(options, x), [(0, 0), margin, margin, (0, 0)])
                )
            return x.reshape(len(x), -1, copies, channels).swapaxes(1, 2).reshape(len(x), -1)

        super().__init__(forward)


def _convolution(options: NetworkOptions, channels: int, x: Array) -> Array:
    """Unpadded."""
    x = patches(x, KERNEL)
    return Linear(options, channels)(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], channels)
