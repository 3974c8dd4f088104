"""How a latent model reads and reconstructs observations."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from environments.task import Task
from worldmodel.config.options.models import LatentVariableOptions
from worldmodel.config.options.networks import NetworkOptions
from worldmodel.maths.distributions import bernoulli_nll, gaussian_nll
from worldmodel.maths.two_hot import symexp, symlog
from worldmodel.models.base import flatten
from worldmodel.models.latents import SMALLEST_STD
from worldmodel.networks.conv import ConvDecoder, grid_of
from worldmodel.networks.layers import Network, Params
from worldmodel.networks.mlp import MLP
from worldmodel.networks.one_hot import Features, dense


class Decoder:
    """p(o | features), over flat observations [..., O]."""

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
