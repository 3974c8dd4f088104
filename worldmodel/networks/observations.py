"""The networks that read observations, and those that reconstruct them. Both take them flat, [..., O]."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import Task
from worldmodel.config.options.models import LatentVariableOptions
from worldmodel.config.options.networks import NetworkOptions
from worldmodel.maths.distributions import SMALLEST_STD, bernoulli_nll, gaussian_nll
from worldmodel.maths.pytrees import Params
from worldmodel.maths.two_hot import symexp, symlog
from worldmodel.networks.conv import ConvDecoder, convolve, grid_of
from worldmodel.networks.layers import EDAC_LIMIT, MLP, Linear, Network, hidden_layers
from worldmodel.networks.one_hot import Features, dense


def flatten(obs: Array) -> Array:
    """[B, ...] to float32 [B, O]."""
    return obs.reshape(len(obs), -1).astype(jnp.float32)


def encoder(option: str, kind: str, network: NetworkOptions, task: Task, outputs: int | None = None) -> Network:
    """To [..., outputs]; or without `outputs`, to an embedding of whatever width the `kind` gives.

    `option` is the one that chose the `kind`, for messages.
    """
    grid = grid_of(task.obs_spec.shape, option) if kind == "conv" else None

    def forward(obs: Features) -> Array:
        x = convolve(network, grid, dense(obs)) if grid else obs
        if outputs is None:
            return dense(x if grid else hidden_layers(network, x)[0])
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
        self.init = self._network.init

    def prepare(self, obs: Array) -> Array:
        """Observations [B, ...] as the encoder takes them, and `loss` scores them: [B, O]."""
        return symlog(flatten(obs)) if self.likelihood == "symlog" else flatten(obs)

    def loss(self, params: Params, features: Features, prepared: Array) -> Array:
        """[...], summed over the observation."""
        output = self._network(params, features)
        if self.likelihood == "bernoulli":
            return bernoulli_nll(output, prepared).sum(axis=-1)
        if self.likelihood == "symlog":
            return jnp.square(output - prepared).sum(axis=-1)
        if not self._learn_std:
            return gaussian_nll(output, 1.0, prepared).sum(axis=-1)
        mean, raw_std = jnp.split(output, 2, axis=-1)
        return gaussian_nll(mean, jnp.maximum(jax.nn.softplus(raw_std), SMALLEST_STD), prepared).sum(axis=-1)

    def mean(self, params: Params, features: Features) -> Array:
        """[..., O], in the observations' own units."""
        output = self._network(params, dense(features))
        if self.likelihood == "bernoulli":
            return jax.nn.sigmoid(output)
        if self.likelihood == "symlog":
            return symexp(output)
        return jnp.split(output, 2, axis=-1)[0] if self._learn_std else output
